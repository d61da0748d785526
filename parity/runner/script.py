"""Locate the running line of a script, and describe its errors."""

import ast
import dis
import functools
import linecache
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType

from parity.core.errors import InputError
from parity.core.ownership import is_user_code
from parity.protocol.scripts import Script, ScriptFailure
from parity.protocol.torch_records import SourceLocation
from parity.runner.legacy_keras import is_raised_in_fit, may_need_keras_2

_COMPREHENSION_NAMES = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_HOSTED_PATHS = ("/content/", "/kaggle/")
_COLUMNS: dict[int, tuple[CodeType, list[int]]] = {}
"""Maps the `id` of a code object to that object and the end column of each instruction."""


class ScriptError(InputError):
    """Wraps the `ScriptFailure` of an exception that terminated a script."""

    def __init__(self, failure: ScriptFailure) -> None:
        super().__init__(f"{failure.summary}. {failure.remedy}".rstrip())
        self.failure = failure
        self.summary = failure.summary
        self.is_assertion = failure.type_name == AssertionError.__name__


class NotebookFeatureError(AttributeError):
    """Raised for a magic or a Jupyter API that the check lacks. `hasattr` finds no such API."""


def create_script_error(script: Script, error: BaseException) -> ScriptError:
    """Return a `ScriptError` for `error`, with its innermost line of user code and a remedy."""
    name = Path(script.path).name
    what = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":.")
    frames = traceback.extract_tb(error.__traceback__)
    locations = [(frame.filename, frame.lineno) for frame in frames if is_user_file(frame.filename)]
    if isinstance(error, SyntaxError) and error.filename:
        locations.append((error.filename, error.lineno))
    location = SourceLocation(*locations[-1]) if locations else None
    position = f" at {location.label}, `{location.text}`," if location else ""
    remedy = ""
    if isinstance(error, SystemExit):
        what = f"exit status {error.code}"
        remedy = f"If it needs arguments, pass them with --{script.side}-args."
    elif isinstance(error, ModuleNotFoundError):
        other_python = ", or pass an interpreter that has it with --keras-python"
        remedy = f"Install the missing module{other_python if script.side == 'keras' else ''}."
        remedy += " The check skips a notebook's pip commands." if script.notebooks else ""
    elif isinstance(error, FileNotFoundError) and str(error.filename).startswith(_HOSTED_PATHS):
        remedy = "That path is on Colab or Kaggle. Download the data, and change the path."
    elif frames and frames[-1].filename.endswith("torch/amp/grad_scaler.py"):
        # A control run without a GPU would disable the scaler, and succeed.
        remedy = (
            "On a GPU, each update needs scaler.scale, scaler.step and scaler.update, in order."
        )
    summary = f"{name} failed{position} with {what}"
    failure = ScriptFailure(script, type(error).__name__, summary, location, remedy)
    if isinstance(error, NotebookFeatureError):
        failure = failure._replace(category="notebook-feature", feature=str(error))
    elif script.side == "keras" and is_raised_in_fit(error):
        failure = failure._replace(category="keras-fit")
    elif script.side == "keras" and may_need_keras_2(error):
        failure = failure._replace(category="keras-api")
    return ScriptError(failure)


def is_deliberate_error(error: BaseException) -> bool:
    """Return whether `error` comes from `sys.exit`, or from a `raise` statement in user code."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    if isinstance(error, SystemExit) or entry is None:
        return True
    code = entry.tb_frame.f_code
    is_raise = dis.opname[code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and is_user_file(code.co_filename)


def iterate_user_frames() -> Iterator[FrameType]:
    """Yield the stack frames of the user's code, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def get_current_location() -> SourceLocation:
    """Return the innermost running line of the user's code."""
    frame = next(iterate_user_frames(), None)
    if frame is None:
        return SourceLocation(None, None)
    return SourceLocation(frame.f_code.co_filename, frame.f_lineno)


def get_current_locations() -> list[SourceLocation]:
    """Return the running lines of the user's code, outermost first."""
    return [
        SourceLocation(frame.f_code.co_filename, frame.f_lineno) for frame in iterate_user_frames()
    ][::-1]


def is_in_user_loop() -> bool:
    """Return whether a running line of the user's code is in a loop or a comprehension."""
    for file, line, _ in get_current_locations():
        nodes = ast.walk(parse_user_file(file or ""))
        loops = (node for node in nodes if isinstance(node, ast.For | ast.While))
        if any(loop.lineno <= (line or 0) <= (loop.end_lineno or 0) for loop in loops):
            return True
    return any(frame.f_code.co_name in _COMPREHENSION_NAMES for frame in iterate_user_frames())


def parse_user_file(file: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(file)))


def get_call_stack() -> tuple[int, ...]:
    """Return an ID for each active call in user code. Calls on one line have distinct IDs."""
    frames = iterate_user_frames()
    return tuple(_identify_call(frame.f_code, frame.f_lasti) + frame.f_lineno for frame in frames)


def _identify_call(code: CodeType, offset: int) -> int:
    if sys.version_info < (3, 11):
        return offset << 24
    # From Python 3.11, specialization can move a call to another instruction offset.
    if id(code) not in _COLUMNS:
        _COLUMNS[id(code)] = code, [end or 0 for *_, end in code.co_positions()]
    return _COLUMNS[id(code)][1][offset // 2] << 24


@functools.lru_cache(maxsize=4096)
def is_user_file(file: str) -> bool:
    return is_user_code(file)
