"""Decide where the port keeps each optimizer, which in Keras belongs to its model."""

from collections.abc import Iterator, Sequence

import libcst as cst

from parity.conversion import syntax
from parity.conversion.names import choose_name, to_identifier
from parity.conversion.source import Source
from parity.conversion.syntax import get_text
from parity.protocol.script_trace import Binding


class OptimizerHolders:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.binds_optimizers = all(
            find_binding(source, call).variable
            for source in sources
            for call in source.find_calls("optimizers")
            if call not in _list_optimizer_arguments(source, source.module)
        )
        """Whether each optimizer can be given its model's parameters where it is created."""
        self.uses_attributes = not all(map(_can_use_variables, sources))
        """Whether the holder is `model.optimizer`, because a variable would not reach `train`."""

    def find_bound_model(self, source: Source, optimizer: cst.Call) -> str | None:
        return find_binding(source, optimizer).variable if self.binds_optimizers else None

    def get_holder(self, source: Source, model: cst.BaseExpression) -> str:
        return self.find_holder(source, source.get_scope(model), get_text(model)) or ""

    def find_holder(self, source: Source, scope: cst.CSTNode, model: str) -> str | None:
        """Return the expression for the optimizer of `model`, if `scope` has one."""
        if self.uses_attributes:
            return f"{model}.optimizer"
        calls = _list_compile_calls(source, scope)
        if model not in calls:
            return None
        arguments = [
            node for call in calls[model] for node in _list_optimizer_arguments(source, call)
        ]
        texts = set(map(get_text, arguments))
        is_variable = all(
            isinstance(node, cst.Name) and source.has_kind(node, "optimizer") for node in arguments
        )
        is_unique = len(source.find_references(next(iter(texts), ""))) == 2 * len(arguments)
        if (
            self.binds_optimizers
            and is_variable
            and is_unique
            and len(texts) == 1
            and len(arguments) == len(calls[model])
        ):
            return texts.pop()
        preferred = "optimizer" if len(calls) == 1 else f"{to_identifier(model)}_optimizer"
        return choose_name(preferred, source.identifiers)


def find_binding(source: Source, call: cst.Call) -> Binding:
    """Return the binding that all used objects from `call` have, with a marked variable."""
    bindings = source.trace.bindings.get(source.get_site(call), [])
    variables = {binding.variable for binding in bindings}
    if len(variables) != 1 or (variable := variables.pop()) is None:
        return Binding(None)
    is_compiled = all(binding.is_compiled for binding in bindings)
    return Binding(source.mark(variable), is_compiled, max(item.use_count for item in bindings))


def _list_compile_calls(source: Source, scope: cst.CSTNode) -> dict[str, list[cst.Call]]:
    """Return the calls of `compile` in `scope`, by the text of their model."""
    calls: dict[str, list[cst.Call]] = {}
    for call in source.find_method_calls("model", "compile"):
        if source.get_scope(call) is scope and (parts := syntax.split_method_call(call)):
            calls.setdefault(get_text(parts[0]), []).append(call)
    return calls


def _list_optimizer_arguments(source: Source, root: cst.CSTNode) -> list[cst.BaseExpression]:
    def iterate_arguments(call: cst.Call) -> Iterator[cst.BaseExpression]:
        for index, argument in enumerate(call.args):
            if argument.keyword.value == "optimizer" if argument.keyword else index == 0:
                yield argument.value

    calls = [root] if isinstance(root, cst.Call) else source.find_method_calls("model", "compile")
    return [node for call in calls for node in iterate_arguments(call)]


def _can_use_variables(source: Source) -> bool:
    """Return whether each `fit` follows the `compile` of its model in the same function."""
    attributes = source.find_all(cst.Attribute)
    if any(
        node.attr.value == "optimizer" and source.has_kind(node.value, "model")
        for node in attributes
    ):
        return False
    for call in source.find_method_calls("model", "fit"):
        assert isinstance(call.func, cst.Attribute)
        compile_calls = _list_compile_calls(source, source.get_scope(call)).get(
            get_text(call.func.value), []
        )
        sites = set(map(source.get_site, compile_calls))
        uses = source.trace.uses.get(source.get_site(call), [])
        if not sites or not all(
            use.is_latest and use.compilation and use.compilation.site in sites for use in uses
        ):
            return False
    return True
