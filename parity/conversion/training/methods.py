"""Convert the methods and attributes of a model and of its history."""

from collections.abc import Callable, Sequence

import libcst as cst

from parity.conversion import syntax
from parity.conversion.calls import KerasCall, open_call
from parity.conversion.rewriter import Rewriter
from parity.conversion.source import Source
from parity.conversion.syntax import Statement
from parity.conversion.training import files, loaders, tf_data
from parity.conversion.training.callbacks import format_callback_arguments
from parity.core.errors import UnconvertibleError
from parity.equivalents.converters.interface import format_call, get_option
from parity.protocol.script_trace import ModelUse

_FIT_OPTIONS = (
    "epochs", "batch_size", "validation_data", "validation_split", "class_weight", "shuffle",
    "initial_epoch", "validation_batch_size", "verbose", "steps_per_epoch", "validation_steps",
)  # fmt: skip
"""The arguments of `fit` that `train` has under the same name."""
_UNKNOWN_DATA = "its data is not arrays, an ImageDataGenerator's iterator or a batched Dataset"
_UNEVEN_EPOCHS = (
    "with steps_per_epoch on arrays, Keras's epochs can differ in length. Remove that argument"
)


def convert_model_method(rewriter: Rewriter, node: cst.BaseExpression) -> str | None:
    source = rewriter.source
    if not isinstance(node, cst.Call):
        return None
    if source.has_kind(node.func, "model"):
        with open_call(rewriter, node, {"x": None, "training": False}) as call:
            return f"torch.as_tensor({_convert_predict(rewriter, call, node.func)})"
    parts = syntax.split_method_call(node)
    if not parts or not source.has_kind(parts[0], "model") or parts[1] not in _METHODS:
        return None
    signature = source.trace.methods.get(parts[1])
    with open_call(rewriter, node, signature.data if signature else {}) as call:
        call.name = parts[1]
        return _METHODS[parts[1]](rewriter, call, parts[0])


def convert_model_attribute(rewriter: Rewriter, node: cst.BaseExpression) -> str | None:
    source = rewriter.source
    if not isinstance(node, cst.Attribute) or not source.has_kind(node.value, "model", "history"):
        return None
    owner = rewriter.get_code(node.value)
    match source.get_value(node.value).kind, node.attr.value:
        case "history", "history":
            return owner
        case "history", "epoch" if not _has_initial_epoch(source, node.value):
            return f'list(range(len({owner}["loss"])))'
        case "model", "history":
            rewriter.plan.features.add("model_history")
            return f"{owner}.history"
        case "model", "optimizer":
            return f"{owner}.optimizer"
        case "model", "layers" if (
            rewriter.plan.indexes_layers and source.get_value(node.value).name == "keras.Sequential"
        ):
            return f"list({owner})"
        case "model", "metrics_names":
            recipe = rewriter.plan.recipes.recipes[_find_recipe(rewriter, node, node.value)]
            return repr(["loss", *recipe.loss_names, *(metric.name for metric in recipe.metrics)])
        case "model", "name" | "input_shape" | "output_shape" if (
            len(values := source.list_values(node)) == 1
        ):
            return repr(values[0].data)
    return None


def convert_model_statement(rewriter: Rewriter, statement: Statement) -> str | None:
    """Convert `x.trainable = ...`, and remove `model.build(...)`."""
    source = rewriter.source
    parts = syntax.split_method_call(statement)
    if parts and parts[1] == "build" and source.has_kind(parts[0], "model"):
        return "" if len(syntax.get_body(source.parents[statement])) > 1 else "pass"
    match syntax.get_only_statement(statement):
        case cst.Assign(
            targets=[cst.AssignTarget(cst.Attribute(owner, cst.Name("trainable")))], value=value
        ):
            if source.has_kind(owner, "model", "layer"):
                return f"set_trainable({rewriter.get_code(owner)}, {rewriter.get_code(value)})"
    return None


def _has_initial_epoch(source: Source, history: cst.BaseExpression) -> bool:
    calls = filter(None, (source.find_call(value.origin) for value in source.list_values(history)))
    keywords = (item.keyword.value for call in calls for item in call.args if item.keyword)
    return "initial_epoch" in keywords


def _list_uses(
    rewriter: Rewriter, node: cst.CSTNode, model: cst.BaseExpression
) -> Sequence[ModelUse]:
    """Return the uses at `node`. If it never ran, return the others of the same model."""
    source = rewriter.source
    if isinstance(node, cst.Call) and (uses := source.trace.uses.get(source.get_site(node))):
        return uses
    origins = {value.origin for value in source.list_values(model)}
    all_uses = [use for uses in source.trace.uses.values() for use in uses]
    records = [record for record in source.trace.models if record.origin in origins]
    own = [use for use in all_uses if use.model.origin in origins]
    return own or [ModelUse(record, None, False) for record in records] or all_uses


def _find_recipe(rewriter: Rewriter, node: cst.CSTNode, model: cst.BaseExpression) -> int:
    recipes, indices = rewriter.plan.recipes, set()
    for use in _list_uses(rewriter, node, model):
        compilation = use.compilation or recipes.find_compilation(use.model)
        if compilation is None:
            raise UnconvertibleError("the script did not compile this model")
        indices.add(recipes.register_recipe(compilation))
    return _get_only_index(indices)


def _get_only_index(indices: set[int]) -> int:
    if len(indices) != 1:
        raise UnconvertibleError("it gets models that differ in their inputs, outputs or losses")
    return indices.pop()


def _name_function(name: str, index: int) -> str:
    return f"{name}_{index + 1}" if index else name


def _register_loader(rewriter: Rewriter, call: KerasCall, parameter: str) -> bool:
    """Return whether `parameter` is a loader. If so, the generated functions will accept one."""
    has_object = any(value.kind == "object" for value in call.list_values(parameter))
    if call.list_values(parameter) and not has_object:
        return False
    node = call.get_node(parameter)
    state = tf_data.get_dataset_state(rewriter.source, node)
    is_loader = state.is_batched if state else loaders.is_loader(rewriter.source, node)
    rewriter.plan.features.update(["loader"] * is_loader)
    return is_loader


def _format_batching(rewriter: Rewriter, call: KerasCall) -> dict[str, str | None]:
    """Return the options of `evaluate` or `predict` that select the batches."""
    if not _register_loader(rewriter, call, "x"):
        return {"batch_size": get_option(call, "batch_size")}
    call.ignore("batch_size", "workers", "use_multiprocessing", "max_queue_size")
    return {"steps": get_option(call, "steps")}


def _format_data(rewriter: Rewriter, call: KerasCall) -> str:
    """Return the tuple of the inputs, the targets and any sample weights, or the loader."""
    if _register_loader(rewriter, call, "x"):
        return call.get_code("x")
    if not call.is_given("y"):
        raise UnconvertibleError(_UNKNOWN_DATA)
    if call.is_given("sample_weight"):
        rewriter.plan.features.add("sample_weight")
    return f"({', '.join(map(call.get_code, filter(call.is_given, ('x', 'y', 'sample_weight'))))})"


def _convert_fit(rewriter: Rewriter, call: KerasCall, model: cst.BaseExpression) -> str:
    source, plan = rewriter.source, rewriter.plan
    data = _format_data(rewriter, call)
    if any(
        call.is_given(name) and call.list_values(name)[-1].data
        for name, owner in (("steps_per_epoch", "x"), ("validation_steps", "validation_data"))
        if call.list_values(name) and not _register_loader(rewriter, call, owner)
    ):
        raise UnconvertibleError(_UNEVEN_EPOCHS)
    loaders.validate_fit(rewriter, call)
    if not all(use.compilation for use in source.trace.uses.get(source.get_site(call.node), ())):
        raise UnconvertibleError("it continues with the optimizer that load_model restored")
    call.ignore("workers", "use_multiprocessing", "max_queue_size")
    options = {name: call.get_code(name) for name in _FIT_OPTIONS if call.is_given(name)}
    plan.features.update(options)
    validation = call.get_node("validation_data")
    if validation and not _register_loader(rewriter, call, "validation_data"):
        items = syntax.get_items(validation) or source.get_value(validation).data
        if source.has_kind(validation, "object"):
            raise UnconvertibleError("its validation data is not arrays")
        plan.features.update(["sample_weight"] * (len(items or ()) == 3))
    callbacks = call.get_node("callbacks")
    roles = format_callback_arguments(rewriter, callbacks) if callbacks else []
    function = _name_function("train", _find_recipe(rewriter, call.node, model))
    keywords = (f"{name}={code}" for name, code in options.items())
    holder = plan.holders.get_holder(source, model)
    return format_call(function, rewriter.get_code(model), holder, data, *keywords, *roles)


def _convert_evaluate(rewriter: Rewriter, call: KerasCall, model: cst.BaseExpression) -> str:
    index = _find_recipe(rewriter, call.node, model)
    recipe = rewriter.plan.recipes.recipes[index]
    call.ignore("verbose")
    arguments = rewriter.get_code(model), _format_data(rewriter, call)
    logs = format_call(
        _name_function("evaluate", index), *arguments, **_format_batching(rewriter, call)
    )
    parent = rewriter.source.parents[call.node]
    if isinstance(parent, cst.Expr):  # Keras prints the result.
        call.ignore("return_dict")
        return f"print({logs})"
    if call.get_value("return_dict"):
        return logs
    if not recipe.metrics and not recipe.loss_names:
        return f'{logs}["loss"]'
    is_unpacked = isinstance(parent, cst.Assign) and isinstance(
        parent.targets[0].target, cst.Tuple | cst.List
    )
    return f"{logs}.values()" if is_unpacked else f"list({logs}.values())"


def _convert_predict(rewriter: Rewriter, call: KerasCall, model: cst.BaseExpression) -> str:
    uses = _list_uses(rewriter, call.node, model)
    index = _get_only_index({rewriter.plan.recipes.register_predictor(use.model) for use in uses})
    is_object = any(value.kind == "object" for value in call.list_values("x"))
    if is_object and not _register_loader(rewriter, call, "x"):
        raise UnconvertibleError(_UNKNOWN_DATA)
    call.ignore("verbose")
    arguments = rewriter.get_code(model), call.get_code("x")
    return format_call(
        _name_function("predict", index), *arguments, **_format_batching(rewriter, call)
    )


def _convert_summary(rewriter: Rewriter, call: KerasCall, model: cst.BaseExpression) -> str:
    call.ignore("line_length", "positions", "expand_nested", "show_trainable")
    code, source = rewriter.get_code(model), rewriter.source
    if call.is_given("print_fn"):
        return f"({call.get_code('print_fn')})(str({code}))"
    return f"print({code})" if isinstance(source.parents[call.node], cst.Expr) else code


_Method = Callable[[Rewriter, KerasCall, cst.BaseExpression], str]
_METHODS: dict[str, _Method] = {
    "fit": _convert_fit,
    "evaluate": _convert_evaluate,
    "predict": _convert_predict,
    "predict_on_batch": _convert_predict,
    "summary": _convert_summary,
    "save": lambda rewriter, call, model: files.format_saving(
        rewriter, call, rewriter.get_code(model)
    ),
    "load_weights": lambda rewriter, call, model: files.format_loading(
        rewriter, call, rewriter.get_code(model)
    ),
    "count_params": lambda rewriter, call, model: f"count_parameters({rewriter.get_code(model)})",
}
_METHODS["save_weights"] = _METHODS["save"]
