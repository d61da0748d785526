"""The ports in examples/convert are what `parity convert` writes, and they pass the check."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import parity

pytestmark = pytest.mark.usefixtures("preloaded")
EXAMPLES = Path(__file__).parents[2] / "examples/convert"


@pytest.mark.parametrize(
    "name", ["bars_keras.py", pytest.param("wave_keras.ipynb", marks=pytest.mark.slow)]
)
def test_example_is_regenerated_and_passes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLES / name, name)
    port = Path(name.replace("keras", "torch"))
    parity.convert(name, out=port).assert_passed()
    assert port.read_bytes() == (EXAMPLES / port).read_bytes()


def test_port_runs_without_tensorflow_and_its_flags_work():
    program = (
        "import runpy, sys; sys.modules.update(keras=None, tensorflow=None); "
        f"names = runpy.run_path({str(EXAMPLES / 'bars_torch.py')!r}); "
        "print(names['stopper'].settings.patience, names['model'][1].out_channels)"
    )
    command = [sys.executable, "-c", program, "--patience", "1", "--filters", "3"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.splitlines()[-1] == "1 3"
