from pathlib import Path
from typing import Annotated

import typer

from parity.cli import options
from parity.cli.output import check_output_paths, emit_report


def convert(
    original: Annotated[Path, typer.Argument(help="The Keras script or notebook.")],
    out: Annotated[Path, typer.Option(metavar="PORT", help="The file to write the port to.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace existing files.")] = False,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Write the port without checking it.")
    ] = False,
    keras_args: Annotated[
        str, typer.Option(metavar='"..."', help="The script's own arguments.")
    ] = "",
    keras_python: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="The Python that has the original's libraries."),
    ] = None,
    json: options.Json = False,
    html: options.Html = None,
) -> None:
    """Write the PyTorch port of a Keras training script, and check the two.

    The original runs in the check's sandbox, and is never changed.

    Example: parity convert examples/train_keras.py --out port.py
    """
    from parity.conversion import convert

    check_output_paths([original, out], [html])
    report = convert(
        original,
        out=out,
        overwrite=overwrite,
        check=not no_check,
        keras_args=keras_args,
        keras_python=keras_python,
    )
    emit_report(report, json, html)
