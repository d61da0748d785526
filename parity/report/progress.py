"""A progress line on standard error for long-running commands."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[str], None]
_LOG_INTERVAL_SECONDS = 60


@contextmanager
def open_progress_line(is_logged: bool = False) -> Iterator[Progress]:
    """Yield a function that sets the progress line, in a terminal or notebook.

    Elsewhere, as in a CI log, it prints at most one line a minute if `is_logged`.
    """
    from rich.console import Console
    from rich.progress import Progress as Display
    from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn

    from parity.report.terminal import escape_control_characters

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield _create_log_progress(escape_control_characters) if is_logged else ignore_progress
        return
    with Display(
        SpinnerColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as display:
        task = display.add_task("")
        yield lambda text: display.update(task, description=escape_control_characters(text))


def _create_log_progress(escape: Callable[[str], str]) -> Progress:
    last_time = time.monotonic()

    def print_progress(text: str) -> None:
        nonlocal last_time
        if time.monotonic() - last_time >= _LOG_INTERVAL_SECONDS:
            last_time = time.monotonic()
            print(f"parity: {escape(text)}", file=sys.stderr)

    return print_progress


def add_prefix(progress: Progress, prefix: str) -> Progress:
    return lambda text: progress(f"{prefix}: {text}")


def ignore_progress(text: str) -> None:
    """Discard `text`. This is the no-op `Progress`."""
