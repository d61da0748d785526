"""Read a notebook file, and convert it to a `Notebook`."""

import ast
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat

from parity.core.errors import InputError
from parity.protocol.notebooks import Notebook
from parity.runner.notebooks.cells import CellConverter

MAX_FILE_BYTES = 256 * 2**20
MAX_CODE_CHARACTERS = 2_000_000
_RUN_MAGIC = re.compile(r"""run_line_magic\('run', .(?:-\w+ +)*["']?(.+?\.ipynb)""")


def read_notebook(path: Path) -> Notebook:
    """Convert the code cells of `path`, in order. Raise `InputError` if it is no valid input."""
    cells = _read_code_cells(path)
    if sum(map(len, cells.values())) > MAX_CODE_CHARACTERS:
        raise InputError(
            f"{path.name} has over {MAX_CODE_CHARACTERS:,} characters of code. Move the data in "
            "its cells to files."
        )
    converter = CellConverter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Such as those about invalid escape sequences.
        for index, source in cells.items():
            converter.add_cell(index, source)
    if not converter.statements:
        raise InputError(f"{path.name} has no code. Pass the notebook that trains the model.")
    requires_colab = any(map(_imports_colab, converter.statements))
    return Notebook(str(path.resolve()), converter.lines, requires_colab)


def read_notebook_with_includes(path: Path) -> list[Notebook]:
    """Return the notebook at `path`, followed by the notebooks that it executes with `%run`."""
    paths = [path.resolve()]
    notebooks = []
    for file in paths:
        notebooks.append(read_notebook(file))
        for name in _RUN_MAGIC.findall(notebooks[-1].source):
            included = (paths[0].parent / name).resolve()
            if included.is_file() and included not in paths:
                paths.append(included)
    return notebooks


def _read_code_cells(path: Path) -> dict[int, str]:
    """Return the source of each code cell of `path`, by the cell's 1-based index."""
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{path.name} has {size >> 20:,} MB, and the limit is {MAX_FILE_BYTES >> 20} MB. "
            "Clear its outputs, and save it again."
        )
    if not size:
        raise InputError(f"{path.name} is empty. Save the notebook again.")
    content = path.read_bytes()
    library: Any = nbformat
    try:
        # `nbformat.reads` would also validate the outputs, which Jupyter does not require.
        document = library.convert(library.reader.reads(content), 4)
        language = _get_language(document.get("metadata") or {})
        cells = dict(_iterate_code_cells(document.cells))
    except Exception as error:  # nbformat raises many types for JSON of another structure.
        reason = str(error.__cause__ or error).partition("\n")[0][:200]
        raise InputError(
            f"{path.name} is not a valid notebook ({reason}). Open it in Jupyter, and save it "
            "again."
        ) from error
    if "python" not in language.lower():
        raise InputError(f"The language of {path.name} is {language}. The check runs only Python.")
    return cells


def _get_language(metadata: Any) -> str:
    kernel, language_info = (metadata.get(key) or {} for key in ("kernelspec", "language_info"))
    return str(kernel.get("language") or language_info.get("name") or "python")


def _iterate_code_cells(cells: Any) -> Iterator[tuple[int, str]]:
    for index, cell in enumerate(cells, 1):
        tags = (cell.get("metadata") or {}).get("tags") or ()
        if cell.cell_type == "code" and "skip-execution" not in tags:
            yield index, "".join(cell.source)


def _imports_colab(statement: ast.stmt) -> bool:
    match statement:
        case ast.Import(aliases):
            names = [alias.name for alias in aliases]
        case ast.ImportFrom(module, aliases):
            names = [f"{module}.{alias.name}" for alias in aliases]
        case _:
            return False
    return any(name.split(".")[:2] == ["google", "colab"] for name in names)
