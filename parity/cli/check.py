from pathlib import Path
from typing import Annotated

import typer

from parity.cli import options
from parity.cli.output import check_output_paths, emit_report
from parity.core.deadline import DEFAULT_TIMEOUT_SECONDS


def check(
    keras_script: Annotated[Path, typer.Argument(help="The original script or notebook.")],
    torch_script: Annotated[Path, typer.Argument(help="Its port to PyTorch.")],
    module: Annotated[
        bool, typer.Option("--module", help="Both are module names, as for python -m.")
    ] = False,
    keras_args: Annotated[
        str, typer.Option(metavar='"..."', help="The Keras script's own arguments.")
    ] = "",
    torch_args: Annotated[
        str, typer.Option(metavar='"..."', help="The torch script's own arguments.")
    ] = "",
    keras_python: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="The Python that has the original's libraries."),
    ] = None,
    fit: Annotated[
        int | None, typer.Option(metavar="N", help="Check only this call of fit, from 1.")
    ] = None,
    torch_training: Annotated[
        int | None, typer.Option(metavar="N", help="Check only this training of the port, from 1.")
    ] = None,
    accept: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help="Findings or stages to list, and not to fail on."),
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="Compare every step, without a time limit.")
    ] = False,
    timeout: Annotated[
        int, typer.Option(metavar="SECONDS", help="Abort a script that is idle for this long.")
    ] = DEFAULT_TIMEOUT_SECONDS,
    seeds: Annotated[
        int | None,
        typer.Option(metavar="N", help="Also train both scripts for real, N times each."),
    ] = None,
    json: options.Json = False,
    html: options.Html = None,
) -> None:
    """Run a Keras training script beside its PyTorch port, and name the lines that differ.

    Both run as they are. They change no real file, and are offline from their first training step.

    Example: parity check examples/keras_original.py examples/torch_port.py
    """
    from parity.checks import check

    check_output_paths([keras_script, torch_script], [html])
    names = [name.strip() for value in accept or () for name in value.split(",") if name.strip()]
    report = check(
        keras_script,
        torch_script,
        module=module,
        keras_args=keras_args,
        torch_args=torch_args,
        keras_python=keras_python,
        fit=fit,
        torch_training=torch_training,
        accept=names,
        full=full,
        timeout=timeout,
        seeds=seeds,
    )
    emit_report(report, json, html)
