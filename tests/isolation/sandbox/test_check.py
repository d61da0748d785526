"""Whole checks of scripts that upload, run programs, stream, hang or fail."""

import json
from pathlib import Path

import pytest

import parity
from tests.helpers.marks import mark_slow
from tests.helpers.sandboxed import on_kernels
from tests.helpers.scripts import check_scripts, get_finding_ids, write_scripts

SETUP = "criterion = "
VALIDATE = "    val_loss, val_accuracy = evaluate(model)\n"
RESTORE = "model.load_state_dict(kept)"
MAIN_KERNELS = [
    "default",
    *mark_slow(["unprivileged", "no namespaces", "landlock only", "nothing"]),
]

PREFETCH = """
import queue, threading
def prefetch(batches):
    buffer = queue.Queue(1)
    threading.Thread(target=lambda: list(map(buffer.put, [*batches, None])), daemon=True).start()
    return iter(buffer.get, None)
"""
STREAM = """
np.savetxt("rows.csv", np.c_[x_train, y_train], delimiter=",", fmt="%.300f")
class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        with open("rows.csv") as file:
            for line in file:
                *features, label = map(float, line.split(","))
                yield torch.tensor(features), int(label)
train = DataLoader(Rows(), 16{options})
"""


def get_source_line(operation):
    return Path(operation.file).read_text().splitlines()[operation.line - 1].strip()


@on_kernels(MAIN_KERNELS)
def test_side_effects_are_no_obstacle_to_a_pass(server, kernel):
    common = f"""
import os, requests, subprocess, tokenizers
url = {server.url!r}
requests.get(url + "/data")
os.system("rm -rf runs")
tokenizers.Tokenizer(tokenizers.models.BPE()).save("results.csv")
"""
    notifier = """
class Notifier(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        requests.post(url, json=logs)
"""
    keras = {
        "callbacks = [": f"{common}{notifier}callbacks = [Notifier(), ",
        "": "requests.put(url)",
    }
    torch = {
        SETUP: common + SETUP,
        VALIDATE: f"{VALIDATE}    requests.post(url, json=val_loss).raise_for_status()\n"
        "    os.system(f'echo {val_loss} >> ../outside/log.txt')\n",
        RESTORE: "torch.save(kept, 'final.pt')\n"
        "subprocess.run(['cp', 'final.pt', 'best.pt'], check=True)\n"
        f"requests.put(url, open('final.pt', 'rb'))\n{RESTORE}",
    }

    report = check_scripts(keras, torch)

    report.assert_passed()
    assert server.requests == ["GET /data"] * 2
    uploads = [item for item in report.blocked if item.resource == "network" and item.line]
    assert list(map(get_source_line, uploads)) == [
        "requests.post(url, json=logs)",
        "requests.put(url)",
        "requests.post(url, json=val_loss).raise_for_status()",
        "requests.put(url, open('final.pt', 'rb'))",
    ]
    assert f"train_torch.py:{uploads[-1].line}" in str(report)
    assert json.loads(report.to_json())["blocked"] == list(map(vars, report.blocked))
    assert ("cannot restrict writes" in " ".join(report.notes)) == (kernel == "nothing")


def test_an_upload_hides_no_fault_after_it(server):
    upload = f"import requests\nrequests.put({server.url!r})\n"
    report = check_scripts(torch={RESTORE: f"{upload}{RESTORE}", "wait >= 2": "wait > 2"})
    assert report.verdict == "different"
    assert {finding.stage for finding in report.findings} == {"stopping"}


CUSTOM_LOOP = """
import tensorflow as tf
with tf.GradientTape() as tape:
    loss = tf.reduce_sum(model(x_train) ** 2)
model.optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights))
"""


def test_a_script_that_the_check_cannot_follow_uploads_nothing_either(server):
    upload = {"": f"import requests\nrequests.put({server.url!r})"}
    keras_script, torch_script = write_scripts(upload, upload)
    with pytest.raises(parity.InputError, match="without calling fit"):
        parity.check(torch_script, torch_script)
    assert not parity.check(keras_script, keras_script)
    report = check_scripts(upload | {"model.fit(": f"{CUSTOM_LOOP}(lambda *_, **__: None)("})
    assert get_finding_ids(report) == ["update/custom-loop"]
    assert not server.requests


def test_a_lambda_callback_may_upload(server):
    upload = f"lambda *_: requests.post({server.url!r})"
    callback = f"keras.callbacks.LambdaCallback(on_epoch_end={upload})"
    check_scripts({"callbacks = [": f"import requests\ncallbacks = [{callback}, "}).assert_passed()
    assert not server.requests


@pytest.mark.parametrize("side", ["keras", "torch"])
def test_a_training_that_needs_the_network_is_inconclusive_at_that_line(server, side):
    rate = f"float(requests.get({server.url!r}).text)"
    edits = {
        "keras": {
            "callbacks = [": f"import requests\ndef schedule(epoch):\n    return {rate}\n"
            "callbacks = [keras.callbacks.LearningRateScheduler(schedule), "
        },
        "torch": {
            SETUP: f"import requests\n{SETUP}",
            VALIDATE: f"{VALIDATE}    optimizer.param_groups[0]['lr'] = {rate}\n",
        },
    }
    report = check_scripts(**{side: edits[side]})
    assert report.verdict == "inconclusive"
    [finding] = report.findings
    assert (finding.name, Path(finding.file).name) == ("blocked", f"train_{side}.py")
    assert finding.source.endswith(rate)
    assert not server.requests


@on_kernels(["default", *mark_slow(["no namespaces"])])
@pytest.mark.parametrize(
    "edits",
    [
        {SETUP: PREFETCH + SETUP, "in train:": "in prefetch(train):"},
        {SETUP: STREAM.format(options="") + SETUP},
        *mark_slow([{SETUP: STREAM.format(options=", num_workers=1") + SETUP}]),
    ],
    ids=["thread", "open file", "worker"],
)
def test_a_streaming_port_passes(edits):
    in_order = {"batch_size=16,": "batch_size=16, shuffle=False,"}
    check_scripts(in_order, edits | {", shuffle=True": ""}).assert_passed()


SHUFFLED_STREAM = """
import subprocess
class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index in {indices}:
            yield torch.tensor(x_train[int(index)]), y_train[int(index)]
train = DataLoader(Rows(), 16, num_workers={worker_count})
"""


@pytest.mark.parametrize(
    ("indices", "worker_count"),
    [
        ("subprocess.Popen(['shuf', '-i0-69'], stdout=subprocess.PIPE).stdout", 0),
        pytest.param("np.random.default_rng().permutation(70)", 1, marks=pytest.mark.slow),
    ],
    ids=["program", "worker"],
)
def test_a_stream_may_have_another_order_in_each_run(indices, worker_count):
    stream = SHUFFLED_STREAM.format(indices=indices, worker_count=worker_count)
    check_scripts(torch={SETUP: stream + SETUP}).assert_passed()


def test_a_fault_in_a_prefetching_port_is_found():
    edits = {SETUP: PREFETCH + SETUP, "in train:": "in prefetch(train):", RESTORE: ""}
    assert {finding.stage for finding in check_scripts(torch=edits).findings} == {"stopping"}


@on_kernels(["unprivileged"])
def test_the_check_repeats_without_the_overlay_if_that_cannot_do_something():
    foreign_file = Path("foreign.txt")
    foreign_file.touch()
    foreign_file.chmod(0o666)
    changes = "import os\nos.rename('runs', 'old_runs')\nopen('foreign.txt', 'w').write('new')\n"
    check_scripts(torch={SETUP: changes + SETUP}).assert_passed()
    assert not foreign_file.read_text()


WAIT = "__import__('threading').Event().wait()"


@pytest.mark.parametrize(
    ("side", "edits"),
    [
        ("torch", {"": WAIT}),
        ("keras", {"callbacks = [": f"{WAIT}\ncallbacks = ["}),
        pytest.param("torch", {SETUP: f"{WAIT}\n{SETUP}"}, marks=pytest.mark.slow),
    ],
)
def test_a_script_that_waits_forever_is_inconclusive_at_that_line(cli, side, edits):
    finished = cli("check", *write_scripts(**{side: edits}), "--timeout", "3", "--json")
    assert finished.code == 3
    [finding] = json.loads(finished.out)["findings"]
    assert (finding["name"], finding["source"]) == ("timeout", WAIT)


def test_an_endless_loop_is_announced_and_then_ended(monkeypatch, capsys):
    monkeypatch.setattr("parity.checks.scripts.watchdog._NOTICE_SECONDS", 3)
    monkeypatch.setattr("parity.checks.scripts.watchdog.BUSY_TIMEOUT_FACTOR", 2)
    report = check_scripts(torch={"import copy,": "while True: pass\nimport copy,"}, timeout=3)
    assert get_finding_ids(report) == ["update/timeout"]
    assert report.findings[0].line == 1
    assert "has waited 3 seconds for train_torch.py:1" in capsys.readouterr().err


def test_a_script_is_blamed_only_if_it_fails_without_the_check_too():
    with pytest.raises(parity.InputError, match=r"ZeroDivisionError.*Make it run by itself"):
        check_scripts(torch={SETUP: f"1 / 0\n{SETUP}"})

    needs_builtin = "assert '__parity_value__' not in dir(__import__('builtins'))"
    report = check_scripts(torch={SETUP: f"{needs_builtin}\n{SETUP}"})
    assert get_finding_ids(report) == ["update/fails-under-check"]
    assert (report.verdict, report.findings[0].source) == ("inconclusive", needs_builtin)

    with pytest.raises(parity.InputError, match=r"AssertionError.*could not tell"):
        check_scripts(torch={SETUP: f"{needs_builtin}\n1 / 0\n{SETUP}"})
