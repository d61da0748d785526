"""Resolve an argument of `parity check` to a `Script`: a file, a notebook or a module."""

import importlib.util
import sys
from contextlib import suppress
from pathlib import Path

from parity.core.errors import InputError
from parity.core.files import FilePath
from parity.core.ownership import is_user_code
from parity.protocol.scripts import Script
from parity.sides import Side


def resolve_script(side: Side, name: FilePath, arguments: list[str], is_module: bool) -> Script:
    """Return the `Script` for `name`. With `is_module`, only a source file's path is a path."""
    file = Path(name)
    suffix = file.suffix.lower()
    if is_module and not (suffix in (".py", ".ipynb") and file.is_file()):
        module, file = _find_module(str(name))
        return Script(side, str(file.resolve()), arguments, module)
    if not file.is_file():
        raise InputError(
            f"There is no file {name}. Pass the path of a script or a notebook as {side}_script, "
            "or a module name with --module."
        )
    if suffix != ".ipynb":
        return Script(side, str(file.resolve()), arguments)
    from parity.runner.notebooks.reader import read_notebook_with_includes  # A slow import.

    return Script(side, str(file.resolve()), arguments, None, read_notebook_with_includes(file))


def _find_module(name: str) -> tuple[str, Path]:
    """Return the module that `python -m name` executes, and its file, without importing it."""
    parts = name.split(".")
    if not all(parts) or "/" in name:
        raise InputError(
            f"{name} is not a module name. With --module, pass one like package.train."
        )
    for root in _list_import_roots(parts[0]):
        base = root.joinpath(*parts)
        is_package = (base / "__init__.py").is_file()
        if not is_package and Path(f"{base}.py").is_file():
            module, file = name, Path(f"{base}.py")
        elif (base / "__main__.py").is_file():
            module, file = f"{name}.__main__", base / "__main__.py"
        elif is_package:
            raise InputError(f"The package {name} has no __main__.py. Pass one of its modules.")
        else:
            continue
        if not is_user_code(file):
            raise InputError(
                f"{name} is installed in {root}, and the check does not instrument installed "
                "libraries. Run it from the package's source directory."
            )
        return module, file
    raise InputError(
        f"There is no module {name}. Run the check from the directory that contains {parts[0]}, "
        "or add that directory to PYTHONPATH."
    )


def _list_import_roots(package: str) -> list[Path]:
    roots = [Path.cwd(), *map(Path, sys.path)]
    with suppress(ImportError, ValueError):  # An editable install may have a finder of its own.
        spec = importlib.util.find_spec(package)
        roots += [Path(path).parent for path in (spec and spec.submodule_search_locations) or ()]
    return roots
