"""Twelve script pairs in different styles, unmodified and with a one-line fault."""

import shutil
from pathlib import Path

import pytest

import parity
from tests.checks.scripts.faults import FAULTS
from tests.helpers.marks import mark_slow
from tests.helpers.scripts import apply_edits, get_finding_ids

PAIRS_DIRECTORY = Path(__file__).with_name("pairs")
FAST_FAULTS = FAULTS[::4]
"""One fault per stage."""
DISTANT_FAULT_NAMES = {
    "extra-recurrent-layer",
    "default-initialization",
    "stops-an-epoch-late",
}
"""Faults whose finding is located more than five lines from the edit."""

pytestmark = pytest.mark.usefixtures("preloaded")


def copy_pair(pair):
    shutil.copytree(PAIRS_DIRECTORY / pair, ".", dirs_exist_ok=True)
    return [next(Path().rglob(name)) for name in ("train_keras.py", "train_torch.py")]


def snapshot_files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("pair", sorted(path.name for path in PAIRS_DIRECTORY.iterdir()))
def test_correct_port_passes_and_its_directory_is_unchanged(pair):
    scripts = copy_pair(pair)
    initial_files = snapshot_files()
    report = parity.check(*scripts)
    assert report.verdict == "same", str(report)
    assert report.extent.is_whole
    assert snapshot_files() == initial_files


@pytest.mark.parametrize(
    "fault",
    [*FAST_FAULTS, *mark_slow(fault for fault in FAULTS if fault not in FAST_FAULTS)],
    ids=lambda fault: fault.name,
)
def test_injected_fault_is_reported_at_its_stage(fault):
    scripts = copy_pair(fault.pair)
    file = Path(fault.file)
    source = file.read_text()
    file.write_text(apply_edits(source, {fault.old: fault.new}))
    line = source.partition(fault.old)[0].count("\n") + 1

    report = parity.check(*scripts)

    assert report.verdict == "different", str(report)
    first_finding = next(finding for finding in report.findings if finding.verdict == "different")
    assert first_finding.stage == fault.stage, str(report)
    is_near = Path(first_finding.file).name == file.name and abs(first_finding.line - line) <= 5
    assert is_near == (fault.name not in DISTANT_FAULT_NAMES), str(report)


def test_builtin_adam_and_default_initialization_are_the_only_findings():
    scripts = copy_pair("reference")
    builtin_edits = {"torch_side.init_like_keras(model)": "", "torch_side.Adam": "torch.optim.Adam"}
    scripts[1].write_text(apply_edits(scripts[1].read_text(), builtin_edits))

    report = parity.check(*scripts)
    assert get_finding_ids(report) == ["initialization/initializer", "update/epsilon-placement"]
    assert report.verdict == "different"

    accepted_report = parity.check(*scripts, accept=["epsilon-placement", "initialization"])
    accepted_report.assert_passed()
    assert get_finding_ids(accepted_report) == get_finding_ids(report)


def test_lightning_default_check_finite_is_reported():
    scripts = copy_pair("lightning_trainer")
    scripts[1].write_text(apply_edits(scripts[1].read_text(), {", check_finite=False": ""}))

    report = parity.check(*scripts)
    assert get_finding_ids(report) == ["stopping/nan-stops"], str(report)
    assert "EarlyStopping(" in report.findings[0].source
