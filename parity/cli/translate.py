from typing import Annotated, Any

import typer

from parity.cli import options
from parity.cli.output import emit_report
from parity.core.errors import InputError
from parity.stopping.settings import expand_axes


@options.with_settings_and_like
def translate(
    to: Annotated[
        str,
        typer.Option(
            metavar="LIBRARY",
            help="torch_side, lightning, ignite, skorch, transformers or early-stopping-pytorch.",
        ),
    ] = "torch_side",
    json: options.Json = False,
    **settings: Any,
) -> None:
    """Turn Keras's settings into code for another library, and say whether that is exact.

    Give one value for each setting.

    Example: parity translate --to lightning --patience 3 --min-delta 0.01 --restore-best-weights
    """
    from parity.translation import translate

    combination, *extras = expand_axes(settings)
    if extras:
        raise InputError(f"Got {len(extras) + 1} combinations. Pass one value for each setting.")
    emit_report(translate(to, **combination), json)
