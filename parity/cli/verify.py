from pathlib import Path
from typing import Annotated

import typer

from parity.cli import options
from parity.cli.output import check_output_paths, emit_report


def verify(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A file from `parity record`.")],
    against: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Compare with this newer recording instead of PyTorch."),
    ] = None,
    data_dir: options.DataDir = None,
    json: options.Json = False,
    html: options.Html = None,
    plot: options.Plot = None,
) -> None:
    """Train in PyTorch only, and compare the results with a recording of Keras.

    Example: parity verify keras.json
    """
    from parity.suite.recordings import compare_recordings, verify

    check_output_paths([file, against], [html, plot])
    report = compare_recordings(file, against) if against else verify(file, data_dir=data_dir)
    emit_report(report, json, html, plot)
