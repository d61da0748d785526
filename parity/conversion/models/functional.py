"""Move the statements that build a Functional model into a subclass of `nn.Module`."""

from collections.abc import Iterator, Sequence

import libcst as cst

from parity.conversion import syntax
from parity.conversion.calls import open_call
from parity.conversion.models import layers
from parity.conversion.models.graph import GraphWalker, SharedState
from parity.conversion.models.lines import Code, find_used_names, format_class, render_lines
from parity.conversion.names import choose_name, rename_variables, to_class_name
from parity.conversion.rewriter import Rewriter
from parity.conversion.syntax import Statement, get_text
from parity.core.errors import UnconvertibleError

_PARAMETERS = {"inputs": None, "outputs": None, "name": None}


def convert_functional_models(rewriter: Rewriter) -> None:
    shared = SharedState()
    for call in rewriter.source.find_calls("keras.Model", "keras.Functional"):
        try:
            _FunctionalModel(rewriter, shared, call).convert_model()
        except UnconvertibleError as error:
            rewriter.failures[rewriter.source.get_statement(call)] = str(error)


class _FunctionalModel:
    def __init__(self, rewriter: Rewriter, shared: SharedState, call: cst.Call) -> None:
        self._rewriter = rewriter
        self._source = source = rewriter.source
        self._shared = shared
        self._call = call
        self._walker = GraphWalker(rewriter, shared)
        self._statement = source.get_statement(call)
        assignment = syntax.split_assignment(self._statement)
        self._variable = assignment[0] if assignment and assignment[1] is call else None
        with open_call(rewriter, call, _PARAMETERS) as arguments:
            self._inputs, self._outputs = (
                self._list_tensors(arguments.get_node(name)) for name in ("inputs", "outputs")
            )

    def convert_model(self) -> None:
        rewriter, walker = self._rewriter, self._walker
        statements = self._select_statements()
        activations = rewriter.plan.recipes.find_logit_activations(self._source, self._call)
        for output, activation in zip(self._outputs, activations, strict=False):
            walker.logit_nodes += self._find_producers(output, statements) if activation else ()
        code = Code()
        walker.convert_block(statements, code)
        with rewriter.collect_pending() as pending:
            last = Code()
            outputs = [walker.convert_tensor(node, last) for node in self._outputs]
        if any(output.tensor.mask and len(output.tensor.shape) > 1 for output in outputs):
            raise UnconvertibleError("its output has a mask, which Keras applies to the loss")
        results = [walker.move_operand(output, first=False).code for output in outputs]
        code.init += [*pending, *last.init]
        code.forward += [*last.forward, f"return {', '.join(results)}"]
        self._write_class(code, statements)
        rewriter.moved.update(statements)
        if self._variable:
            for key, attribute in walker.modules.items():
                self._shared.modules.setdefault(key, (self._variable, attribute))

    def _list_tensors(self, node: cst.BaseExpression | None) -> list[cst.BaseExpression]:
        items = syntax.get_items(node) or ([node] if node else [])
        if not items or not all(self._source.has_kind(item, "tensor") for item in items):
            raise UnconvertibleError(
                "its inputs and outputs are not tensors or literal lists of them"
            )
        return items

    def _select_statements(self) -> list[Statement]:
        """Return the statements that compute the outputs, and those that must move with them."""
        builds_model = self._walker.builds_model
        earlier = self._source.split_block(self._statement)[0]
        needed = {
            name
            for node in (*self._inputs, *self._outputs)
            for name in self._list_read_tensors(node)
        }
        graph: list[Statement] = []
        for statement in reversed(earlier):
            bound = syntax.list_bound_names(get_text(statement))
            if (
                bound & needed
                and builds_model(statement)
                and not isinstance(statement, cst.FunctionDef)
            ):
                graph.insert(0, statement)
                is_conditional = not isinstance(statement, cst.SimpleStatementLine)
                needed = (needed if is_conditional else needed - bound) | self._list_read_tensors(
                    statement
                )
        selected: list[Statement] = []
        read: set[str] = set()
        assigned: set[str] = set()
        for statement in earlier[earlier.index(graph[0]) :] if graph else ():
            text = get_text(statement)
            bound, names = syntax.list_bound_names(text), set(syntax.list_read_names(text))
            is_dependent = not builds_model(statement) and bool(bound & read or names & assigned)
            if statement in graph or (is_dependent and not self._has_keras_object(statement)):
                selected.append(statement)
                read |= names
                assigned |= bound
        return selected

    def _has_keras_object(self, statement: Statement) -> bool:
        nodes = syntax.find_all(statement, cst.Name)
        return isinstance(statement, cst.FunctionDef) or any(
            self._source.has_kind(node, "model", "layer") for node in nodes
        )

    def _list_read_tensors(self, node: cst.CSTNode) -> set[str]:
        names = set(
            syntax.list_read_names(
                get_text(node) if isinstance(node, Statement) else f"({get_text(node)})"
            )
        )
        variables = syntax.find_all(node, cst.Name)
        return {
            item.value
            for item in variables
            if item.value in names and self._source.has_kind(item, "tensor")
        }

    def _find_producers(
        self, output: cst.BaseExpression, statements: Sequence[Statement]
    ) -> Iterator[cst.BaseExpression]:
        """Yield the expression that gives `output` its value, for each branch of a final `if`."""
        if not isinstance(output, cst.Name):
            yield output
            return
        for statement in reversed(statements):
            if output.value in syntax.list_bound_names(get_text(statement)):
                clause: cst.CSTNode | None = statement
                while isinstance(clause, cst.If | cst.Else | cst.With):
                    yield from self._find_producers(output, syntax.get_body(clause.body))
                    clause = getattr(clause, "orelse", None)
                small = syntax.get_only_statement(statement)
                if clause and not (
                    isinstance(small, cst.Assign) and self._is_layer_call(small.value)
                ):
                    raise UnconvertibleError("the last layer is in a loop or in another function")
                yield from [small.value] if isinstance(small, cst.Assign) else ()
                return
            if output.value in self._list_read_tensors(statement):
                raise UnconvertibleError(
                    f"a layer reads {output.value}, which the loss needs as logits"
                )

    def _is_layer_call(self, node: cst.BaseExpression) -> bool:
        return isinstance(node, cst.Call) and self._source.has_kind(node.func, "layer")

    def _write_class(self, code: Code, statements: Sequence[Statement]) -> None:
        rewriter, source = self._rewriter, self._source
        scope = source.get_scope(self._call)
        function_name = scope.name.value if isinstance(scope, cst.FunctionDef) else ""
        is_generic = to_class_name(self._variable or "") == "Net"
        name = rewriter.create_name(
            to_class_name(function_name if is_generic else self._variable or "")
        )
        arguments = self._find_arguments(code, statements, scope)
        owner = choose_name("owner", rewriter.list_taken_names())
        parameters = [owner if item == source.mark("self") else item for item in arguments]
        text = format_class(name, parameters, list(map(get_text, self._inputs)), code)
        if owner in parameters:
            text = get_text(rename_variables(cst.parse_module(text), {source.mark("self"): owner}))
        is_nested = any(
            isinstance(item, cst.FunctionDef) for item in source.iterate_ancestors(scope)
        )
        anchor = self._statement if is_nested else source.get_top_level_statement(self._call)
        rewriter.insertions[anchor].append(text)
        model = f"{name}({', '.join(arguments)})"
        if self._variable:
            rewriter.additions[self._statement].append(
                layers.format_completion(rewriter, self._variable)
            )
        rewriter.edits[self._call] = (
            model if self._variable else layers.format_completion(rewriter, model)
        )

    def _find_arguments(
        self, code: Code, statements: Sequence[Statement], scope: cst.CSTNode
    ) -> list[str]:
        """Return the variables that `__init__` reads and cannot see, or also assigns."""
        init = "\n".join(render_lines(code.init, find_used_names(code.init)))
        outside: set[str] = set()
        for statement in syntax.find_all(scope, cst.SimpleStatementLine):
            if (
                self._source.get_scope(statement) is scope
                and self._source.get_site(statement) < self._source.get_site(self._call)
                and {statement, *self._source.iterate_ancestors(statement)}.isdisjoint(statements)
            ):
                outside |= syntax.list_bound_names(get_text(statement))
        for parent in self._source.iterate_ancestors(self._call):
            if isinstance(parent, cst.For):
                outside |= {name.value for name in syntax.find_all(parent.target, cst.Name)}
        if isinstance(scope, cst.FunctionDef):
            moved = set().union(*(syntax.list_bound_names(get_text(item)) for item in statements))
            parameters = {item.name.value for item in syntax.find_all(scope.params, cst.Param)}
            visible = outside | parameters | (syntax.list_local_names(scope) - moved)
        else:
            visible = outside & syntax.list_bound_names(init)
        return [name for name in syntax.list_read_names(init) if name in visible]
