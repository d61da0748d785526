"""Keras and torch settings that would invalidate a comparison unless overridden."""

import functools
import os
import subprocess
import sys

import pytest
import torch
from keras import layers
from torch import nn

from tests.helpers.small import Port, assert_passes, build_keras_model, run_check


def test_mixed_precision_is_compared_in_float32():
    def compute_loss(self, x, y):
        with torch.autocast("cpu"):
            return Port.compute_loss(self, x, y)

    layer = layers.Dense(16, dtype="mixed_bfloat16")
    report = assert_passes(
        run_check(
            build_keras_model(layer), Port(nn.Linear(16, 16)).override(compute_loss=compute_loss)
        )
    )
    assert "compared in float32" in report.notes[0]
    assert layer.compute_dtype == "bfloat16"
    with torch.autocast("cpu"):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16


def test_reduced_matmul_precision_is_disabled(request):
    kernels = torch.backends.mkldnn.matmul
    request.addfinalizer(
        functools.partial(setattr, kernels, "fp32_precision", kernels.fp32_precision)
    )
    kernels.fp32_precision = "bf16"

    def before_step(self):
        assert kernels.fp32_precision == "ieee"

    assert_passes(run_check(build_keras_model(), Port().override(before_step=before_step)))
    assert kernels.fp32_precision == "bf16"


SCRIPT = """
import parity
from tests.helpers.small import Port, run_check, build_keras_model
try:
    print(run_check(build_keras_model(), Port()).steps)
except parity.InputError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("environment", "expected_output"),
    [({"KERAS_MAX_EPOCHS": "1"}, "12"), ({"KERAS_BACKEND": "torch"}, "KERAS_BACKEND=tensorflow")],
)
def test_keras_environment_variables_give_a_result_or_a_one_line_error(
    environment, expected_output
):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=True,
    )
    assert len(result.stdout.splitlines()) == 1
    assert expected_output in result.stdout
