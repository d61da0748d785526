"""Test that a new process trains in forked workers, and the test process trains serially."""

import json
import subprocess
import sys

import pytest

import parity

PROBLEMS = ["scripted-sparse", "diverging"]
RUN = f"""
import sys, parity
print(parity.run({PROBLEMS}, direct=1).to_json())
assert "torch" not in sys.modules
"""
# The torch worker derives different settings from Keras, and the Keras workers exit early.
RUN_WITH_FAULTY_WORKERS = f"""
import os, parity
from parity.suite import default_grid, training

parent = os.getpid()
derive = default_grid.derive_settings
run_keras = training.run_keras
default_grid.derive_settings = lambda *args: derive(*args)[: None if os.getpid() == parent else 2]
training.run_keras = lambda *args: run_keras(*args) if os.getpid() == parent else os._exit(1)
print(parity.run({PROBLEMS}, direct=1).to_json())
"""


@pytest.fixture(scope="module")
def serial_report():
    return json.loads(parity.run(PROBLEMS, direct=1).to_json())


@pytest.mark.parametrize("program", [RUN, RUN_WITH_FAULTY_WORKERS], ids=["correct", "faulty"])
def test_parallel_report_equals_serial_report(program, serial_report):
    completed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
    assert json.loads(completed.stdout) == serial_report
