"""A sample of the scripts of `python -m tests.conversion.generated`."""

import pytest

from tests.conversion.generated.scripts import generate_script
from tests.conversion.generated.verification import Outcome, verify_script

SEEDS = {
    "first script": 0,
    "row count equals a metric in percent": 1,
    "schedule with a stopper that cannot stop": 6,
    "Nadam": 7,
}


def test_scripts_are_reproducible_and_distinct():
    scripts = list(map(generate_script, range(200)))
    assert scripts == list(map(generate_script, range(200)))
    assert len(set(scripts)) == 200
    for script in scripts:
        compile(script, "original.py", "exec")


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS.values(), ids=SEEDS)
def test_generated_script_converts_and_passes(seed, preloaded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert verify_script(seed) == Outcome("pass")
