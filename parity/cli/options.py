"""The flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from parity.core.errors import InputError
from parity.report.figures import get_plot_format


def _check_plot(path: Path | None) -> Path | None:
    """Reject an unsupported suffix before the training starts."""
    if path:
        get_plot_format(path)
    return path


Problems = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[PROBLEM]...",
        show_default=False,
        help="By default: quadratic, diverging, classifier, convnet, plateau, scripted and "
        "scripted-sparse. On request: fashion-mnist, fashion-mnist-regularised.",
    ),
]
Seed = Annotated[
    int | None, typer.Option(metavar="N", help="Seed weights, batch order and generated data.")
]
DataDir = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Fashion-MNIST's files, instead of a download.")
]

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")]
Plot = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write the figure: .png or .svg.", callback=_check_plot),
]


class _Flag(NamedTuple):
    metavar: str
    help: str
    parse: Callable[[str], Any] | None = None
    """The parser for each item, if the flag takes a list."""


def _parse_baseline(text: str) -> float | None:
    return None if text.lower() == "none" else float(text)


_SETTINGS = {
    "monitor": _Flag("NAME", "The metric to watch; val_loss if not given."),
    "min_delta": _Flag("X,...", "A gain must exceed this to count.", float),
    "patience": _Flag("N,...", "Epochs without improvement before the stop.", int),
    "mode": _Flag("auto|min|max", "Whether the metric should fall or rise."),
    "baseline": _Flag(
        "X,...", "Only a value better than this restarts the patience; or none.", _parse_baseline
    ),
    "restore_best_weights": _Flag("", "Keep the best epoch's weights."),
    "start_from_epoch": _Flag("N,...", "How many first epochs to ignore.", int),
}
_LIKE = _Flag("NAME,...", "Whose behaviour: keras-2.10, tf-keras-2.22, lightning...", str)


Command = Callable[..., None]


def with_settings(command: Command) -> Command:
    """Add a flag for each setting. Given flags reach `**settings` in command-line order."""
    return _add_flags(command, _SETTINGS)


def with_settings_and_like(command: Command) -> Command:
    return _add_flags(command, {"like": _LIKE, **_SETTINGS})


def _add_flags(command: Command, flags: dict[str, _Flag]) -> Command:
    @functools.wraps(command)
    def wrapper(context: typer.Context, **arguments: Any) -> None:
        settings = {
            name: _parse_flag(name, flags[name], value)
            for name, value in context.params.items()
            if name in flags and value is not None
        }
        others = {name: value for name, value in arguments.items() if name not in flags}
        command(**others, **settings)

    keyword = inspect.Parameter.KEYWORD_ONLY
    *declared, _ = inspect.signature(command).parameters.values()
    parameters = [*declared, inspect.Parameter("context", keyword, annotation=typer.Context)]
    for name, flag in flags.items():
        kind = str | None if flag.metavar else bool | None
        option = typer.Option(
            None, _to_flag(name), metavar=flag.metavar, help=flag.help, rich_help_panel="Settings"
        )
        parameters.append(inspect.Parameter(name, keyword, default=option, annotation=kind))
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _to_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parse_flag(name: str, flag: _Flag, text: Any) -> Any:
    if flag.parse is None:
        return text
    option = _to_flag(name)
    items = [item.strip() for item in text.split(",")]
    # "0,001" is far likelier a decimal comma than the list 0 and 1.
    if any(len(item) > 1 and item.startswith("0") and item.isdigit() for item in items):
        raise InputError(f"{option} {text}: commas separate values. Write decimals with a point.")
    try:
        return [flag.parse(item) for item in items]
    except ValueError:
        numbers = "whole numbers" if flag.parse is int else "numbers"
        raise InputError(f"{option} takes {numbers} separated by commas, not {text!r}.") from None
