import gc
import os
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import hypothesis
import numpy as np
import pytest

from parity.runner.worker import GC_THRESHOLD
from tests.quick import list_slow_items

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The models are tiny and the workers share the cores, so more threads only add contention.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
# In child processes, glibc reuses freed arrays' memory instead of unmapping it after each step.
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(32 * 2**20))
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(256 * 2**20))

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@dataclass
class CliResult:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process: `cli("replay", "--values", "3 2 1")`."""
    from parity.cli.app import main

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["parity", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CliResult(exit_info.value.code, *capsys.readouterr())

    return invoke


@pytest.fixture
def preloaded(monkeypatch):
    """Make `parity check` fork its workers from a server with the libraries preloaded."""
    from tests.helpers.preloaded import PreloadedProcess

    monkeypatch.setattr("parity.checks.scripts.workers.start_process", PreloadedProcess)


@pytest.fixture(autouse=True)
def seeded_generators(request):
    """Seed by the test's id. Keras takes the seeds of its initial weights from `random`."""
    random.seed(request.node.nodeid)
    np.random.seed(random.getrandbits(32))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exclude the libraries that the test modules import from garbage collection."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(GC_THRESHOLD)
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the markers.
def pytest_collection_modifyitems(items):
    for item in list_slow_items(items, Path(__file__).parent):
        item.add_marker(pytest.mark.slow)
    for item in items:
        if item.get_closest_marker("third_party_warnings"):
            item.add_marker(
                pytest.mark.filterwarnings("ignore", r"error:::(parity|torch_side|keras_side)")
            )
