"""Convert callbacks to the keyword arguments of the generated `train`.

Each callback has a role, which is its parameter there. A list of callbacks becomes a dict by role.
"""

from collections.abc import Sequence

import libcst as cst

from parity.conversion import syntax
from parity.conversion.calls import KerasCall, open_call
from parity.conversion.names import choose_name
from parity.conversion.rewriter import Rewriter
from parity.conversion.source import Source
from parity.conversion.syntax import Statement, get_text
from parity.conversion.training.files import convert_path
from parity.conversion.training.holders import find_binding
from parity.conversion.training.roles import Role
from parity.core.errors import InputError, UnconvertibleError
from parity.equivalents.converters.interface import format_call
from parity.equivalents.observed import Value
from parity.equivalents.sizes import parenthesize
from parity.stopping.behaviours import NEWEST_KERAS, get_behaviour
from parity.stopping.direction import infer_monitor_direction

_ROLES = {
    "EarlyStopping": "stopper",
    "ReduceLROnPlateau": "scheduler",
    "ModelCheckpoint": "checkpoint",
    "LearningRateScheduler": "schedule",
    "CSVLogger": "csv_path",
    "TensorBoard": "log_directory",
    "TerminateOnNaN": "stops_at_nan",
}
_OPTIONS = {
    "stopper": (
        "monitor", "min_delta", "patience", "verbose", "mode", "baseline", "restore_best_weights",
        "start_from_epoch",
    ),
    "scheduler": (
        "monitor", "factor", "patience", "verbose", "mode", "min_delta", "cooldown", "min_lr",
    ),
    "checkpoint": ("monitor", "mode", "initial_value_threshold"),
}  # fmt: skip
"""The roles that are objects of `torch_side`, and the arguments that they share with Keras's."""
_TENSORBOARD_EXTRAS = (
    "histogram_freq", "write_graph", "write_images", "update_freq", "profile_batch",
    "embeddings_freq", "write_steps_per_second",
)  # fmt: skip


def convert_callback(rewriter: Rewriter, node: cst.BaseExpression) -> str | None:
    api = rewriter.source.get_api(node.func) if isinstance(node, cst.Call) else None
    if not isinstance(node, cst.Call) or not api or not api.startswith("callbacks."):
        return None
    if rewriter.source.has_run(node) and not rewriter.source.has_kind(node, "callback", "history"):
        return None  # A method of the base class, as in `super().__init__()`.
    with open_call(rewriter, node) as call:
        kind = _find_kind(rewriter.source, node)
        if kind in _OPTIONS:
            return _convert_monitor(rewriter, call, kind)
        call.ignore("verbose", "save_best_only", "save_weights_only", "monitor", "mode")
        match kind:
            case "checkpoint_path":
                return convert_path(rewriter, call, "filepath")
            case "schedule":
                code = call.get_code("schedule")
                takes_rate = all(value.data == 2 for value in call.list_values("schedule"))
                return code if takes_rate else f"ignore_rate({code})"
            case "csv_path":
                return call.get_code("filename")
            case "log_directory":
                call.ignore(*_TENSORBOARD_EXTRAS)
                return call.get_code("log_dir")
        return "True"


def convert_callback_list(rewriter: Rewriter, node: cst.BaseExpression) -> str | None:
    source = rewriter.source
    if (
        isinstance(node, cst.BinaryOperation)
        and isinstance(node.operator, cst.Add)
        and _holds_callbacks(source, node)
    ):
        return f"{rewriter.get_code(node.left)} | {rewriter.get_code(node.right)}"
    if not isinstance(node, cst.List) or not (
        _holds_callbacks(source, node) or _is_empty_callback_list(source, node)
    ):
        return None
    roles = _assign_roles(rewriter, node)
    items = ", ".join(f'"{name}": {code}' if name else f"**{code}" for name, code in roles)
    return f"{{{items}}}"


def convert_callback_update(rewriter: Rewriter, statement: Statement) -> str | None:
    """Convert `callbacks.append(...)`, `extend` and `+=`."""
    source, small = rewriter.source, syntax.get_only_statement(statement)
    if isinstance(small, cst.AugAssign) and _holds_callbacks(source, small.value):
        return f"{get_text(small.target)} |= {rewriter.get_code(small.value)}"
    parts = syntax.split_method_call(statement)
    if not parts or len(parts[2].args) != 1:
        return None
    receiver, method, item = get_text(parts[0]), parts[1], parts[2].args[0].value
    if method == "extend" and _holds_callbacks(source, item):
        return f"{receiver} |= {rewriter.get_code(item)}"
    if method != "append" or not source.has_kind(item, "callback"):
        return None
    earlier = [_find_role(rewriter, value).kind for value in source.get_value(parts[0]).data or ()]
    role = _find_role(rewriter, source.get_value(item), earlier)
    return f"{receiver}[{role.parameter!r}] = {rewriter.get_code(item)}"


def convert_callback_attribute(rewriter: Rewriter, node: cst.BaseExpression) -> str | None:
    if not isinstance(node, cst.Attribute) or not rewriter.source.has_kind(node.value, "callback"):
        return None
    if rewriter.source.get_value(node.value).name.startswith("user."):
        return None
    stopper = rewriter.get_code(node.value)
    codes = {
        "stopped_epoch": f"(({stopper}.outcome.stop_epoch - 1) * {stopper}.outcome.stopped_early)",
        "best_epoch": f"({stopper}.outcome.best_epoch - 1)",
        "best": f"{stopper}.outcome.best_value",
        "patience": f"{stopper}.settings.patience",
    }
    role = _find_role(rewriter, rewriter.source.get_value(node.value))
    if role.kind != "stopper" or role.is_deferred or node.attr.value not in codes:
        raise UnconvertibleError(f"the attribute {node.attr.value} of a callback has no converter")
    return codes[node.attr.value]


def format_callback_arguments(rewriter: Rewriter, node: cst.BaseExpression) -> list[str]:
    """Return the arguments of `train` for the argument `callbacks` of `fit`."""
    return [
        f"{name}={code}" if name else f"**{code}" for name, code in _assign_roles(rewriter, node)
    ]


def _assign_roles(rewriter: Rewriter, node: cst.BaseExpression) -> list[tuple[str | None, str]]:
    """Return the parameter and the code of each callback in `node`. A dict has no parameter."""
    source = rewriter.source
    elements = (
        [item.value for item in node.elements] if isinstance(node, cst.List | cst.Tuple) else [node]
    )
    kinds: list[str] = []
    assigned: list[tuple[str | None, str]] = []
    for item in elements:
        if source.has_kind(item, "history"):
            continue
        code = rewriter.get_code(item)
        if source.has_kind(item, "callback"):
            role = _find_role(rewriter, source.get_value(item), kinds)
            kinds.append(role.kind)
            assigned.append((role.parameter, code))
        else:
            is_dict = all(value.kind == "sequence" for value in source.list_values(item))
            assigned.append((None, code if is_dict else f"({parenthesize(code)} or {{}})"))
    return assigned


def _find_role(rewriter: Rewriter, callback: Value, earlier_kinds: Sequence[str] = ()) -> Role:
    """Return the role of `callback` in a list that already has callbacks of `earlier_kinds`."""
    source = rewriter.plan.sources.get(callback.origin.file) if callback.origin else None
    node = source and source.find_call(callback.origin)
    if not source or not node:
        raise UnconvertibleError("a callback was not created in the script")
    kind = _find_kind(source, node)
    names: list[str] = []
    for _ in range(earlier_kinds.count(kind) + 1):
        names.append(choose_name(kind, names))
    role = Role(kind, kind in _OPTIONS and not _can_bind(rewriter, kind), names[-1])
    rewriter.plan.roles[role.variable] = role
    return role


def _find_kind(source: Source, node: cst.Call) -> str:
    if source.get_value(node).name.startswith("user."):
        return "hook"
    name = (source.get_api(node.func) or get_text(node.func)).removeprefix("callbacks.")
    if name not in _ROLES:
        raise UnconvertibleError(f"the callback {name} has no converter")
    if name != "ModelCheckpoint":
        return _ROLES[name]
    keywords = {item.keyword.value: item.value for item in node.args if item.keyword}
    flag = keywords.get("save_best_only") or next(
        (item.value for item in node.args[3:4] if not item.keyword), None
    )
    is_best_only = flag and all(value.data for value in source.list_values(flag))
    return "checkpoint" if is_best_only else "checkpoint_path"


def _can_bind(rewriter: Rewriter, kind: str) -> bool:
    """Return whether all callbacks of `kind` can be given their model where they are created."""
    return all(
        _find_owner(rewriter, source, call, kind)
        for source in rewriter.plan.sources.values()
        for call in source.find_calls(
            *(f"callbacks.{name}" for name in _ROLES if _ROLES[name] == kind)
        )
        if _find_kind(source, call) == kind
    )


def _find_owner(rewriter: Rewriter, source: Source, node: cst.Call, kind: str) -> str | None:
    """Return the expression for the model of a callback, or for the optimizer of a scheduler."""
    variable, is_compiled, use_count = find_binding(source, node)
    if kind != "scheduler" or variable is None:
        return variable
    holder = rewriter.plan.holders.find_holder(source, source.get_scope(node), variable)
    return holder if is_compiled and use_count == 1 else None


def _convert_monitor(rewriter: Rewriter, call: KerasCall, kind: str) -> str:
    source = rewriter.source
    options = {name: call.get_code(name) for name in _OPTIONS[kind] if call.is_given(name)}
    direction = source.trace.directions.get(source.get_site(call.node), "auto")
    monitors = [str(value.data) for value in call.list_values("monitor")]
    if direction is None:
        raise UnconvertibleError(
            f"Keras's logs have no {monitors[-1]!r}, so this callback has no effect"
        )
    if (
        direction != "auto"
        and options.get("mode", "'auto'")[1:-1] == "auto"
        and _infer_direction(monitors[-1]) != direction
    ):
        options["mode"] = f'"{direction}"'
    if kind == "checkpoint":
        call.get_value("save_best_only")
        call.ignore("verbose", "save_weights_only")
        options = {"filepath": convert_path(rewriter, call, "filepath"), **options}
    release = source.trace.release
    if (
        kind == "stopper"
        and get_behaviour(release).restores_at_limit
        != get_behaviour(NEWEST_KERAS).restores_at_limit
    ):
        options["like"] = f'"{release}"'
    cls = f"torch_side.{call.name}"
    if _can_bind(rewriter, kind):
        return format_call(cls, _find_owner(rewriter, source, call.node, kind), **options)
    return format_call("partial", cls, **options)


def _infer_direction(monitor: str) -> str | None:
    try:
        return infer_monitor_direction(monitor)
    except InputError:
        return None


def _holds_callbacks(source: Source, node: cst.CSTNode) -> bool:
    """Return whether `node` is a list of callbacks."""
    if isinstance(node, cst.List):
        items = [element.value for element in node.elements]
        return any(
            source.has_kind(item, "callback") or _holds_callbacks(source, item) for item in items
        )
    if isinstance(node, cst.IfExp | cst.BinaryOperation | cst.BooleanOperation):
        return any(_holds_callbacks(source, child) for child in node.children)
    sequences = (value.data for value in source.list_values(node) if value.kind == "sequence")
    return any(item.kind == "callback" for items in sequences for item in items)


def _is_empty_callback_list(source: Source, node: cst.List) -> bool:
    parent = source.parents[node]
    if node.elements or isinstance(parent, cst.IfExp | cst.BinaryOperation | cst.BooleanOperation):
        return not node.elements and _holds_callbacks(source, parent)
    assignment = syntax.split_assignment(source.get_statement(node))
    for reference in (
        source.find_references(assignment[0]) if assignment and assignment[1] is node else ()
    ):
        user = source.parents[reference]
        if isinstance(user, cst.Arg) and user.keyword and user.keyword.value == "callbacks":
            return True
        if _holds_callbacks(source, reference):
            return True
    return False
