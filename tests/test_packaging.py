import subprocess
import sys
import zipfile
from pathlib import Path


def test_wheel_works_outside_the_checkout(tmp_path):
    root = Path(__file__).parents[1]
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, root],
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    for name in (
        "parity/py.typed",
        "torch_side/py.typed",
        "keras_side/py.typed",
        "*.dist-info/licenses/LICENSE",
    ):
        assert list(tmp_path.glob(name))
    code = (
        "import parity; parity.built_in('quadratic'); parity.replay_report([1]).to_html(); "
        "print(parity.__file__)"
    )
    assert subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, text=True
    ).startswith(str(tmp_path))


def test_version_option_prints_the_version(cli):
    assert cli("--version").out.startswith("stop-parity 0.")
