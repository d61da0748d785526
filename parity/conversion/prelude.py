"""Add the imports and the definitions that the generated code of a file uses."""

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from importlib import resources

import libcst as cst

from parity.conversion import formatting, syntax
from parity.conversion.names import add_marker, choose_name, iterate_variables, rename_variables
from parity.conversion.rewriter import Rewriter
from parity.conversion.syntax import Statement, get_text
from parity.conversion.training.loop import FUNCTION_NAMES, render_functions

_MAX_RECIPE_COUNT = 100
_DEFINITIONS = cst.FunctionDef, cst.ClassDef
_FEATURE_FUNCTIONS = {"regularize", "set_trainable", "create_scheduled"}
"""The definitions whose use adds code to the training loop."""


@functools.cache
def load_library() -> dict[str, Statement]:
    """Return the imports and definitions that generated code may use, by the name they bind."""
    code = (resources.files("parity.conversion") / "templates/definitions.py.txt").read_text()
    return _index_statements(code)


def list_reserved_names() -> dict[str, str | None]:
    """Return the global names of generated code, each with its import statement if it has one."""
    suffixes = ["", *(f"_{number}" for number in range(2, _MAX_RECIPE_COUNT))]
    functions = dict.fromkeys(name + suffix for name in FUNCTION_NAMES for suffix in suffixes)
    library = load_library().items()
    return functions | {
        name: syntax.get_bare_text(s) if _is_import(s) else None for name, s in library
    }


def find_features(modules: Iterable[cst.Module]) -> set[str]:
    return {
        name.value for module in modules for name in iterate_variables(module)
    } & _FEATURE_FUNCTIONS


def add_prelude(rewriter: Rewriter, module: cst.Module, features: set[str]) -> cst.Module:
    """Return the converted `module` with its prelude, and with the user's own variable names."""
    source = rewriter.source
    library = load_library() | _index_statements(render_functions(rewriter.plan, features))
    needed = _collect_names(module, library)
    missing = {
        name: statement
        for name, statement in library.items()
        if name in needed and syntax.get_bare_text(statement) not in source.top_level_imports
    }
    taken = rewriter.list_taken_names()
    new_names = {name: choose_name(name, taken) for name in needed & source.collisions}
    new_names |= {add_marker(name): name for name in source.collisions}
    body = _separate_definitions(syntax.get_body(module), rewriter.generated)
    index = _find_prelude_index(body, missing)
    body = list(syntax.get_body(rename_variables(module.with_changes(body=body), new_names)))
    imports = [_format_import(item, new_names.get(name)) for name, item in missing.items()]
    before = _merge_imports(body[:index], list(filter(None, imports)))
    code = "\n".join(get_text(item) for item in missing.values() if not _is_import(item))
    renamed = rename_variables(cst.parse_module(code), new_names)
    definitions = formatting.parse_statements(renamed.code)
    return module.with_changes(body=_join_sections(before, definitions, body[index:]))


def _index_statements(code: str) -> dict[str, Statement]:
    statements = syntax.get_body(cst.parse_module(code))
    return {name: item for item in statements for name in syntax.list_bound_names(get_text(item))}


def _is_import(statement: Statement) -> bool:
    return isinstance(syntax.get_only_statement(statement), cst.Import | cst.ImportFrom)


def _collect_names(module: cst.Module, available: dict[str, Statement]) -> set[str]:
    """Return the `available` names that `module` uses, directly or through their definitions."""
    needed: set[str] = set()
    pending: list[cst.CSTNode] = [module]
    while pending:
        names = {
            name.value for name in iterate_variables(pending.pop())
        } & available.keys() - needed
        needed |= names
        pending += [available[name] for name in names if not _is_import(available[name])]
    return needed


def _format_import(statement: Statement, alias: str | None) -> str | None:
    if not _is_import(statement):
        return None
    code = syntax.get_bare_text(statement)
    return f"{code.partition(' as ')[0]} as {alias}" if alias else code


def _merge_imports(body: Sequence[Statement], imports: Sequence[str]) -> list[Statement]:
    """Return `body` with `imports` sorted into the imports that it ends with."""
    run = list(itertools.takewhile(_is_sortable, reversed(body)))[::-1]
    kept, leading_lines = body[: len(body) - len(run)], run[0].leading_lines if run else ()
    lines = [*map(syntax.get_bare_text, run[:1]), *map(get_text, run[1:]), *imports]
    merged = formatting.parse_statements(formatting.sort_imports("\n".join(lines)))
    merged[:1] = [formatting.prepend_lines(item, leading_lines) for item in merged[:1]]
    return [*kept, *merged]


def _is_sortable(statement: Statement) -> bool:
    """Return whether `statement` is an import that cannot shadow another by its position."""
    return _is_import(statement) and not syntax.find_all(statement, cst.ImportStar)


def _join_sections(*sections: Sequence[Statement]) -> list[Statement]:
    body: list[Statement] = []
    for first, *rest in filter(None, sections):
        has_definition = any(isinstance(item, _DEFINITIONS) for item in (*body[-1:], first))
        body += [formatting.set_blank_lines(first, 1 + has_definition) if body else first, *rest]
    return body


def _find_prelude_index(body: Sequence[Statement], names: Collection[str]) -> int:
    """Return the index after the last import that precedes the first use of one of `names`."""
    first_use = next(
        (
            i
            for i, item in enumerate(body)
            if any(name.value in names for name in iterate_variables(item))
        ),
        len(body),
    )
    indices = [index + 1 for index, item in enumerate(body[:first_use]) if _is_import(item)]
    has_docstring = bool(body) and cst.Module(body[:1]).get_docstring() is not None
    return indices[-1] if indices else int(has_docstring)


def _separate_definitions(
    body: Sequence[Statement], generated: Collection[cst.CSTNode]
) -> list[Statement]:
    """Return `body` with two blank lines around each generated class."""
    spaced = list(body)
    for index, statement in enumerate(body):
        if statement in generated and isinstance(statement, _DEFINITIONS):
            spaced[index : index + 2] = [
                formatting.set_blank_lines(s, 2) for s in spaced[index : index + 2]
            ]
    return spaced
