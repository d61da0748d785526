"""A source file's syntax tree, with the values that its expressions had when the script ran."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from parity.conversion import syntax
from parity.conversion.names import add_marker, iterate_variables
from parity.conversion.syntax import NOT_LITERAL, Statement, get_text
from parity.equivalents.observed import Kind, Site, Value
from parity.protocol.script_trace import ScriptTrace

UNOBSERVED = Value("other")
KERAS_PACKAGE = re.compile(r"(tf_|sci)?keras\w*|tensorflow\w*")
_OBJECT_KINDS = ("model", "layer", "optimizer", "schedule", "callback", "history", "tensor")
_CONSTRUCTED_KINDS: dict[str, Kind] = {
    "keras.Sequential": "model",
    "keras.Model": "model",
    "keras.load_model": "model",
    "keras.Input": "tensor",
    "layers": "layer",
    "optimizers": "optimizer",
    "schedules": "schedule",
    "callbacks": "callback",
    "losses": "loss",
    "metrics": "metric",
    "regularizers": "regularizer",
    "initializers": "initializer",
}
"""The kind of object that an API returns, by its name or its group."""


class Source:
    """`reserved` maps each name that generated code may use to its import statement, if any."""

    def __init__(
        self, path: str, code: str | bytes, trace: ScriptTrace, reserved: dict[str, str | None]
    ) -> None:
        self.path = path
        self.trace = trace
        module = cst.parse_module(code)
        self._sites = _locate_nodes(module, path)
        self.identifiers = {name.value for name in iterate_variables(module)}
        self.top_level_imports = {
            syntax.get_bare_text(line.with_changes(trailing_whitespace=cst.TrailingWhitespace()))
            for line in module.body
            if isinstance(syntax.get_only_statement(line), cst.Import | cst.ImportFrom)
        }
        self.keras_names = self._find_keras_names(module)
        self.collisions = {
            name
            for name in self.identifiers & reserved.keys() - self.keras_names
            if reserved[name] not in self.top_level_imports
        }
        self.module = cst.ensure_type(module.visit(_Normalizer(self, module)), cst.Module)
        self.nodes = list(syntax.walk(self.module))
        self._by_type: dict[type, list[Any]] = defaultdict(list)
        for node in self.nodes:
            self._by_type[type(node)].append(node)
        self.parents = {child: node for node in self.nodes for child in syntax.list_children(node)}
        self._calls = {self._sites[node]: node for node in self.find_all(cst.Call)}
        self._variables = set(iterate_variables(self.module))
        self._by_text: dict[str, list[cst.BaseExpression]] = defaultdict(list)
        for node in self.nodes:
            if self._is_reference(node) and isinstance(node, cst.BaseExpression):
                self._by_text[get_text(node)].append(node)
        self._inferred: dict[cst.CSTNode, Sequence[Value]] = {}

    def find_all(self, node_type: type[syntax.Node]) -> list[syntax.Node]:
        return list(self._by_type[node_type])

    def find_calls(self, *apis: str) -> list[cst.Call]:
        """Return the calls of the `apis`, each of which is a name or a group such as `layers`."""
        calls = ((call, self.get_api(call.func)) for call in self.find_all(cst.Call))
        return [call for call, api in calls if api and {api, api.partition(".")[0]} & {*apis}]

    def find_method_calls(self, kind: Kind, method: str) -> list[cst.Call]:
        parts = filter(None, map(syntax.split_method_call, self.find_all(cst.Call)))
        return [
            call for owner, name, call in parts if name == method and self.has_kind(owner, kind)
        ]

    def find_call(self, site: Site | None) -> cst.Call | None:
        return self._calls.get(site) if site else None

    def find_references(self, text: str) -> Sequence[cst.BaseExpression]:
        """Return the variables or attributes that are spelled `text`."""
        return self._by_text.get(text, ())

    def get_site(self, node: cst.CSTNode) -> Site:
        """Return the site of `node`, or else of the first code in it."""
        nodes = (
            item for item in syntax.walk(node) if item is node or type(item) is not cst.Comment
        )
        return next(self._sites[item] for item in nodes if item in self._sites)

    def has_run(self, node: cst.CSTNode) -> bool:
        return bool(self._list_observed(node))

    def list_values(self, node: cst.CSTNode) -> Sequence[Value]:
        """Return the values of `node`. If it never ran, infer the kind of a Keras object."""
        if observed := self._list_observed(node):
            return observed
        if not isinstance(node, cst.BaseExpression):
            return ()
        if node not in self._inferred:
            self._inferred[
                node
            ] = ()  # This ends the recursion of a variable that depends on itself.
            self._inferred[node] = self._infer_values(node)
        return self._inferred[node]

    def get_value(self, node: cst.CSTNode) -> Value:
        """Return the latest value of `node` that is not `None`."""
        values = (value for value in reversed(self.list_values(node)) if value != Value("constant"))
        return next(values, UNOBSERVED)

    def has_kind(self, node: cst.CSTNode, *kinds: Kind) -> bool:
        return any(value.kind in kinds for value in self.list_values(node))

    def get_api(self, node: cst.CSTNode) -> str | None:
        """Return the name of the one Keras class or function that `node` stands for."""
        values = self.list_values(node)
        return values[0].name if len(values) == 1 and values[0].kind == "api" else None

    def iterate_ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while node in self.parents:
            yield (node := self.parents[node])

    def get_scope(self, node: cst.CSTNode) -> cst.CSTNode:
        scopes = (
            item for item in self.iterate_ancestors(node) if isinstance(item, cst.FunctionDef)
        )
        return next(scopes, self.module)

    def get_statement(self, node: cst.CSTNode) -> Statement:
        """Return the innermost statement of a block that contains `node`."""
        return next(
            item
            for item in (node, *self.iterate_ancestors(node))
            if isinstance(item, Statement)
            and isinstance(self.parents[item], cst.Module | cst.IndentedBlock)
        )

    def get_top_level_statement(self, node: cst.CSTNode) -> Statement:
        return self.get_statement([node, *self.iterate_ancestors(node)][-2])

    def split_block(self, statement: Statement) -> tuple[list[Statement], list[Statement]]:
        """Return the statements before and after `statement` in its block."""
        block = list(syntax.get_body(self.parents[statement]))
        index = block.index(statement)
        return block[:index], block[index + 1 :]

    def is_global(self, node: cst.CSTNode) -> bool:
        """Return whether the expression `node` reads no local variable of a function."""
        scopes = (
            item for item in self.iterate_ancestors(node) if isinstance(item, cst.FunctionDef)
        )
        names = {name.value for name in iterate_variables(node)}
        return not any(names & syntax.list_local_names(scope) for scope in scopes)

    def mark(self, variable: str) -> str:
        """Return the spelling, in `module`, of a variable such as `model` or `self.model`."""
        return add_marker(variable) if variable in self.collisions else variable

    def _list_observed(self, node: cst.CSTNode) -> Sequence[Value]:
        site = self._sites.get(node) if isinstance(node, cst.BaseExpression) else None
        return self.trace.values.get(site, ()) if site else ()

    def _is_reference(self, node: cst.CSTNode) -> bool:
        return node in self._variables or isinstance(node, cst.Attribute)

    def _infer_values(self, node: cst.BaseExpression) -> Sequence[Value]:
        if isinstance(node, cst.Call):
            kind = self._infer_result_kind(node)
            name = self.get_api(node.func) or ""
            return [Value(kind, name, origin=self._sites[node])] if kind else ()
        if (
            not isinstance(node, cst.Attribute)
            and (value := syntax.evaluate_literal(node)) is not NOT_LITERAL
        ):
            return [Value("constant", data=value)]
        if not self._is_reference(node):
            return ()
        scope, references = self.get_scope(node), self.find_references(get_text(node))
        in_scope = [item for item in references if self.get_scope(item) is scope]
        for reference in (*in_scope, *references):
            assignment = syntax.split_assignment(self.get_statement(reference))
            is_target = assignment and isinstance(self.parents[reference], cst.AssignTarget)
            values = self.list_values(assignment[1]) if is_target and assignment else ()
            if values := values or self._list_observed(reference):
                return [value for value in values if value.kind in _OBJECT_KINDS]
        return ()

    def _infer_result_kind(self, call: cst.Call) -> Kind | None:
        if self.has_kind(call.func, "layer", "model"):
            operands = (item for argument in call.args for item in syntax.walk(argument))
            return "tensor" if any(self.has_kind(item, "tensor") for item in operands) else None
        if (parts := syntax.split_method_call(call)) and self.has_kind(parts[0], "model"):
            return "history" if parts[1] == "fit" else None
        api = self.get_api(call.func) or ""
        kind = _CONSTRUCTED_KINDS.get(api) or _CONSTRUCTED_KINDS.get(api.partition(".")[0])
        return "tensor" if kind == "layer" and api.partition(".")[2].islower() else kind

    def _find_keras_names(self, module: cst.Module) -> set[str]:
        """Return the variables that an import or an alias binds to a part of Keras."""
        names: set[str] = set()
        for line in syntax.find_all(module, cst.SimpleStatementLine):
            for small in line.body:
                if isinstance(small, cst.Import | cst.ImportFrom):
                    names.update(
                        *(syntax.list_bound_names(code) for code in list_keras_imports(small))
                    )
            assignment = syntax.split_assignment(line)
            if assignment and [value.kind for value in self._list_observed(assignment[1])] == [
                "module"
            ]:
                names.add(assignment[0])
        if "*" in names:
            for name in iterate_variables(module):
                if any(value.kind in ("api", "module") for value in self._list_observed(name)):
                    names.add(name.value)
        return names


def list_keras_imports(statement: cst.Import | cst.ImportFrom) -> list[str]:
    """Return the parts of `statement` that import from Keras or TensorFlow, as statements."""
    if isinstance(statement, cst.ImportFrom):
        is_keras = KERAS_PACKAGE.fullmatch(syntax.get_imported_module(statement).split(".")[0])
        return (
            [get_text(statement.with_changes(semicolon=cst.MaybeSentinel.DEFAULT))]
            if is_keras
            else []
        )
    aliases = (get_text(alias).rstrip(", ") for alias in statement.names)
    return [
        f"import {alias}" for alias in aliases if KERAS_PACKAGE.fullmatch(re.split(r"\W", alias)[0])
    ]


def _locate_nodes(module: cst.Module, path: str) -> dict[cst.CSTNode, Site]:
    lines = re.split(r"\r\n|\r|\n", module.code)

    def count_bytes(line: int, column: int) -> int:
        return len(lines[line - 1][:column].encode())

    spans = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
    return {
        node: Site(
            path,
            span.start.line,
            count_bytes(span.start.line, span.start.column),
            span.end.line,
            count_bytes(span.end.line, span.end.column),
        )
        for node, span in spans.items()
        if isinstance(node, cst.BaseExpression | cst.BaseSmallStatement | cst.Comment)
    }


class _Normalizer(cst.CSTTransformer):
    """Marks the colliding names, and gives each Keras statement a line of its own."""

    def __init__(self, source: Source, module: cst.Module) -> None:
        self._source = source
        variables = iterate_variables(module)
        self._marked: Collection[cst.Name] = {n for n in variables if n.value in source.collisions}

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        sites = self._source._sites
        if original_node in self._marked:
            updated_node = updated_node.with_changes(value=add_marker(updated_node.value))
        if original_node in sites:
            sites[updated_node] = sites[original_node]
        is_suite = isinstance(updated_node, cst.SimpleStatementSuite)
        has_several = (
            isinstance(updated_node, cst.SimpleStatementLine) and len(updated_node.body) > 1
        )
        if not (is_suite or has_several) or not self._has_keras_code(original_node):
            return updated_node
        lines = []
        for small in updated_node.body:
            bare = small.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)
            sites[bare] = sites[small]
            lines.append(cst.SimpleStatementLine([bare]))
        lines[-1] = lines[-1].with_changes(trailing_whitespace=updated_node.trailing_whitespace)
        if is_suite:
            return cst.IndentedBlock(lines)
        lines[0] = lines[0].with_changes(leading_lines=updated_node.leading_lines)
        return cst.FlattenSentinel(lines)

    def _has_keras_code(self, line: cst.CSTNode) -> bool:
        names = syntax.find_all(line, cst.Name)
        values = (value for name in names for value in self._source._list_observed(name))
        has_import = any(name.value in self._source.keras_names for name in names)
        return has_import or any(value.kind in _OBJECT_KINDS for value in values)
