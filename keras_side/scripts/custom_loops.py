"""Detect a script that trains with its own loop instead of `fit`."""

import ast
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from parity.core.import_hooks import call_on_import
from parity.core.patching import find_imported, intercept_calls
from parity.protocol.torch_records import SourceLocation
from parity.runner.script import get_current_locations, is_user_file, parse_user_file
from parity.runner.statements import get_identifier

_FIT_KEYWORDS = ("epochs", "callbacks", "batch_size", "validation_data", "validation_split", None)
"""The keywords that distinguish Keras's `fit` from scikit-learn's. `None` stands for `**`."""
_STEP_METHODS = (
    ("tensorflow", "GradientTape", "__enter__", "tf.GradientTape"),
    ("keras", "Model", "train_on_batch", "train_on_batch"),
    ("tf_keras", "Model", "train_on_batch", "train_on_batch"),
)


class CustomLoopDetector:
    """Records the first manual training step before any `fit`.

    If the user's code has no call of `fit` that may follow, it calls `on_detection` at that step.
    """

    def __init__(self, on_detection: Callable[[], None]) -> None:
        self.is_enabled = True
        self.api: str | None = None
        self.location: SourceLocation | None = None
        self._on_detection = on_detection
        for package, *method in _STEP_METHODS:
            call_on_import(package, partial(self._intercept_method, *method))

    def _intercept_method(self, class_name: str, name: str, api: str, module: Any) -> None:
        def call_method(original: Any, /, *args: Any, **options: Any) -> Any:
            if self.is_enabled:
                self._record_step(api)
            return original(*args, **options)

        intercept_calls(find_imported(module.__name__, class_name), name, call_method)

    def _record_step(self, api: str) -> None:
        locations = [item for item in get_current_locations() if not _is_generated(item.file)]
        self.is_enabled = False
        self.api, self.location = api, next(reversed(locations), None)
        module_files = (vars(module).get("__file__") for module in _list_modules())
        files = {*(location.file for location in locations), *module_files}
        if not any(_has_keras_fit(file) for file in files if file and is_user_file(file)):
            self._on_detection()


def _list_modules() -> list[Any]:
    """Return the imported modules, except lazy ones, which attribute access would load."""
    return [module for module in list(sys.modules.values()) if type(module) is type(sys)]


def _is_generated(file: str | None) -> bool:
    """Return whether `file` is AutoGraph's translation of a `tf.function`."""
    return Path(file or "").name.startswith("__autograph_generated")


def _has_keras_fit(file: str) -> bool:
    with suppress(SyntaxError, ValueError):
        calls = (node for node in ast.walk(parse_user_file(file)) if isinstance(node, ast.Call))
        return any(
            get_identifier(call.func) in ("fit", "fit_generator")
            and any(keyword.arg in _FIT_KEYWORDS for keyword in call.keywords)
            for call in calls
        )
    return False
