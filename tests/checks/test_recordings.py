"""`record_port` and `verify_port`."""

from pathlib import Path

import keras
import pytest
from torch import nn

import parity
import torch_side
from parity.recording import recorder
from tests.checks.test_late_faults import FAULTS, build_late_keras_model, build_late_port
from tests.helpers.small import (
    BATCH_SIZE,
    Port,
    X,
    Y,
    assert_passes,
    build_keras_model,
    get_finding_names,
    run_check,
    split_data,
)

RECORDING_DIRECTORY = Path(__file__).parent


def verify_recording(path, port, **options):
    return parity.verify_port(
        path, port.model, **port.get_training_code(), **split_data() | options
    )


def test_verify_port_returns_the_same_report_as_check_port(tmp_path):
    path = tmp_path / "port.parity"
    options = {"callbacks": [keras.callbacks.EarlyStopping(patience=1)], "epochs": 20}
    parity.record_port(
        build_keras_model(), out=path, **split_data(), batch_size=BATCH_SIZE, **options
    )
    assert (
        assert_passes(verify_recording(path, Port())).as_dict()
        == run_check(build_keras_model(), Port(), **options).as_dict()
    )


def test_unusable_recording_raises_input_error(tmp_path):
    path = tmp_path / "port.parity"
    parity.record_port(build_keras_model(), out=path, **split_data(), epochs=1)
    with pytest.raises(parity.InputError, match="exists"):
        parity.record_port(build_keras_model(), out=path, **split_data())
    with pytest.raises(parity.InputError, match="other data"):
        verify_recording(path, Port(), train=(X[:60], Y[:60]))
    content = path.read_bytes()
    for corrupted_content, message in [
        (content[:-1], "damaged"),
        (b"", "damaged"),
        (content.replace(b"format 3", b"format 1"), "damaged"),
        (content.replace(b"format 3", b"format 4"), "Upgrade"),
    ]:
        path.write_bytes(corrupted_content)
        with pytest.raises(parity.InputError, match=message):
            verify_recording(path, Port())


@pytest.fixture(scope="module")
def sparse_recording(tmp_path_factory):
    """A recording of 80 steps that stores every eighth step in full."""
    path = tmp_path_factory.mktemp("recordings") / "thinned.parity"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder, "WHOLE_STEP_BYTES", 0)
        parity.record_port(
            build_late_keras_model(), out=path, **split_data(), batch_size=BATCH_SIZE, epochs=20
        )
    return path


def test_correct_port_passes_a_sparse_recording(sparse_recording):
    report = assert_passes(verify_recording(sparse_recording, build_late_port()))
    assert report.steps == 80
    assert "69 of the 80 steps" in report.unseen["training"]


@pytest.mark.parametrize("fault", FAULTS)
def test_sparse_recording_detects_each_late_fault(sparse_recording, fault):
    report = verify_recording(sparse_recording, build_late_port(**FAULTS[fault]))
    assert [(finding.stage, finding.name) for finding in report.findings] == [fault], str(report)


def test_sparse_recording_detects_a_learning_rate_error_in_one_step(sparse_recording):
    def change_rate_in_step_11(self):
        self.model.train()
        self.optimizer.param_groups[0]["lr"] = 0.0101 if self.steps == 10 else 0.01

    assert get_finding_names(
        verify_recording(sparse_recording, build_late_port(before_step=change_rate_in_step_11))
    ) == ["schedule"]


def test_norm_clipping_passes_between_fully_recorded_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "WHOLE_STEP_BYTES", 0)
    keras_model = build_keras_model(optimizer=keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.1))
    parity.record_port(keras_model, out=tmp_path / "a", **split_data(), batch_size=8, epochs=6)
    port = Port(optimizer=lambda p: torch_side.SGD(p, 0.1, 0.9, global_clipnorm=0.1))
    assert_passes(verify_recording(tmp_path / "a", port))


def build_version_1_port(**methods):
    hidden_layers = torch_side.BatchNormalization(16), nn.Dropout(0.1)
    return Port(*hidden_layers, optimizer=torch_side.Adam).override(**methods)


def test_version_1_recording_from_tensorflow_2_15_verifies():
    port = build_version_1_port()
    port.model[0].reset_parameters()
    report = assert_passes(verify_recording(RECORDING_DIRECTORY / "keras-2.15.parity", port))
    assert (report.versions["keras"], report.curve_gap < 1e-4) == ("2.15.0", True)
    assert {"initialization", "training"} <= report.unseen.keys()


def test_version_1_recording_rejects_faulty_ports():
    path = RECORDING_DIRECTORY / "keras-2.15.parity"
    port = build_version_1_port()
    port.model[3].p = 0.5
    assert get_finding_names(verify_recording(path, port)) == ["dropout-rate"]
    faulty_port = build_version_1_port(
        after_step=lambda self: self.steps > 5 and self.model[4].bias.add_(0.3)
    )
    assert (
        verify_recording(path, faulty_port).verdict,
        get_finding_names(verify_recording(path, faulty_port)),
    ) == (
        "inconclusive",
        ["recording"],
    )


def test_version_2_recording_verifies():
    report = assert_passes(
        verify_recording(RECORDING_DIRECTORY / "version-2.parity", build_late_port())
    )
    assert (report.versions["keras"], report.steps) == ("3.16.0", 20)
