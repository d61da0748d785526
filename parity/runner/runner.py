"""Run a script in its sandbox, as `python script.py` would."""

import ast
import functools
import importlib.util
import sys
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from parity.core.import_hooks import call_on_import
from parity.core.ownership import is_user_code
from parity.core.patching import find_imported, intercept_calls
from parity.isolation.sandbox import Sandbox
from parity.protocol.notebooks import get_notebook, register_notebooks
from parity.protocol.scripts import Script
from parity.runner.guard import Guard
from parity.runner.legacy_keras import redirect_keras_imports
from parity.runner.network_guard import NetworkGuard
from parity.runner.notebooks.shell import NotebookShell
from parity.runner.program_guard import ProgramGuard
from parity.runner.skipping import Skipper
from parity.runner.trackers import disable_trackers_and_windows

Transform = Callable[[ast.Module, str], ast.Module]
"""A function that rewrites the syntax tree of a user's file, given the tree and the filename."""

_KERAS_UPDATES: list[tuple[str, str, Sequence[str]]] = [
    (package, "optimizers.Optimizer", ("apply", "apply_gradients"))
    for package in ("keras", "tf_keras")
]
_UNCHECKED_STEPS = {
    "keras": [*_KERAS_UPDATES, ("torch", "Tensor", ("backward",))],
    "torch": _KERAS_UPDATES,
}
"""Maps each side to the training functions that are not checked but still block the network: the
steps of a custom Keras loop, and the other framework's steps, as when the scripts are swapped."""


class ScriptRunner:
    """Runs `script` in `sandbox`, compiling user code through a list of AST transforms."""

    def __init__(self, script: Script, sandbox: Sandbox) -> None:
        self.script = script
        self.sandbox = sandbox
        self._guard = Guard(sandbox)
        NetworkGuard(sandbox, self._guard)
        self._programs = ProgramGuard(sandbox, self._guard)
        self._skipper = Skipper(self._guard)
        self._transforms: list[Transform] = []
        register_notebooks(script.notebooks)

    def run(self, *transforms: Transform) -> BaseException | None:
        """Run the script with `transforms`, and skip the operations that the sandbox blocks."""
        self._transforms = [self._skipper.transform, *transforms]
        disable_trackers_and_windows()
        for module_name, owner_name, names in _UNCHECKED_STEPS[self.script.side]:
            hook = functools.partial(self._go_offline_at_calls, owner_name, names)
            call_on_import(module_name, hook)
        return self.run_unmodified()

    def run_unmodified(self) -> BaseException | None:
        """Run the script, and return its exception, if any. Exit code 0 counts as success."""
        script = self.script
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        sys.argv = [script.path, *script.arguments]
        sys.path.insert(0, str(Path.cwd() if script.module else Path(script.path).parent))
        if script.side == "keras":
            redirect_keras_imports()
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        try:
            self._execute_main(main)
        except BaseException as error:
            if isinstance(error, SystemExit) and not error.code:
                return None
            self._skipper.record_uncaught(error)
            return error
        return None

    def begin_training(self) -> None:
        """Block the network. Must be called from the script's first training step."""
        self._skipper.protect_running_statements()
        self.sandbox.go_offline()
        self._programs.kill_unconfined_programs()

    def ignore_dependencies(self) -> None:
        """Stop recording `Dependency` events, so that later denials do not affect the verdict."""
        self._guard.records_dependencies = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        loader: Any = spec and spec.loader
        if type(loader) is SourceFileLoader and is_user_code(loader.path):
            file = self.sandbox.get_real_path(loader.path)
            vars(loader)["get_code"] = lambda _: self._compile(loader.get_data(loader.path), file)
        return spec

    def _go_offline_at_calls(self, owner_name: str, names: Sequence[str], module: Any) -> None:
        def call_offline(original: Any, /, *args: Any, **options: Any) -> Any:
            if not self.sandbox.is_offline:
                self.begin_training()
            return original(*args, **options)

        owner = find_imported(module.__name__, owner_name)
        for name in filter(functools.partial(hasattr, owner), names):
            intercept_calls(owner, name, call_offline)

    def _execute_main(self, main: types.ModuleType) -> None:
        script = self.script
        if script.notebooks:
            NotebookShell(vars(main), self._execute).run_notebook(script.path)
            return
        main.__file__ = script.path
        if script.module:
            main.__spec__ = importlib.util.find_spec(script.module)  # Imports the parent packages.
            main.__package__ = script.module.rpartition(".")[0]
        self._execute(script.path, vars(main))

    def _execute(self, path: str, namespace: dict[str, Any]) -> None:
        notebook = get_notebook(path)
        exec(
            self._compile(notebook.source if notebook else Path(path).read_bytes(), path), namespace
        )

    def _compile(self, source: str | bytes, file: str) -> types.CodeType:
        tree = ast.parse(source, file)
        for transform in self._transforms:
            tree = ast.fix_missing_locations(transform(tree, file))
        return compile(tree, file, "exec", dont_inherit=True)
