"""Test that each example's correct port passes, and that its injected fault is detected."""

import pytest

import parity
from tests.checks.examples.registry import EXAMPLES
from tests.helpers.marks import mark_slow

# Keras's recurrent layers consume their mask, and warn that they do not propagate it.
pytestmark = pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")

NAMES = list(EXAMPLES)
EXPECTED_CAUSES = {
    "weather_lstm": "time-step",
    "sensor_convnet": "pooling-kind",
    "anomaly_autoencoder": "padding",
    "patient_visits_gru": "lost-mask",
    "card_fraud": "sample-weights",
    "census_income": "input-scaling",
    "house_prices": "weighted-mean",
    "ticket_routing": "loss-weights",
    "augmented_convnet": "label-smoothing",
    "mini_xception": "pooling-padding",
    "vision_transformer": "attention-scale",
    "mixed_precision_convnext": "activation",
    "resnet_from_a_loader": "schedule",
    "pet_unet": "upsampling",
    "lesion_dice": "metric",
    "review_bilstm": "time-step",
    "topic_transformer": "normalization-epsilon",
    "entity_tagger": "unknown",
    "miniature_gpt": "dropout-extra",
    "matrix_factorization": "regularizer-scale",
    "two_towers": "unknown",
    "frozen_backbone": "frozen-normalization",
    "fine_tuning": "input-scaling",
    "variational_autoencoder": "unknown",
    "sparse_denoiser": "activation",
}


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A checkpoint's path is relative.


@pytest.mark.parametrize("name", [*NAMES[::2], *mark_slow(NAMES[1::2])])
def test_correct_port_passes(name):
    report = parity.check_port(**EXAMPLES[name](faulty=False))
    report.assert_passed()


@pytest.mark.parametrize("name", [*NAMES[1::2], *mark_slow(NAMES[::2])])
def test_faulty_port_is_different(name):
    report = parity.check_port(**EXAMPLES[name](faulty=True))
    assert report.verdict == "different", str(report)
    assert {finding.name for finding in report.findings} == {EXPECTED_CAUSES[name]}
    assert all(finding.file and finding.line for finding in report.findings)
