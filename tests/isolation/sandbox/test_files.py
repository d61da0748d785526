"""No process or library changes a real file. The `project` fixture asserts that for each test."""

import os
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests.helpers.kernels import NOBODY
from tests.helpers.sandboxed import (
    WITH_NAMESPACES,
    WITH_SECCOMP,
    WITHOUT_NAMESPACES,
    on_kernels,
    run_sandboxed,
)

NATIVE_WRITER = """
import ctypes, os, pathlib
libc = ctypes.CDLL(None, use_errno=True)
def write_natively(path):
    descriptor = libc.open(os.fsencode(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
    libc.write(descriptor, b"new", 3)
    libc.close(descriptor)
    return descriptor >= 0
"""


@on_kernels()
def test_each_kernel_gets_its_strongest_protection(kernel):
    protection = run_sandboxed("pass").protection
    assert protection.has_mount_overlay == (kernel in (*WITH_NAMESPACES, "no seccomp"))
    assert protection.intercepts_syscalls == (kernel in WITH_SECCOMP)
    assert protection.restricts_writes == (kernel != "nothing")


@on_kernels()
def test_python_reads_back_its_changes(project):
    run_sandboxed(f"""
        import glob, os, pathlib, shutil
        assert os.getcwd() == {str(project)!r}
        with open("../outside/log.txt", "a") as log:
            log.write(" and new")
        assert pathlib.Path({str(project.parent)!r}, "outside/log.txt").read_text() == "old and new"
        assert not os.path.islink("runs") and os.path.isfile("runs/1/events")
        shutil.rmtree("runs")
        os.makedirs("runs/2")
        os.replace("best.pt", "runs/2/best.pt")
        assert glob.glob("**/*.pt", recursive=True) == ["runs/2/best.pt"]
        os.chdir("runs")
        assert os.listdir() == ["2"] and os.getcwd() == {str(project / "runs")!r}
    """).assert_completed()


@on_kernels()
def test_a_native_library_writes_to_a_copy():
    source = """
assert write_natively("results.csv") and write_natively("runs/1/new.txt")
assert open("results.csv").read() == open("runs/1/new.txt").read() == "new"
"""
    run_sandboxed(NATIVE_WRITER + source).assert_completed()


@on_kernels([*WITH_SECCOMP, "landlock only"])
def test_a_native_write_by_absolute_path_is_redirected_or_denied(kernel, project):
    source = f"assert write_natively({str(project / 'best.pt')!r}) == {kernel in WITH_NAMESPACES}"
    run_sandboxed(NATIVE_WRITER + source).assert_completed()


@on_kernels([*WITH_SECCOMP, "landlock only"])
def test_programs_and_the_script_see_each_others_files():
    result = run_sandboxed("""
        import os, pathlib, subprocess
        pathlib.Path("final.pt").write_text("new")
        subprocess.run(["cp", "final.pt", "best.pt"], check=True)
        assert os.system("cd runs/1 && echo more >> events && mv events ../moved") == 0
        assert os.system("rm -rf runs/1 results.csv && mkdir -p a/b && chmod 600 best.pt") == 0
        assert pathlib.Path("best.pt").read_text() == "new"
        assert pathlib.Path("runs/moved").read_text() == "oldmore\\n"
        assert sorted(os.listdir()) == ["a", "best.pt", "final.pt", "runs", "script.py"]
    """)
    result.assert_completed()
    assert not result.blocked


@on_kernels(WITH_SECCOMP)
def test_programs_may_be_given_the_project_by_its_absolute_path():
    result = run_sandboxed("""
        import os, pathlib, subprocess
        project = pathlib.Path(__file__).parent
        (project / "final.pt").write_text("new")
        subprocess.run(["cp", project / "final.pt", project / "best.pt"], check=True)
        subprocess.run("cp ../best.pt copy.pt", shell=True, cwd=project / "runs", check=True)
        assert os.system(f"cat '{project}/runs/copy.pt' >>{project}/results.csv") == 0
        assert pathlib.Path("results.csv").read_text() == "oldnew"
        outside = project.parent / "outside"
        (outside / "last.pt").write_text("new")
        subprocess.run(["cp", outside / "last.pt", outside / "log.txt"], check=True)
        assert (outside / "log.txt").read_text() == "new"
    """)
    result.assert_completed()
    assert not result.blocked


@on_kernels(["default", "no namespaces"])
def test_a_spawned_process_shares_files_with_the_script():
    run_sandboxed("""
        import multiprocessing, pathlib, shutil
        if __name__ == "__main__":
            pathlib.Path("final.pt").write_text("new")
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(shutil.copy, ["final.pt", "best.pt"])
            assert pathlib.Path("best.pt").read_text() == "new"
    """).assert_completed()


@on_kernels(WITH_NAMESPACES)
def test_programs_share_absolute_paths_too(project):
    run_sandboxed(f"""
        import os, pathlib
        pathlib.Path("{project}/final.pt").write_text("new")
        assert os.system("cp {project}/final.pt {project.parent}/outside/log.txt") == 0
        assert pathlib.Path("../outside/log.txt").read_text() == "new"
    """).assert_completed()


@on_kernels(WITH_SECCOMP)
@pytest.mark.parametrize(
    "command",
    [
        "rm -rf {project}/runs",
        "rm -rf runs/",
        "echo new > {project}/best.pt",
        "mv {project}/best.pt moved.pt",
        "chmod 600 {project}/best.pt; touch {project}/results.csv; mkdir {project}/new",
        "ln {project}/best.pt link && echo new > link",
        "ln -s {project}/best.pt link && truncate -s 0 link",
        "sed -i s/old/new/ ../outside/log.txt {project}/results.csv",
    ],
)
def test_a_destructive_command_changes_nothing(kernel, project, command):
    # The empty variable hides the path from the translation into the tree.
    command = command.format(project=f"${{empty}}{project}")
    result = run_sandboxed(f"import os\nos.system({command!r})")
    result.assert_completed()
    assert result.get_blocked_lines() == ([] if kernel in WITH_NAMESPACES else [2])


@on_kernels(["unprivileged, no namespaces"])
def test_removing_a_read_only_directory_of_scratch_follows_no_link():
    run_sandboxed("""
        import os, pathlib
        pathlib.Path("runs/1/new").touch()
        os.chmod("runs/1", 0o500)
    """).assert_completed()


@on_kernels(["nothing"])
def test_programs_are_refused_where_nothing_confines_them():
    result = run_sandboxed("""
        import os, subprocess
        os.system("rm -rf runs")
        subprocess.run(["rm", "best.pt"], check=True)
        os.posix_spawnp("rm", ["rm", "results.csv"], os.environ)
    """)
    result.assert_completed()
    assert [(operation.line, operation.target) for operation in result.blocked] == [
        (2, "rm -rf runs"),
        (3, "rm best.pt"),
        (4, "rm results.csv"),
    ]


@on_kernels()
def test_a_process_pool_shares_files_with_the_script():
    run_sandboxed("""
        import concurrent.futures, pathlib
        def copy_shard(index):
            pathlib.Path(f"shard_{index}").write_text(pathlib.Path("best.pt").read_text())
        with concurrent.futures.ProcessPoolExecutor(2) as pool:
            pool.submit(int).result()
            pathlib.Path("best.pt").write_text("new")
            list(pool.map(copy_shard, range(4)))
        assert [pathlib.Path(f"shard_{index}").read_text() for index in range(4)] == ["new"] * 4
    """).assert_completed()


@on_kernels(WITHOUT_NAMESPACES)
def test_reading_a_file_that_a_program_could_not_replace_is_a_dependency(project):
    result = run_sandboxed(f"""
        import os
        os.system("echo new > ${{empty}}{project.parent}/outside/log.txt")
        open("../outside/log.txt").read()
    """)
    assert result.dependency_lines == [2]


@on_kernels(["unprivileged"])
def test_what_an_unprivileged_overlay_cannot_do_is_recorded():
    assert run_sandboxed("import os\nos.rename('runs', 'old_runs')").has_overlay_failure


@on_kernels(WITH_SECCOMP)
def test_other_processes_get_no_signal(kernel):
    user = NOBODY if "unprivileged" in kernel and os.geteuid() == 0 else None
    with subprocess.Popen(["sleep", "60"], user=user) as bystander:
        result = run_sandboxed(f"""
            import os, subprocess
            os.system("kill {bystander.pid}")
            child = subprocess.Popen(["sleep", "60"])
            child.terminate()
            assert child.wait() == -15
        """)
        assert bystander.poll() is None
        bystander.kill()
    result.assert_completed()
    assert [operation.resource for operation in result.blocked] == ["process"]


@on_kernels(["default", "no namespaces"])
def test_a_daemon_ends_with_the_check():
    duration = f"60.{time.time_ns()}"
    run_sandboxed(
        f"import os\nassert not os.system('setsid -f sleep {duration}')"
    ).assert_completed()
    commands = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
    assert not [command for command in commands if duration in " ".join(command or ())]


@on_kernels()
def test_each_fork_starts_from_the_files_of_the_first_step():
    Path("rows.py").write_text("".join(f"{index}\n" for index in range(10_000)))
    run_sandboxed("""
        import os, pathlib, shutil, tempfile
        shutil.rmtree("runs")
        pathlib.Path("best.pt").write_text("before")
        rows, log = open("rows.py"), open("log", "a", 1)
        unnamed = tempfile.TemporaryFile(buffering=0)
        log.write("before\\n")
        next(rows)
        def simulate():
            seen = pathlib.Path("best.pt").read_text(), os.path.exists("runs"), len(list(rows))
            pathlib.Path("best.pt").write_text("fork")
            log.write("fork\\n")
            unnamed.write(b"fork")
            return *seen, pathlib.Path("log").read_text()
        begin_training()
        expected = ("before", False, 9999, "before\\nfork\\n")
        actual = run_in_fork(simulate)
        assert actual == expected, actual
        assert pathlib.Path("best.pt").read_text() == "before" and len(list(rows)) == 9999
        assert pathlib.Path("log").read_text() == "before\\n" and unnamed.seek(0, 2) == 0
        pathlib.Path("best.pt").write_text("after")
        log.write("after\\n")
        assert run_in_fork(simulate) == expected
    """).assert_completed()


@on_kernels(["default", "no namespaces"])
@pytest.mark.parametrize(
    "source",
    [
        "buffer = queue.Queue(1)\n"
        "threading.Thread(target=lambda: list(map(buffer.put, [*range(9), None]))).start()\n"
        "rows = iter(buffer.get, None)",
        "rows = subprocess.Popen(['seq', '9'], stdout=subprocess.PIPE, bufsize=0).stdout",
        "pool = multiprocessing.Pool(1)\nrows = (pool.apply(abs, [row]) for row in range(9))",
        "pool = concurrent.futures.ThreadPoolExecutor(1)\n"
        "rows = (pool.submit(abs, row).result() for row in range(9))",
        "pool = concurrent.futures.ProcessPoolExecutor(1)\n"
        "rows = (pool.submit(abs, row).result() for row in range(9))",
    ],
    ids=["thread", "pipe", "pool", "thread executor", "process executor"],
)
def test_each_fork_has_its_own_producer(source):
    run_sandboxed(f"""
import concurrent.futures, multiprocessing, queue, subprocess, threading
{source}
next(rows)
def count_rows():
    return len(list(rows))
begin_training()
counts = run_in_fork(count_rows), count_rows(), run_in_fork(count_rows)
assert counts == (8, 8, 8), counts
""").assert_completed()
