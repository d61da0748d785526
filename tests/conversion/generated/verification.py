"""Convert one generated script, and verify its port."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import parity
from tests.conversion.generated.scripts import generate_script
from tests.helpers.preloaded import start_preloaded


class Outcome(NamedTuple):
    status: str
    """`pass`, or the first stage that failed."""
    details: str = ""


def verify_script(seed, check=True):
    """Convert the script for `seed` in the working directory. Lint, run and check the port."""
    original, port = Path("original.py"), Path("port.py")
    original.write_text(generate_script(seed))
    report = parity.convert(original, out=port, overwrite=True, check=check)
    if report.unconverted or report.notes:
        return Outcome("unconverted", str(report))
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", port]
    if (lint := subprocess.run(command, capture_output=True, text=True)).returncode:
        return Outcome("lint error", lint.stdout + lint.stderr)
    process = start_preloaded("torch", _run_port, port.resolve())
    process.join()
    if process.exitcode:
        return Outcome("runtime error", Path("port.log").read_text()[-1000:])
    if check and not report:
        return Outcome(f"check {report.verdict}", str(report))
    return Outcome("pass")


def _run_port(path):
    os.chdir(path.parent)
    sys.modules.update(dict.fromkeys(["keras", "tensorflow"]))  # Their import now fails.
    sys.stdout = sys.stderr = path.with_suffix(".log").open("w", buffering=1)
    sys.argv = [path.name]
    runpy.run_path(str(path), run_name="__main__")
