"""The entry point."""

import atexit
import gc
import io
import sys
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from parity.cli import check, convert, record, replay, run, translate, verify
from parity.core.errors import ParityError


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        # Typer would exit with 1 on these two, which means `different`.
        try:
            return super().invoke(ctx)
        except BrokenPipeError as error:
            _exit_with_error(str(error))
        except EOFError as error:
            _exit_with_error(_format_crash_message(error))


app = typer.Typer(
    cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)
for command in (
    convert.convert,
    check.check,
    run.run,
    replay.replay,
    translate.translate,
    record.record,
    verify.verify,
):
    app.command()(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"stop-parity {version('stop-parity')}")
        raise typer.Exit


@app.callback(epilog="Example: parity run quadratic --patience 25 --restore-best-weights")
def parity(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Does PyTorch training stop where Keras's did, and keep the same weights?

    Exit codes:
    0 same or rounding
    1 different
    2 bad input, a missing library or a crash
    3 inconclusive: something could not be compared
    """


def main() -> None:
    # Skip the garbage collection at exit, which would traverse all of a framework's objects.
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A pipe on Windows has no box characters.
    try:
        app(prog_name="parity")
    except (ParityError, OSError) as error:
        _exit_with_error(str(error))
    except Exception as error:
        _exit_with_error(_format_crash_message(error))


def _format_crash_message(error: Exception) -> str:
    summary = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":.")
    if isinstance(error, MemoryError):
        return f"parity ran out of memory ({summary}). Free memory, or use less data."
    return f"parity crashed ({summary}). Make the same call from Python to see the traceback."


def _exit_with_error(message: str) -> NoReturn:
    from parity.report.terminal import escape_control_characters

    print(f"error: {escape_control_characters(message)}", file=sys.stderr)
    sys.exit(2)
