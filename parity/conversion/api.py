"""`parity.convert`: validate its arguments, write the port, and check it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from parity import sides
from parity.checks import causes
from parity.checks.scripts.api import check, resolve_python, split_arguments
from parity.checks.scripts.report import ScriptReport, create_inconclusive_report
from parity.checks.scripts.sources import resolve_script
from parity.conversion import notebooks
from parity.conversion.conversion import Unconverted, convert_sources
from parity.conversion.imports import COPY_SUFFIX
from parity.conversion.report import ConversionReport
from parity.conversion.tracing import TraceSupervisor
from parity.core.deadline import DEFAULT_TIMEOUT_SECONDS
from parity.core.errors import InputError
from parity.core.files import FilePath, atomic_write
from parity.protocol.notebooks import get_source_line
from parity.protocol.script_trace import ScriptTrace
from parity.protocol.scripts import Request, Script
from parity.report.progress import open_progress_line

MAX_SOURCE_BYTES = 2_000_000


def convert(
    original: FilePath,
    *,
    out: FilePath,
    overwrite: bool = False,
    check: bool = True,
    keras_args: str | Sequence[str] = (),
    keras_python: FilePath | None = None,
) -> ConversionReport:
    """Write the PyTorch port of the Keras script or notebook `original`, and check it.

    The original runs as in `parity.check`, with one step for each `fit`, and is never changed.

    Args:
        original: the path of the Keras training script or notebook, which calls `fit`.
        out: the path of the port. It has the suffix of `original`.
        overwrite: whether `out`, and the converted copy of an imported module, may be replaced.
        check: whether to run `parity.check` on the original and the port.
        keras_args: the arguments of both scripts, as a list or a shell-quoted string.
        keras_python: the interpreter for `original`, which need not have stop-parity installed.
    """
    if not hasattr(os, "fork"):
        raise InputError("parity convert needs Linux or macOS. On Windows, run it under WSL.")
    script = resolve_script("keras", original, split_arguments("keras", keras_args), False)
    output = Path(out)
    _validate_output(script, output, overwrite)
    sides.require_frameworks(*["keras"] * (not keras_python), *["torch"] * check)  # type: ignore[arg-type]
    script = replace(
        script,
        notebooks=[*map(notebooks.insert_markers, script.notebooks[:1]), *script.notebooks[1:]],
    )
    request = Request(script, Script("torch", str(output.resolve()), []), None, frozenset(), False)
    with open_progress_line(is_logged=True) as show_progress:
        supervisor = TraceSupervisor(
            request, resolve_python(keras_python), DEFAULT_TIMEOUT_SECONDS, show_progress
        )
        trace = supervisor.trace_original()
    if isinstance(trace, ScriptReport):
        reasons = " ".join(f"{finding.cause} {finding.fix}" for finding in trace.findings)
        raise InputError(f"{Path(original).name} cannot be converted. {reasons}")
    report = _write_port(script, trace, output, overwrite)
    if report.unconverted or not check:
        return report
    return replace(report, check=_check_port(original, output, keras_args, keras_python))


def _validate_output(script: Script, output: Path, overwrite: bool) -> None:
    suffix = ".ipynb" if script.notebooks else ".py"
    if output.suffix.lower() != suffix:
        raise InputError(
            f"out={str(output)!r} must end with {suffix}, as the port has that format."
        )
    if not output.parent.is_dir():
        raise InputError(
            f"The directory {output.parent} does not exist. Create it, or change --out."
        )
    _validate_paths([output], [script.path], overwrite)


def _validate_paths(outputs: Sequence[Path], inputs: Sequence[str], overwrite: bool) -> None:
    for path in filter(Path.exists, outputs):
        if any(map(path.samefile, inputs)):
            raise InputError(f"{path} is a part of the original. Choose another --out.")
        if not overwrite:
            raise InputError(f"{path} exists. Pass --overwrite to replace it.")


def _write_port(
    script: Script, trace: ScriptTrace, output: Path, overwrite: bool
) -> ConversionReport:
    conversion = convert_sources(_read_sources(script, trace), trace)
    contents = {}
    for path, module in conversion.modules.items():
        if path != script.path:
            contents[Path(path).with_stem(Path(path).stem + COPY_SUFFIX)] = module.bytes
        elif script.notebooks:
            contents[output] = notebooks.write_notebook(script.notebooks[0], module.code)
        else:
            contents[output] = module.bytes
    if output.resolve() in list(contents)[1:]:
        raise InputError(
            f"{output} is the name of a module's converted copy. Choose another --out."
        )
    _validate_paths(list(contents), trace.files, overwrite)
    for target, content in contents.items():
        with atomic_write(target, overwrite=overwrite) as file:
            file.write(content)
    notes = [f"The original ended early, so its later lines were converted unseen: {trace.error}."]
    unconverted = list(map(_locate_in_cell, conversion.unconverted))
    return ConversionReport(
        output, list(contents)[1:], unconverted, None, notes * bool(trace.error)
    )


def _read_sources(script: Script, trace: ScriptTrace) -> Mapping[str, str | bytes]:
    """Return the code of the main file, and then of the modules that it imported."""
    paths = [script.path, *(file for file in trace.files if file.endswith(".py"))]
    for path in paths:
        if path.endswith(".py") and Path(path).stat().st_size > MAX_SOURCE_BYTES:
            raise InputError(f"{path} has over {MAX_SOURCE_BYTES:,} bytes. Move its data to files.")
    main = {script.path: script.notebooks[0].source} if script.notebooks else {}
    return {path: main.get(path) or Path(path).read_bytes() for path in paths}


def _locate_in_cell(item: Unconverted) -> Unconverted:
    origin = get_source_line(item.file, item.line)
    return item._replace(line=origin.line, cell=origin.cell) if origin else item


def _check_port(
    original: FilePath, port: Path, arguments: str | Sequence[str], keras_python: FilePath | None
) -> ScriptReport:
    try:
        return check(
            original, port, keras_args=arguments, torch_args=arguments, keras_python=keras_python
        )
    except InputError as error:  # The original has just run, so the port or the check is at fault.
        return create_inconclusive_report(causes.PORT_FAILS.report({"error": str(error)}))
