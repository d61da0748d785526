"""Remove the imports of Keras, and redirect those of the user's converted modules."""

import libcst as cst

from parity.conversion import syntax
from parity.conversion.modules import find_module_file
from parity.conversion.names import remove_markers
from parity.conversion.rewriter import Rewriter
from parity.conversion.source import Source, list_keras_imports
from parity.conversion.syntax import Statement, get_text
from parity.core.errors import UnconvertibleError

COPY_SUFFIX = "_torch"


def convert_import(rewriter: Rewriter, statement: Statement) -> str | None:
    source = rewriter.source
    small = syntax.get_only_statement(statement)
    assignment = syntax.split_assignment(statement)
    if assignment and source.has_kind(assignment[1], "module"):
        return _remove_statement(source, statement)
    if isinstance(small, cst.ImportFrom):
        if list_keras_imports(small):
            return _remove_statement(source, statement)
        name = syntax.get_imported_module(small)
        if find_module_file(source, name) in rewriter.plan.converted_files:
            return get_text(small).replace(name, name + COPY_SUFFIX, 1)
    if not isinstance(small, cst.Import):
        return None
    kept = [
        alias
        for alias in small.names
        if not list_keras_imports(cst.Import([alias.with_changes(comma=cst.MaybeSentinel.DEFAULT)]))
    ]
    codes = [_convert_alias(rewriter, alias) for alias in kept]
    if codes == [get_text(alias).rstrip(", ") for alias in small.names]:
        return None
    return f"import {', '.join(codes)}" if codes else _remove_statement(source, statement)


def _convert_alias(rewriter: Rewriter, alias: cst.ImportAlias) -> str:
    name = get_text(alias.name)
    if find_module_file(rewriter.source, name) not in rewriter.plan.converted_files:
        return get_text(alias).rstrip(", ")
    if "." in name and not alias.asname:
        raise UnconvertibleError(f"{name} has a converted copy, which needs an import with `as`")
    variable = get_text(alias.asname.name) if alias.asname else name
    return f"import {remove_markers(name)}{COPY_SUFFIX} as {variable}".removeprefix("import ")


def _remove_statement(source: Source, statement: Statement) -> str:
    """Return no code, or `pass` if the block of `statement` might be left empty."""
    parent = source.parents[statement]
    is_last = isinstance(parent, cst.IndentedBlock) and parent.body[-1] is statement
    return "pass" if is_last else ""
