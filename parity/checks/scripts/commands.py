"""Format the `parity check` commands that error messages suggest."""

import ast
import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from parity.core.deadline import DEFAULT_TIMEOUT_SECONDS
from parity.protocol.scripts import Request, Script
from parity.runner.legacy_keras import LEGACY_VARIABLE


@dataclass(frozen=True)
class CheckCommand:
    """The command line of a check."""

    request: Request
    keras_python: str
    timeout: float

    def format_with_keras_2(self) -> str:
        names = [script.module for script in self._scripts]
        return self._format(names, Path.cwd(), {LEGACY_VARIABLE: "1"})

    def format_with_modules(self) -> str:
        """Return the command that runs each file with relative imports as a module."""
        directory = current = Path.cwd()
        names, roots = [], []
        for script in self._scripts:
            name = script.module
            if root := _find_import_root(script):
                name = ".".join(Path(script.path).relative_to(root).with_suffix("").parts)
                roots.append(root)
                if Path(script.path).parents[len(name.split(".")) - 2] in (
                    current,
                    *current.parents,
                ):
                    directory = root  # The current directory is inside the package.
            names.append(name)
        paths = [os.path.relpath(root, directory) for root in roots if root != directory]
        search_path = os.pathsep.join(
            filter(None, [*dict.fromkeys(paths), os.getenv("PYTHONPATH")])
        )
        command = self._format(names, directory, {"PYTHONPATH": search_path} if paths else {})
        if directory == current:
            return command
        return f"cd {shlex.quote(os.path.relpath(directory))} && {command}"

    @property
    def _scripts(self) -> tuple[Script, Script]:
        return self.request.keras, self.request.torch

    def _format(
        self, modules: Sequence[str | None], directory: Path, environment: Mapping[str, str]
    ) -> str:
        names = [
            module.removesuffix(".__main__") if module else os.path.relpath(script.path, directory)
            for script, module in zip(self._scripts, modules, strict=True)
        ]
        words = ["parity", *self._list_operands(names, any(modules)), *self._list_options()]
        assignments = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
        return " ".join([*assignments, shlex.join(words)])

    def _list_operands(self, names: Sequence[str], has_modules: bool) -> list[str]:
        return ["check", *["--module"] * has_modules, *names]

    def _list_options(self) -> Iterator[str]:
        request = self.request
        options = {
            "--keras-args": shlex.join(request.keras.arguments),
            "--torch-args": shlex.join(request.torch.arguments),
            "--keras-python": self.keras_python != sys.executable and self.keras_python,
            "--fit": request.fit,
            "--torch-training": request.torch_training,
            "--accept": ",".join(sorted(request.accept)),
            "--seeds": request.seeds,
            "--timeout": self.timeout != DEFAULT_TIMEOUT_SECONDS and self.timeout,
        }
        for flag, value in options.items():
            yield from (flag, str(value)) if value else ()
        yield from ["--full"] * request.full


def list_relative_imports(script: Script) -> list[ast.ImportFrom]:
    """Return the relative imports of `script`, if it is a Python file that is run by its path."""
    if not script.module and not script.notebooks:
        with suppress(SyntaxError, ValueError):
            nodes = ast.walk(ast.parse(Path(script.path).read_bytes()))
            return [node for node in nodes if isinstance(node, ast.ImportFrom) and node.level]
    return []


def _find_import_root(script: Script) -> Path | None:
    """Return the directory that contains the top-level package of a file with relative imports."""
    level = max((node.level for node in list_relative_imports(script)), default=0)
    ancestors = Path(script.path).parents[level:] if level else ()
    return next((path for path in ancestors if not (path / "__init__.py").is_file()), None)
