from pathlib import Path

from tests.quick import QUICK_CASES


def test_every_sampled_test_exists():
    for module, names in QUICK_CASES.items():
        source = (Path(__file__).parent / f"{module}.py").read_text()
        assert [name for name in names if f"def test_{name}(" not in source] == [], module
