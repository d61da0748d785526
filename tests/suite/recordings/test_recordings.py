import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

import parity
from parity.suite.recordings import schema
from tests.suite import test_broken_ports as faults

TEST_DIRECTORY = Path(__file__).parent


def run_without_library(library, *arguments, **environment):
    """Run the command line in a process that cannot import `library`."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, f"{library}.py").write_text("raise ModuleNotFoundError")
        environment = os.environ | environment | {"PYTHONPATH": directory}
        command = [sys.executable, "-m", "parity", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "keras.json"
    completed = run_without_library(
        "torch", "record", "classifier", "scripted", "diverging", "--seed", 5, "--out", path
    )
    assert (completed.returncode, completed.stderr) == (0, "")
    return path


def write_modified_recording(recording, tmp_path, modify):
    document = json.loads(recording.read_text())
    modify(document)
    (tmp_path / "changed.json").write_text(json.dumps(document))
    return tmp_path / "changed.json"


def test_record_needs_no_torch_and_verify_needs_no_tensorflow(recording):
    completed = run_without_library("tensorflow", "verify", recording, "--json")
    document = json.loads(completed.stdout)
    assert (completed.returncode, document["verdict"]) == (0, "same")
    assert len(document["results"]) > 500
    assert sum(result["method"] == "direct" for result in document["results"]) == 9
    assert max(map(len, recording.read_text().splitlines())) < 1000


def test_import_failure_prints_one_error_line(recording):
    completed = run_without_library("torch", "verify", recording)
    assert (completed.returncode, completed.stderr.count("\n")) == (2, 1)
    assert "torch is installed but fails to import" in completed.stderr


def test_tf_keras_recording_verifies(tmp_path):
    path = tmp_path / "legacy.json"
    assert (
        run_without_library(
            "torch", "record", "scripted", "convnet", "--out", path, TF_USE_LEGACY_KERAS="1"
        ).returncode
        == 0
    )
    assert json.loads(path.read_text())["release"].startswith("tf-keras-2.")
    assert parity.verify(path).verdict == "same"


def test_format_version_1_from_tensorflow_2_15_verifies_as_that_release(tmp_path):
    path = TEST_DIRECTORY / "keras-2.15.json"
    report = parity.verify(path)
    assert (report.verdict, report.versions["tensorflow"]) == ("same", "2.15.1")
    assert "numpy 1.26.4 to" in str(report)
    relabelled_path = write_modified_recording(
        path, tmp_path, lambda document: document.update(release="keras-3.16.0")
    )
    assert parity.verify(relabelled_path).verdict == "different"


def test_comparing_recordings_detects_changes_between_releases(cli, tmp_path):
    parity.record(
        ["classifier", "plateau"],
        out=tmp_path / "new.json",
        patience=[2, 50],
        restore_best_weights=True,
    )
    completed = cli(
        "verify", TEST_DIRECTORY / "keras-2.15.json", "--against", tmp_path / "new.json"
    )
    text = " ".join(completed.out.split())
    assert completed.code == 1
    assert "The curves agree, but the stoppers" in text
    assert "The curves differ" not in text
    assert "keras 2.15.0 to 3." in text
    assert parity.compare_recordings(tmp_path / "new.json", tmp_path / "new.json").verdict == "same"


@pytest.mark.parametrize(
    ("inject_fault", "expected_cause"),
    [
        (faults.disable_eval_mode, "The curves differ"),
        (faults.ties_improve, "The curves agree, but the stoppers"),
    ],
)
def test_verify_reports_whether_curves_or_stoppers_differ(
    recording, monkeypatch, inject_fault, expected_cause
):
    inject_fault(monkeypatch)
    report = parity.verify(recording)
    assert report.verdict == "different"
    assert report.findings[0].cause.startswith(expected_cause)


def test_different_weights_with_equal_curves_are_reported(recording, tmp_path):
    def scale_weights(document):
        for epoch in document["problems"][0]["epochs"]:
            epoch["weights"][1] *= 1.01

    assert (
        parity.verify(write_modified_recording(recording, tmp_path, scale_weights)).findings[0].name
        == "weights-differ"
    )


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda d: d.update(format_version=2, surprise=1), "Upgrade stop-parity"),
        (lambda d: d.update(format="other"), "is not a recording"),
        (lambda d: d.update(problems=[]), "damaged"),
        (lambda d: d.update(release="lightning"), "damaged"),
        (lambda d: d["problems"][0]["cases"][0].update(best_value=123.0), "damaged"),
        (lambda d: d["problems"][0]["epochs"][0].update(logs={}), "damaged"),
        (lambda d: d["problems"][0].update(dtype="float32"), "has changed"),
        (lambda d: d["problems"][0].update(cases=[]), "damaged"),
        (lambda d: d["problems"][0]["epochs"].pop(), "damaged"),
        (lambda d: d["problems"][0]["cases"][0].update(settings={"patients": 1}), "damaged"),
        (lambda d: d["problems"][0].update(seed=6), "has changed since it was recorded"),
    ],
)
def test_invalid_recording_is_rejected(cli, recording, tmp_path, modify, message):
    completed = cli("verify", write_modified_recording(recording, tmp_path, modify))
    assert (completed.code, completed.out, message in completed.err) == (2, "", True)


def test_missing_truncated_and_deeply_nested_files_are_rejected(cli, recording, tmp_path):
    assert cli("verify", tmp_path / "none.json").code == 2
    for content in (recording.read_bytes()[:-50], b"[" * 10**6, b"\xff\xfe\x00"):
        (tmp_path / "bad.json").write_bytes(content)
        assert "damaged" in cli("verify", tmp_path / "bad.json").err


def test_large_corrupt_file_is_rejected_within_memory_limit(tmp_path):
    path = tmp_path / "huge.json"
    prefix = b'{"format": "stop-parity recording", "format_version": 1, "problems": ['
    path.write_bytes(prefix + b"[]," * 33_000_000 + b"[]]}")
    limited_command = (
        f"ulimit -v 600000; exec {shlex.quote(sys.executable)} -m parity verify huge.json"
    )
    completed = subprocess.run(
        ["bash", "-c", limited_command], cwd=tmp_path, capture_output=True, text=True
    )
    assert completed.returncode == 2
    assert completed.stderr.startswith("error: huge.json is damaged")


def test_memory_error_exits_with_code_2(cli, recording, monkeypatch):
    monkeypatch.setattr(schema, "read_recording", lambda path: bytearray(10**15))
    completed = cli("verify", recording)
    assert completed.code == 2
    assert "ran out of memory" in completed.err


def test_utf16_and_bom_encodings_are_decoded(recording, tmp_path):
    for encoding in ("utf-16", "utf-8-sig"):
        (tmp_path / "saved.json").write_text(recording.read_text(), encoding=encoding)
        assert schema.read_recording(tmp_path / "saved.json") == schema.read_recording(recording)


def test_replacing_a_file_requires_overwrite_flag(cli, tmp_path):
    (path := tmp_path / "kept.json").write_text("mine")
    arguments = "record", "scripted", "--patience", 1, "--out", path
    assert (cli(*arguments).code, path.read_text()) == (2, "mine")
    assert cli(*arguments, "--overwrite").code == 0
    assert cli("verify", path).code == 0


def test_verify_requires_the_unchanged_custom_problem(tmp_path):
    custom = replace(parity.built_in("plateau"), name="custom", epochs=4)
    path = tmp_path / "custom.json"
    parity.record(custom, out=path, patience=1)
    assert parity.verify(path, custom).verdict == "same"
    with pytest.raises(parity.InputError, match="is a custom problem"):
        parity.verify(path)
    with pytest.raises(parity.InputError, match="has changed"):
        parity.verify(path, replace(custom, batch_size=8))
