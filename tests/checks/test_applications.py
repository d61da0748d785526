"""Correct ports of `keras.applications` models pass, at full depth on small images."""

import pytest

import parity
from tests.helpers import applications
from tests.helpers.marks import mark_slow
from tests.helpers.small import assert_passes

BUILDERS = {
    "mobilenet_v2": applications.build_mobilenet_v2,
    "resnet50": applications.build_resnet50,
    "efficientnet_b0": applications.build_efficientnet_b0,
}


@pytest.mark.parametrize("name", ["mobilenet_v2", *mark_slow(["resnet50", "efficientnet_b0"])])
def test_correct_port_passes(name):
    arguments = BUILDERS[name](size=64, sample_count=10, batch_size=4, epochs=1)
    assert assert_passes(parity.check_port(**arguments)).steps == 2
