"""The object that `get_ipython()` returns in a notebook: its magics and shell escapes."""

import builtins
import io
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from parity.core.import_hooks import call_on_import
from parity.core.patching import intercept_calls, patched
from parity.protocol.notebooks import get_notebook
from parity.runner.notebooks.colab import emulate_colab
from parity.runner.notebooks.system import OutputLines, expand_variables, run_command
from parity.runner.script import NotebookFeatureError, is_user_file, iterate_user_frames

_IGNORED_MAGICS = (
    # Package managers.
    "conda", "mamba", "micromamba", "pip", "tensorflow_version", "uv",
    # Extensions and settings of the editor.
    "aimport", "autoreload", "autosave", "colors", "config", "load_ext", "matplotlib", "pdb",
    "precision", "reload_ext", "reset", "unload_ext", "xmode",
    # Output.
    "clear", "hist", "history", "lsmagic", "pdef", "pdoc", "pinfo", "pinfo2", "psearch", "psource",
    "pycat", "tensorboard", "watermark", "who", "whos",
    "HTML", "html", "javascript", "js", "latex", "markdown", "svg",
)  # fmt: skip
_ALIASES = ("cat", "cp", "ls", "mkdir", "mv", "rm", "rmdir")
_SHELLS = ("bash", "sh", "shell")
_PYLAB_IMPORTS = "import numpy, matplotlib, pylab; from pylab import *; from numpy import *"

Execute = Callable[[str, dict[str, Any]], None]
"""A function that instruments the file at a path, and executes it in a namespace."""


class NotebookShell:
    """Emulates IPython's `InteractiveShell` for the notebook whose globals are `user_ns`."""

    def __init__(self, user_ns: dict[str, Any], execute: Execute) -> None:
        self.user_ns = user_ns
        self._execute = execute
        self._capture = ExitStack()

    def run_notebook(self, path: str) -> None:
        """Execute the registered notebook `path` in its own directory, as Jupyter does."""
        os.chdir(Path(path).parent)
        sys.path.insert(0, "")
        # As a builtin, it would make libraries use a kernel.
        self.user_ns["get_ipython"] = lambda: self
        vars(builtins)["display"] = lambda *_, **__: None
        call_on_import("IPython", lambda module: intercept_calls(module, "get_ipython", self._get))
        call_on_import("tqdm.notebook", _use_text_progress_bars)
        self._execute_notebook(path)

    def system(self, command: str) -> None:
        self.user_ns["_exit_code"] = run_command(self._expand(command)).returncode

    def getoutput(self, command: str) -> OutputLines:
        result = run_command(
            self._expand(command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        return OutputLines(result.stdout.splitlines())

    def magic(self, line: str) -> Any:
        name, _, arguments = line.lstrip("%").partition(" ")
        return self.run_line_magic(name, arguments)

    def run_line_magic(self, name: str, line: str) -> Any:
        match name:
            case "cd":
                _change_directory(self._expand(line))
            case "pwd":
                return str(Path.cwd())
            case "env" | "set_env":
                return _access_environment(self._expand(line))
            case "run":
                self._run_file(shlex.split(self._expand(line), comments=True))
            case "pylab":
                exec(_PYLAB_IMPORTS, self.user_ns)
            case "sx" | "system":
                return self.getoutput(line)
            case _ if name in _ALIASES:
                self.system(f"{name} {line}")
            case _ if name not in _IGNORED_MAGICS:
                self.reject_feature(f"the magic %{name}")
        return None

    def run_cell_magic(self, name: str, line: str, body: str) -> None:
        words = shlex.split(self._expand(line), comments=True)
        arguments = [word for word in words if not word.startswith("-")]
        if name == "script" and arguments:
            name = Path(arguments[0]).name
        if name in ("writefile", "file") and arguments:
            mode = "a" if {"-a", "--append"} & set(words) else "w"
            with Path(arguments[0]).expanduser().open(mode, encoding="utf-8") as file:
                file.write(body)
        elif name in _SHELLS:
            run_command(body, check="--no-raise-error" not in words)
        elif name not in (*_IGNORED_MAGICS, "echo", "false", "true"):  # These disable a cell.
            self.reject_feature(f"the magic %%{name}")

    def start_capture(self) -> SimpleNamespace:
        """Return the result of `%%capture`, which has the output after `stop_capture`."""
        stdout = self._capture.enter_context(redirect_stdout(io.StringIO()))
        stderr = self._capture.enter_context(redirect_stderr(io.StringIO()))
        result = SimpleNamespace(outputs=[], show=lambda: None)
        self._capture.callback(
            lambda: vars(result).update(stdout=stdout.getvalue(), stderr=stderr.getvalue())
        )
        return result

    def stop_capture(self) -> None:
        self._capture.close()

    def reject_feature(self, feature: str) -> NoReturn:
        raise NotebookFeatureError(feature)

    def __getattr__(self, name: str) -> NoReturn:
        raise NotebookFeatureError(f"get_ipython().{name}")

    def _get(self, original: Any) -> Any:
        """Implement `IPython.get_ipython`, which returns this shell only to the user's code."""
        return self if is_user_file(sys._getframe(2).f_code.co_filename) else original()

    def _expand(self, text: str) -> str:
        return expand_variables(text, self.user_ns | dict(next(iterate_user_frames()).f_locals))

    def _execute_notebook(self, path: str) -> None:
        notebook = get_notebook(path)
        if notebook is None:
            self.reject_feature(
                f"%run of {Path(path).name}, which is missing or has a computed path"
            )
        if notebook.requires_colab:
            emulate_colab()
        self._execute(path, self.user_ns)

    def _run_file(self, words: list[str]) -> None:
        options = list(takewhile(lambda word: word.startswith("-"), words))
        if options == words or not set(options) <= {"-i", "-n", "-e", "-t"}:
            self.reject_feature(" ".join(["%run", *options]))
        name, *arguments = words[len(options) :]
        file = Path(name).expanduser().resolve()
        if file.suffix == ".ipynb":
            return self._execute_notebook(str(file))
        file = file if file.is_file() or file.suffix == ".py" else Path(f"{file}.py")
        namespace = self.user_ns if "-i" in options else {}
        namespace.update(__name__=file.stem if "-n" in options else "__main__", __file__=str(file))
        with patched(sys, argv=[name, *arguments], path=[str(file.parent), *sys.path]):
            try:
                self._execute(str(file), namespace)
            except SystemExit as error:
                if error.code:
                    raise
        self.user_ns.update(namespace, __name__="__main__")
        del self.user_ns["__file__"]
        return None


def _change_directory(line: str) -> None:
    directory = re.sub(r"^-q\s+", "", line.strip()).strip("\"'").replace("\\ ", " ")
    with suppress(OSError):  # IPython prints the error, and continues.
        os.chdir(Path(directory or "~").expanduser())


def _access_environment(line: str) -> str | dict[str, str] | None:
    """Implement `%env`, `%env NAME`, `%env NAME=value` and `%env NAME value`."""
    name, separator, value = line.strip().partition("=" if "=" in line else " ")
    if not separator:
        return os.environ[name] if name else dict(os.environ)
    os.environ[name.strip()] = value.strip()
    return None


def _use_text_progress_bars(module: Any) -> None:
    """Replace the progress bars of `tqdm.notebook`, which need ipywidgets and a kernel."""
    text = sys.modules["tqdm.std"]
    module.tqdm = text.tqdm
    module.trange = module.tnrange = text.trange
