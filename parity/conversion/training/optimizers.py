"""Convert optimizers, learning-rate schedules and `compile`."""

import libcst as cst

from parity.conversion import syntax
from parity.conversion.calls import KerasCall, open_call
from parity.conversion.rewriter import Rewriter
from parity.conversion.syntax import Statement, get_text
from parity.core.errors import UnconvertibleError
from parity.equivalents.converters.interface import format_call
from parity.equivalents.optimizers import CLIPPING, OPTIMIZERS, get_optimizer_rule

_BY_LOWERCASE_NAME = {name.lower(): name for rule in OPTIMIZERS for name in rule.names}
_SCHEDULES = {
    "ExponentialDecay": "decay_exponentially",
    "InverseTimeDecay": "decay_inversely",
    "PolynomialDecay": "decay_polynomially",
    "CosineDecay": "decay_by_cosine",
    "PiecewiseConstantDecay": "decay_piecewise",
}
"""The generated function for each schedule. Its parameters are the step and Keras's."""
_SCHEDULE_PARAMETERS = (
    "initial_learning_rate", "decay_steps", "decay_rate", "staircase", "end_learning_rate",
    "power", "alpha", "warmup_target", "warmup_steps", "boundaries", "values",
)  # fmt: skip
_IGNORED_RATE = "# tf-keras ignores the argument lr, so the original trains at the default rate."
_OBJECTIVE_PARAMETERS = ("loss", "metrics", "loss_weights")


def convert_optimizer(rewriter: Rewriter, node: cst.BaseExpression) -> str | None:
    """Convert an optimizer that is created apart from `compile`, or a schedule."""
    source = rewriter.source
    group = (
        (source.get_api(node.func) or "").partition(".")[0] if isinstance(node, cst.Call) else ""
    )
    if not isinstance(node, cst.Call) or group not in ("optimizers", "schedules"):
        return None
    if group == "schedules":
        return _convert_schedule(rewriter, node)
    variable = rewriter.plan.holders.find_bound_model(source, node)
    return _format_optimizer(rewriter, node, variable)


def convert_objective(rewriter: Rewriter, node: cst.BaseExpression) -> str | None:
    """Replace a loss or a metric, which `run_epoch` computes, with its name."""
    source = rewriter.source
    api = source.get_api(node.func if isinstance(node, cst.Call) else node) or ""
    is_reference = not isinstance(node, cst.Call) or source.has_kind(node, "loss", "metric")
    if api.startswith(("losses.", "metrics.")) and is_reference:
        return f'"{api.partition(".")[2]}"'
    if isinstance(node, cst.Call) and source.has_kind(node.func, "loss", "metric"):
        raise UnconvertibleError("it calls a loss or a metric outside of compile")
    return None


def remove_objective_variable(rewriter: Rewriter, statement: Statement) -> str | None:
    """Remove the assignment of losses or metrics to a variable that only `compile` reads."""
    source = rewriter.source
    assignment = syntax.split_assignment(statement)
    calls = syntax.find_all(assignment[1], cst.Call) if assignment else []
    if not assignment or not any(source.has_kind(call, "loss", "metric") for call in calls):
        return None
    compilations = set(source.find_method_calls("model", "compile"))
    readers = (
        node
        for node in source.find_references(assignment[0])
        if not isinstance(source.parents[node], cst.AssignTarget)
    )
    return (
        ""
        if all(compilations.intersection(source.iterate_ancestors(node)) for node in readers)
        else None
    )


def convert_compile(rewriter: Rewriter, statement: Statement) -> str | None:
    source, plan = rewriter.source, rewriter.plan
    parts = syntax.split_method_call(statement)
    if not parts or parts[1] != "compile" or not source.has_kind(parts[0], "model"):
        return None
    receiver, _, node = parts
    with open_call(rewriter, node, source.trace.methods["compile"].data) as call:
        call.ignore("run_eagerly", "jit_compile", "steps_per_execution", *_OBJECTIVE_PARAMETERS)
        _verify_objectives(rewriter, call)
        optimizer = _write_optimizer(rewriter, call, rewriter.get_code(receiver))
    holder = plan.holders.get_holder(source, receiver)
    return "" if holder == optimizer else f"{holder} = {optimizer}"


def _verify_objectives(rewriter: Rewriter, call: KerasCall) -> None:
    """Ensure that `run_epoch`, which is written from the run, has the loss of this call."""
    source = rewriter.source

    def describe_arguments(node: cst.Call) -> list[str | None]:
        other = KerasCall(rewriter, node, source.trace.methods["compile"].data)
        return [
            get_text(item) if item else None for item in map(other.get_node, _OBJECTIVE_PARAMETERS)
        ]

    if not source.has_run(call.node):
        executed = filter(source.has_run, source.find_method_calls("model", "compile"))
        if describe_arguments(call.node) not in map(describe_arguments, executed):
            raise UnconvertibleError("it did not run, and no call of compile with its loss did")
        return
    for parameter in _OBJECTIVE_PARAMETERS:
        values = call.list_values(parameter)
        if not call.is_literal(parameter) and len(values) == 1 and values[0].kind == "constant":
            call.assert_value(parameter, values[0].data)


def _write_optimizer(rewriter: Rewriter, call: KerasCall, model: str) -> str:
    parameters = f"{model}.parameters()"
    if call.is_literal("optimizer"):
        return f"torch_side.{_find_class(call.get_value('optimizer'))}({parameters})"
    node = call.get_node("optimizer")
    assert node
    if isinstance(node, cst.Call) and rewriter.source.get_api(node.func):
        return _format_optimizer(rewriter, node, model)
    code, values = rewriter.get_code(node), call.list_values("optimizer")
    if values and all(isinstance(value.data, str) for value in values):
        for value in values:
            _find_class(value.data)
        return f"OPTIMIZERS[{code}.lower()]({parameters})"
    if not values or not all(value.kind == "optimizer" for value in values):
        raise UnconvertibleError("its optimizer is not always a name, or always an object")
    return code if rewriter.plan.holders.binds_optimizers else f"{code}({parameters})"


def _find_class(name: object) -> str:
    if str(name).lower() not in _BY_LOWERCASE_NAME:
        raise UnconvertibleError(f"torch_side has no optimizer {name!r}")
    return _BY_LOWERCASE_NAME[str(name).lower()]


def _format_optimizer(rewriter: Rewriter, node: cst.Call, model: str | None) -> str:
    """Return the optimizer for `model`. Without one, return a function of the parameters."""
    with open_call(rewriter, node) as call:
        if not (rewriter.source.get_api(node.func) or "").startswith("optimizers."):
            raise UnconvertibleError("the legacy optimizers have other equations than torch_side's")
        rule = get_optimizer_rule(_find_class(call.name))
        assert rule
        call.ignore("jit_compile", "lr")
        if call.is_given("lr"):
            rewriter.pending.append(_IGNORED_RATE)
        names = filter(call.is_given, ["learning_rate", *rule.options, "weight_decay", *CLIPPING])
        options = {name.replace("learning_rate", "lr"): call.get_code(name) for name in names}
    if (
        call.is_keras_2
        and options.keys() & {*CLIPPING}
        and rewriter.source.find_calls("layers.Embedding")
    ):
        raise UnconvertibleError("Keras 2 clips each occurrence of a token in an embedding")
    cls = f"torch_side.{call.name}"
    arguments = [f"{model}.parameters()"] if model else []
    if any(value.kind in ("schedule", "user") for value in call.list_values("learning_rate")):
        cls, arguments = "create_scheduled", [*arguments, f"optimizer_class={cls}"]
        options["schedule"] = options.pop("lr")
    return (
        format_call(cls, *arguments, **options)
        if model
        else format_call("partial", cls, *arguments, **options)
    )


def _convert_schedule(rewriter: Rewriter, node: cst.Call) -> str:
    with open_call(rewriter, node) as call:
        if call.name not in _SCHEDULES:
            raise UnconvertibleError(f"the schedule {call.name} has no converter")
        options = {
            name: call.get_code(name) for name in _SCHEDULE_PARAMETERS if call.is_given(name)
        }
    return format_call("partial", _SCHEDULES[call.name], **options)
