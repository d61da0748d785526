from typing import Annotated, Any

import typer

from parity.cli import options
from parity.cli.output import emit_report


@options.with_settings
def run(
    problems: options.Problems = None,
    dtype: Annotated[
        str, typer.Option(metavar="float64|float32", help="The precision of both frameworks.")
    ] = "float64",
    seed: options.Seed = None,
    data_dir: options.DataDir = None,
    direct: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The number of settings per problem to also train separately."
        ),
    ] = None,
    json: options.Json = False,
    html: options.Html = None,
    plot: options.Plot = None,
    **settings: Any,
) -> None:
    """Train the same problems in Keras and in PyTorch, and compare where they stop.

    If no setting is specified, each problem gets a grid derived from its curves.

    Example: parity run quadratic --patience 25 --min-delta 1e-4 --restore-best-weights
    """
    from parity.suite import run

    arguments = {"dtype": dtype, "seed": seed, "data_dir": data_dir, "direct": direct, **settings}
    emit_report(run(problems or None, **arguments), json, html, plot)
