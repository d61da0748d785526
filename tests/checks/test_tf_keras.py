"""Run the check's tests that are compatible with both Keras 2 and Keras 3 on tf-keras."""

import os
import subprocess
import sys

RUN_ON_TF_KERAS = """
import sys, pytest, tf_keras
sys.modules["keras"] = tf_keras
sys.exit(pytest.main(sys.argv[1:]))
"""
TEST_PATHS = [
    "tests/checks/test_data.py",
    "tests/checks/test_equivalent_forms.py",
    "tests/checks/causes/test_causes.py",
    "tests/checks/test_recurrent.py",
    "tests/torch_side/test_recurrent.py",
]
KEYWORDS = [
    "tf.data", "PyDataset", "generators", "validation_split", "lookups", "add_weight", "separable",
    "class_weights", "loss_weights", "padding_in_the_mean", "schedule", "[ema]", "bilinear",
    "masked_bidirectional", "gate_activation",
]  # fmt: skip


def test_selected_tests_pass_on_tf_keras():
    arguments = ["--quiet", "-W", "ignore", "-k", " or ".join(KEYWORDS), *TEST_PATHS]
    process = subprocess.run(
        [sys.executable, "-c", RUN_ON_TF_KERAS, *arguments],
        env=os.environ | {"TF_USE_LEGACY_KERAS": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout
