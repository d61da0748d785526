"""Convert saving and loading. The port never writes to a file that has a Keras suffix."""

import re

import libcst as cst

from parity.conversion import syntax
from parity.conversion.calls import KerasCall, open_call
from parity.conversion.rewriter import Rewriter
from parity.core.errors import UnconvertibleError

_KERAS_SUFFIX = re.compile(r"""(\.weights)?\.(h5|hdf5|keras)(?=['"]+$)""")


def convert_file_name(rewriter: Rewriter, node: cst.BaseExpression) -> str | None:
    """Give a string that names a file which the script saves a model to the suffix `.pt`."""
    if not isinstance(node, cst.SimpleString | cst.FormattedString):
        return None
    text = syntax.get_text(node)
    if not _KERAS_SUFFIX.search(text):
        return None
    tail = re.split(r"""[/\\}'"]""", text.rstrip("'\""))[-1]
    is_saved = any(path.endswith(tail) for path in rewriter.source.trace.saved_paths)
    is_argument = node in rewriter.plan.path_arguments
    return _KERAS_SUFFIX.sub(".pt", text) if is_saved or is_argument else None


def convert_path(rewriter: Rewriter, call: KerasCall, parameter: str) -> str:
    """Return the port's path for the argument `parameter`."""
    node = call.get_node(parameter)
    if node is None:
        raise UnconvertibleError(f"{call.name} has no {parameter}")
    rewriter.plan.path_arguments.add(node)
    code = rewriter.get_code(node)
    is_renamed = isinstance(
        node, cst.SimpleString | cst.FormattedString
    ) and code != syntax.get_text(node)
    return code if is_renamed else f"to_torch_path({code})"


def format_saving(rewriter: Rewriter, call: KerasCall, model: str) -> str:
    call.ignore("include_optimizer", "save_format", "zipped")
    return f"torch_side.save({model}.state_dict(), {convert_path(rewriter, call, 'filepath')})"


def format_loading(rewriter: Rewriter, call: KerasCall, model: str) -> str:
    _require_saved_file(rewriter, call)
    path = convert_path(rewriter, call, "filepath")
    return f"{model}.load_state_dict(torch.load({path}, map_location=DEVICE))"


def convert_file_function(rewriter: Rewriter, node: cst.BaseExpression) -> str | None:
    source = rewriter.source
    api = source.get_api(node.func) if isinstance(node, cst.Call) else None
    if not isinstance(node, cst.Call) or api not in ("keras.load_model", "keras.save_model"):
        return None
    with open_call(rewriter, node) as call:
        if api == "keras.save_model":
            return format_saving(rewriter, call, call.get_code("model"))
        call.ignore("custom_objects", "compile", "safe_mode")
        _require_saved_file(rewriter, call)
        variable = source.trace.loaded_models.get(source.get_site(node))
        if variable is None:
            raise UnconvertibleError("no variable holds a model here that the file's weights fit")
        return f"load_copy({source.mark(variable)}, {convert_path(rewriter, call, 'filepath')})"


def _require_saved_file(rewriter: Rewriter, call: KerasCall) -> None:
    if rewriter.source.get_site(call.node) in rewriter.source.trace.foreign_loads:
        raise UnconvertibleError("it loads Keras weights that the script did not save itself")
