"""Find the user's files that a source file imports."""

from pathlib import Path

import libcst as cst

from parity.conversion import syntax
from parity.conversion.names import remove_markers
from parity.conversion.source import Source
from parity.conversion.syntax import get_text


def list_imported_files(source: Source) -> set[str | None]:
    names = [syntax.get_imported_module(node) for node in source.find_all(cst.ImportFrom)]
    names += [get_text(alias.name) for node in source.find_all(cst.Import) for alias in node.names]
    return {find_module_file(source, name) for name in names}


def find_module_file(source: Source, name: str) -> str | None:
    """Return the user's file that ran as the module `name`, if there is one."""
    suffix = (
        Path(*remove_markers(name).split(".")).with_suffix(".py").parts
        if name.strip(".")
        else ("",)
    )
    return next(
        (file for file in source.trace.files if Path(file).parts[-len(suffix) :] == suffix), None
    )
