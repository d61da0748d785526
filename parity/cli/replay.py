import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from parity.cli import options
from parity.cli.output import check_output_paths, emit_report
from parity.core.errors import InputError


@options.with_settings_and_like
def replay(
    log: Annotated[
        Path | None,
        typer.Argument(
            metavar="LOG",
            help="A log file, a TensorBoard or MLflow directory, or - for standard input.",
        ),
    ] = None,
    values: Annotated[
        str | None, typer.Option(metavar='"X X ..."', help="The curve's values, instead of LOG.")
    ] = None,
    run: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The run to replay, counted from 1, if the log has several."
        ),
    ] = None,
    json: options.Json = False,
    html: options.Html = None,
    plot: options.Plot = None,
    **settings: Any,
) -> None:
    """Show where any setting, Keras release or library would have stopped a past run.

    `--like all` compares every release and library.

    Example: parity replay --values "0.59 0.51 0.54 0.48 0.5 0.5" --patience 1,2 --like keras-2.10
    """
    from parity.replays import replay_report

    if log and values is not None:
        raise InputError(f"Got LOG={str(log)!r} and --values. Pass one of them, not both.")
    if not log and values is None and sys.stdin.isatty():
        raise InputError('No input. Pass LOG, or the curve as --values "0.59 0.51 ...".')
    source: Any
    if values is not None:
        source = io.StringIO(values)
    elif log and str(log) != "-":
        source = log
    else:
        source = sys.stdin.buffer
    check_output_paths([log], [html, plot])
    emit_report(replay_report(source, run=run, **settings), json, html, plot)
