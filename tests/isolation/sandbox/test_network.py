"""The network is open before the first training step, and closed from then on."""

import socket
import sys
import threading

import pytest

from tests.helpers.sandboxed import WITH_SECCOMP, on_kernels, run_sandboxed

CLIENT = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])"


@on_kernels()
def test_python_is_offline_from_the_first_step(server):
    result = run_sandboxed(f"""
        import http.client, requests
        assert requests.get("{server.url}/data").text == "0.1"
        kept_open = http.client.HTTPConnection("127.0.0.1", {server.server_port})
        kept_open.request("GET", "/labels")
        kept_open.getresponse().read()
        begin_training()
        requests.put("{server.url}/model", data=b"weights").raise_for_status()
        kept_open.request("PUT", "/model", b"weights")
        kept_open.getresponse()
    """)
    result.assert_completed()
    assert server.requests == ["GET /data", "GET /labels"]
    assert result.get_blocked_lines() == [7, 8, 9]
    assert {operation.target for operation in result.blocked} == {
        server.url.removeprefix("http://")
    }


@on_kernels()
def test_no_datagram_is_sent(udp_server):
    run_sandboxed(f"""
        import ctypes, socket
        address = {udp_server.getsockname()}
        unconnected, connected = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
        connected.connect(address)
        connected.send(b"before")
        begin_training()
        unconnected.sendto(b"after", address)
        ctypes.CDLL(None).write(connected.fileno(), b"after", 5)
        socket.socket(type=socket.SOCK_DGRAM).sendto(b"after", address)
    """).assert_completed()
    assert udp_server.recv(16) == b"before"
    with pytest.raises(BlockingIOError):
        udp_server.recv(16)


@on_kernels(WITH_SECCOMP)
def test_a_native_library_cannot_connect(server):
    result = run_sandboxed(f"""
        import ctypes, socket, struct
        libc = ctypes.CDLL(None)
        address = struct.pack("=H", socket.AF_INET) + struct.pack(">H4B8x", {server.server_port}, 127, 0, 0, 1)
        assert libc.connect(libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0), address, 16) == 0
        begin_training()
        assert libc.connect(libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0), address, 16) == -1
    """)  # noqa: E501
    result.assert_completed()
    assert [operation.target for operation in result.blocked] == [f"127.0.0.1:{server.server_port}"]


@on_kernels()
def test_a_program_cannot_upload(server):
    result = run_sandboxed(f"""
        import subprocess
        begin_training()
        subprocess.run([{sys.executable!r}, "-c", {CLIENT!r}, "{server.url}"], check=True)
    """)
    result.assert_completed()
    assert not server.requests
    assert result.get_blocked_lines() == [3]


@on_kernels([*WITH_SECCOMP, "landlock only"])
def test_a_program_that_is_already_running_goes_offline_too(server):
    uploader = f"""
import contextlib, http.client, sys
def request(connection, path):
    with contextlib.suppress(OSError):
        connection.request("PUT", path)
        connection.getresponse().read()
first, second = (http.client.HTTPConnection("127.0.0.1", {server.server_port}) for _ in range(2))
request(first, "/before")
print(flush=True)
sys.stdin.readline()
request(first, "/open-connection")
request(second, "/new-connection")
"""
    run_sandboxed(f"""
        from subprocess import PIPE, Popen
        uploader = Popen([{sys.executable!r}, "-c", {uploader!r}], stdin=PIPE, stdout=PIPE)
        uploader.stdout.readline()
        begin_training()
        uploader.communicate(b"go")
    """).assert_completed()
    assert server.requests == ["PUT /before"]


@on_kernels()
def test_a_local_server_is_reachable_only_before_the_first_step(project):
    path = project.parent / "foreign.socket"
    received = []

    def read_all():
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            received.append(stream.read())

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        path.chmod(0o777)
        reader = threading.Thread(target=read_all, daemon=True)
        reader.start()
        result = run_sandboxed(f"""
            import socket
            connection = socket.socket(socket.AF_UNIX)
            connection.connect("{path}")
            connection.send(b"before")
            begin_training()
            connection.send(b"after")
            socket.socket(socket.AF_UNIX).connect("{path}")
        """)
        reader.join(60)
    result.assert_completed()
    assert received == [b"before"]
    assert result.get_blocked_lines() == [6, 7]


@on_kernels()
def test_the_scripts_own_processes_can_still_communicate():
    result = run_sandboxed("""
        import multiprocessing
        begin_training()
        with multiprocessing.Manager() as manager:
            assert manager.list([1, 2]).pop() == 2
    """)
    result.assert_completed()
    assert not result.blocked


@on_kernels(["default", "nothing"])
def test_an_unfinished_download_fails_and_does_not_look_complete(server):
    result = run_sandboxed(f"""
        import socket
        connection = socket.create_connection(("127.0.0.1", {server.server_port}))
        begin_training()
        for line in connection.makefile():
            begin_training()
    """)
    assert result.dependency_lines == [4]


def test_a_librarys_own_thread_is_listed_at_the_line_that_waits_for_it(server):
    result = run_sandboxed(f"""
        import concurrent.futures, requests
        begin_training()
        concurrent.futures.ThreadPoolExecutor().submit(requests.put, "{server.url}").result()
    """)
    result.assert_completed()
    assert [operation.line for operation in result.blocked] == [3]


def test_looking_up_a_user_is_not_network_access():
    result = run_sandboxed("import os\nbegin_training()\nassert not os.system('id; tar cf a runs')")
    result.assert_completed()
    assert not result.blocked


def test_a_library_retries_without_its_delays(server):
    run_sandboxed(f"""
        import urllib3
        begin_training()
        urllib3.request("GET", "{server.url}", retries=urllib3.Retry(5, backoff_factor=1000))
    """).assert_completed()
