"""The installed `parity` command works beside the newest torch, torchvision and torchinfo."""

import gzip
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.data import FASHION_MNIST
from tests.helpers.scripts import write_scripts
from tests.test_docs import CODE_BLOCK_PATTERN, ROOT, apply_diff, assert_output_matches

pytestmark = pytest.mark.newest


@pytest.fixture(autouse=True)
def hide_checkout(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)


def run_parity(*arguments):
    command = [Path(sys.executable).with_name("parity"), *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def assert_same(result):
    assert (result.returncode, result.stdout[:5]) == (0, "same:"), result.stdout + result.stderr


def test_tutorial_goes_from_different_to_same():
    shutil.copytree(ROOT / "examples", "examples")
    exit_codes = []
    tutorial = (ROOT / "docs/check.md").read_text().split("\n## Tutorial")[1].split("\n## ")[0]
    for language, code, expected_output in CODE_BLOCK_PATTERN.findall(tutorial):
        if language == "diff":
            apply_diff(code)
        elif language == "sh" and expected_output:
            result = run_parity(*shlex.split(code)[1:])
            assert result.stdout, result.stderr
            assert_output_matches(expected_output, result.stdout)
            exit_codes.append(result.returncode)
    assert exit_codes == [1, 0]
    assert Path("report.html").is_file()


def test_fashion_mnist_through_torchvision_transforms():
    raw_directory = Path("data/FashionMNIST/raw")
    raw_directory.mkdir(parents=True)
    for archive in FASHION_MNIST.glob("*-ubyte.gz"):
        (raw_directory / archive.stem).write_bytes(gzip.decompress(archive.read_bytes()))
    directory = Path(__file__).with_name("fashion_mnist")
    scripts = directory / "train_keras.py", directory / "train_torch.py"
    assert_same(run_parity("check", *scripts, "--keras-args", "data", "--torch-args", "data"))


def test_torchinfo_summary_before_the_training():
    summary = "import torchinfo\ntorchinfo.summary(model, (1, 4))\nmodel.to('cpu')\noptimizer = "
    assert_same(run_parity("check", *write_scripts(torch={"optimizer = ": summary})))
