"""`parity.check`: validate its arguments, and run the scripts."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence

from parity import sides
from parity.checks.pipeline import validate_accept
from parity.checks.scripts.report import ScriptReport
from parity.checks.scripts.sources import resolve_script
from parity.core.deadline import DEFAULT_TIMEOUT_SECONDS
from parity.core.errors import InputError
from parity.core.files import FilePath
from parity.protocol.scripts import Request
from parity.report.progress import open_progress_line
from parity.stopping.settings import validate_integer


def check(
    keras_script: FilePath,
    torch_script: FilePath,
    *,
    module: bool = False,
    keras_args: str | Sequence[str] = (),
    torch_args: str | Sequence[str] = (),
    keras_python: FilePath | None = None,
    fit: int | None = None,
    torch_training: int | None = None,
    accept: Iterable[str] = (),
    full: bool = False,
    timeout: int = DEFAULT_TIMEOUT_SECONDS,
    seeds: int | None = None,
) -> ScriptReport:
    """Run `keras_script` and its PyTorch port `torch_script`, and report the lines that differ.

    Both scripts run unmodified, from the current directory, or a notebook from its own. Their file
    writes are discarded, and their network access is blocked from the first training step on.

    Args:
        keras_script: the path of the Keras training script or notebook, which calls `fit`.
        torch_script: the path of the PyTorch port of `keras_script`.
        module: whether both scripts are module names, as for `python -m`.
        keras_args: the arguments of `keras_script`, as a list or a shell-quoted string.
        torch_args: the arguments of `torch_script`, as a list or a shell-quoted string.
        keras_python: the interpreter for `keras_script`, which need not have stop-parity installed.
        fit: the 1-based index of the only `fit` call to check. By default, all are checked.
        torch_training: the 1-based index of the port's training that corresponds to `fit`.
        accept: the names of findings or stages that are reported but do not fail the check.
        full: whether to compare every training step, without a time limit.
        timeout: the seconds for which a script may be idle, as on a lock, before the check ends.
        seeds: the number of real runs of each script, for `report.seeds`. The verdict ignores them.
    """
    if not hasattr(os, "fork"):
        raise InputError("parity check needs Linux or macOS. On Windows, run it under WSL.")
    request = Request(
        resolve_script("keras", keras_script, split_arguments("keras", keras_args), module),
        resolve_script("torch", torch_script, split_arguments("torch", torch_args), module),
        None if fit is None else validate_integer("fit", fit, least=1),
        validate_accept(accept),
        full,
        None if torch_training is None else validate_integer("torch_training", torch_training, 1),
        None if seeds is None else validate_integer("seeds", seeds, least=2),
    )
    required_sides: list[sides.Side] = ["torch"] if keras_python else ["keras", "torch"]
    sides.require_frameworks(*required_sides)
    python = resolve_python(keras_python)
    timeout = validate_integer("timeout", timeout, least=1)
    from parity.checks.scripts.supervisor import Supervisor  # It cannot be imported on Windows.
    from parity.checks.seeds.api import add_real_runs

    with open_progress_line(is_logged=True) as show_progress:
        report = Supervisor(request, python, timeout, show_progress).run()
        if request.seeds:
            report = add_real_runs(report, request, request.seeds, python, timeout, show_progress)
    return report


def split_arguments(side: sides.Side, args: str | Sequence[str]) -> list[str]:
    try:
        return shlex.split(args) if isinstance(args, str) else list(map(str, args))
    except ValueError as error:
        raise InputError(f"Cannot read --{side}-args: {error}. Quote them as in a shell.") from None


def resolve_python(path: FilePath | None) -> str:
    executable = sys.executable if path is None else shutil.which(path)
    if executable is None:
        raise InputError(
            f"keras_python={str(path)!r} is no program on PATH or on disk. Pass the path of a "
            "Python interpreter, such as .venv/bin/python."
        )
    return os.path.abspath(executable)  # noqa: PTH100  Resolving a link would leave its venv.
