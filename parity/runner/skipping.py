"""Continue a script past a blocked operation, if that cannot affect its training.

A statement is skipped if all that it has left to do is known to be harmless: printing, logging,
waiting, computing with plain data, or using the network client again. What it assigns becomes a
`BlockedValue`. Any other failure on a blocked operation is recorded as a `Dependency`.
"""

import ast
import builtins
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import Any

from parity.core.ownership import is_user_code
from parity.protocol.torch_records import SourceLocation
from parity.runner import skip_rewriting
from parity.runner.blocked_value import BlockedValue, BlockedValueError
from parity.runner.commands import UPLOAD_NAME
from parity.runner.guard import Guard
from parity.runner.script import is_user_file, iterate_user_frames
from parity.runner.skip_rewriting import SkipTransformer
from parity.runner.statements import CallPosition, Statement

_TRAINING_PACKAGES = (
    "accelerate", "ignite", "keras", "lightning", "numpy", "pytorch_lightning", "random", "skorch",
    "tensorflow", "tf_keras", "torch", "torch_side", "transformers",
)  # fmt: skip
_HARMLESS_PACKAGES = (
    "_io", "base64", "datetime", "email", "ftplib", "http", "httpx", "json", "logging", "requests",
    "smtplib", "time", "urllib",
)  # fmt: skip
_HARMLESS_BUILTINS = (bool, bytes, dict, enumerate, float, int, len, list, max, min, range, str)
_PLAIN_TYPES = (BlockedValue, bytes, float, int, str)
_ARRAY_TYPES = ("Tensor", "EagerTensor", "ndarray", "float32", "float64", "int64")

_Call = tuple[str, CallPosition]
"""A file, and a position in it."""


class Skipper:
    """Provides the functions that the code from `SkipTransformer` calls."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._statements: list[Statement] = []
        self._training_lines: set[tuple[FrameType, int]] = set()
        self._training_calls: set[_Call] = set()
        self._blocked_calls: set[_Call] = set()
        """The calls that led to a blocked operation, and so can have no further effect."""
        self._thread_state = threading.local()
        self._last_origin: SourceLocation | None = None
        functions: dict[str, Callable[..., object]] = {
            skip_rewriting.CAN_SKIP: self._can_skip,
            skip_rewriting.BLOCKED_VALUE: self._create_blocked_value,
            skip_rewriting.WRAP_HOOK: self._wrap_hook,
            skip_rewriting.RECORD_ERROR: self._record_error,
        }
        vars(builtins).update(functions)

    def transform(self, tree: ast.Module, file: str) -> ast.Module:
        transformed: ast.Module = SkipTransformer(self._statements).visit(tree)
        return transformed

    def protect_running_statements(self) -> None:
        """Never skip the statements that are running now, since they contain the training."""
        self._training_lines |= {(frame, frame.f_lineno) for frame in iterate_user_frames()}
        self._training_calls |= _get_running_calls()

    def record_uncaught(self, error: BaseException) -> None:
        """Record a `Dependency` if `error`, which ended the script, may be due to the sandbox."""
        origin = self._find_origin(error)
        # A library can reject a `BlockedValue` with an error of its own.
        may_be_rejection = not isinstance(error, AssertionError | SystemExit)
        if origin := origin or (self._last_origin if may_be_rejection else None):
            self._guard.record_dependency(origin)

    def _can_skip(self, index: int) -> bool:
        _, error, entry = sys.exc_info()
        assert error is not None
        assert entry is not None
        origin = self._find_origin(error)
        if origin is None or (entry.tb_frame, entry.tb_lineno) in self._training_lines:
            return False
        if _find_innermost_user_entry(entry) is not entry:
            return False
        return self._try_skipping(self._statements[index], error, entry, origin)

    def _try_skipping(
        self,
        statement: Statement,
        error: BaseException,
        entry: TracebackType,
        origin: SourceLocation,
    ) -> bool:
        """`entry` is the part of the traceback of `error` that starts at `statement`."""
        is_direct = not isinstance(error, BlockedValueError)
        if is_direct:
            failed_calls = {_locate_call(item) for item in _iterate_user_entries(entry)}
            callers = _get_running_calls(excluded=entry.tb_frame)
            self._blocked_calls |= (failed_calls | callers) - self._training_calls
        *_, failed_entry = _iterate_user_entries(entry)
        function_name = statement.function_names.get(_locate_call(failed_entry)[1], "")
        loads_in_place = function_name.startswith("load") and not statement.assigned_names
        if loads_in_place or not self._is_harmless(statement, entry.tb_frame):
            return False
        if is_direct and not UPLOAD_NAME.search(function_name):
            self._guard.watch_paths(origin, _get_path_arguments(failed_entry))
        self._thread_state.origin = origin
        return True

    def _is_harmless(self, statement: Statement, frame: FrameType) -> bool:
        """Return whether no variable of `statement` gives it a way to affect the training."""
        variables = {**frame.f_builtins, **frame.f_globals, **frame.f_locals}
        file = frame.f_code.co_filename
        for name, is_receiver, enclosing_calls in statement.references:
            if any((file, position) in self._blocked_calls for position in enclosing_calls):
                continue
            if name not in variables:
                is_harmless = name in statement.assigned_names or not is_receiver
            elif is_receiver:
                is_harmless = self._is_harmless_receiver(variables[name])
            else:
                is_harmless = not _belongs_to_training(variables[name])
            if not is_harmless:
                return False
        return True

    def _is_harmless_receiver(self, value: Any) -> bool:
        if type(value) in _PLAIN_TYPES or any(value is item for item in _HARMLESS_BUILTINS):
            return True
        package = _get_package(value)
        is_client = package in self._guard.client_packages and package not in _TRAINING_PACKAGES
        return is_client or (package in _HARMLESS_PACKAGES and value is not builtins.open)

    def _wrap_hook(self, index: int, hook: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(hook)
        def call_hook(*args: Any, **options: Any) -> Any:
            try:
                return hook(*args, **options)
            except Exception as error:
                entry = error.__traceback__ and error.__traceback__.tb_next
                if not entry or _find_innermost_user_entry(entry):
                    raise
                location = SourceLocation(entry.tb_frame.f_code.co_filename, entry.tb_lineno)
                if not self._guard.attribute_error(error, location):
                    raise
                if not self._try_skipping(self._statements[index], error, entry, location):
                    raise
                return BlockedValue(location)

        return call_hook

    def _create_blocked_value(self) -> BlockedValue:
        self._last_origin = self._thread_state.origin
        return BlockedValue(self._thread_state.origin)

    def _record_error(self) -> None:
        """Record a `Dependency` if the sandbox caused the handled error, and it was not skipped."""
        error = sys.exc_info()[1]
        if error is not None and (origin := self._find_origin(error)):
            self._guard.record_dependency(origin)

    def _find_origin(self, error: BaseException) -> SourceLocation | None:
        """Return the line of the blocked operation that caused `error`, if one did."""
        if isinstance(error, BlockedValueError):
            return error.origin
        entry = error.__traceback__ and _find_innermost_user_entry(error.__traceback__)
        if not entry:
            return None
        location = SourceLocation(entry.tb_frame.f_code.co_filename, entry.tb_lineno)
        return location if self._guard.attribute_error(error, location) else None


def _iterate_user_entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry:
        if is_user_file(entry.tb_frame.f_code.co_filename):
            yield entry
        entry = entry.tb_next


def _find_innermost_user_entry(entry: TracebackType | None) -> TracebackType | None:
    """Comprehensions and lambdas count as part of the statement that calls them."""
    innermost = None
    for item in _iterate_user_entries(entry):
        name = item.tb_frame.f_code.co_name
        if name == "<module>" or not name.startswith("<"):
            innermost = item
    return innermost


def _locate_call(entry: TracebackType) -> _Call:
    return _locate_instruction(entry.tb_frame.f_code, entry.tb_lasti, entry.tb_lineno)


def _get_running_calls(excluded: FrameType | None = None) -> set[_Call]:
    frames = (frame for frame in iterate_user_frames() if frame is not excluded)
    return {_locate_instruction(frame.f_code, frame.f_lasti, frame.f_lineno) for frame in frames}


def _locate_instruction(code: CodeType, offset: int, line: int) -> _Call:
    if sys.version_info < (3, 11):
        return code.co_filename, (line, None)
    _, end_line, _, end_column = next(itertools.islice(code.co_positions(), offset // 2, None))
    return code.co_filename, (end_line, end_column)


def _belongs_to_training(value: Any) -> bool:
    is_path = issubclass(type(value), str | os.PathLike)  # `is_user_code` would classify the file.
    if is_path or type(value).__name__ in _ARRAY_TYPES:
        return False
    return is_user_code(value) or _get_package(value) in _TRAINING_PACKAGES


def _get_package(value: Any) -> str:
    if issubclass(type(value), ModuleType):
        return str(value.__name__).partition(".")[0]
    is_definition = issubclass(type(value), type | FunctionType | type(len))
    return str((value if is_definition else type(value)).__module__).partition(".")[0]


def _get_path_arguments(entry: TracebackType) -> list[str]:
    """Return the strings and paths among the variables of the function that was called."""
    values = list(entry.tb_next.tb_frame.f_locals.values()) if entry.tb_next else []
    for value in list(values):  # A decorator has them in `args` and `kwargs`.
        values += value.values() if type(value) is dict else value if type(value) is tuple else ()
    return [str(value) for value in values if issubclass(type(value), str | os.PathLike)]
