"""Convert Keras's and TensorFlow's utility functions."""

from collections.abc import Callable

import libcst as cst

from parity.conversion import syntax
from parity.conversion.calls import KerasCall, open_call
from parity.conversion.rewriter import Rewriter
from parity.conversion.syntax import Statement
from parity.equivalents.converters.weights import convert_initializer, convert_regularizer

_IN_TORCH_SIDE = (
    "to_categorical", "normalize", "pad_sequences", "Tokenizer", "tokenizer_from_json",
    "text_to_word_sequence", "one_hot", "hashing_trick", "load_img", "img_to_array",
    "array_to_img", "get_file",
)  # fmt: skip
_NAMES = {
    **{f"keras.{name}": name for name in _IN_TORCH_SIDE},
    "keras.set_random_seed": "set_seed",
    "tf.set_seed": "torch.manual_seed",
    "tf.set_random_seed": "torch.manual_seed",
    "tf.is_gpu_available": "torch.cuda.is_available",
    "tf.is_built_with_cuda": "torch.backends.cuda.is_built",
}
"""The functions whose arguments stay as they are."""
_ANNOTATIONS = {
    "keras.Model": "nn.Module",
    "keras.Sequential": "nn.Sequential",
    "callbacks.History": "dict",
}
_GPU_LIST = "list(range(torch.cuda.device_count()))"
_CALLS: dict[str, Callable[[KerasCall], str]] = {
    "tf.list_physical_devices": lambda call: _GPU_LIST,
    "tf.list_logical_devices": lambda call: _GPU_LIST,
    "tf.list_local_devices": lambda call: "[DEVICE]",
    "tf.gpu_device_name": lambda call: (
        '(torch.cuda.get_device_name() if DEVICE.type == "cuda" else "")'
    ),
    "tf.device_v2": lambda call: "nullcontext()",
    "tf.enable_op_determinism": lambda call: (
        "torch.use_deterministic_algorithms(True, warn_only=True)"
    ),
    "keras.plot_model": lambda call: f"print({call.get_code('model')})",
}
"""The calls whose other arguments have no meaning in torch."""
_SETTINGS = (
    "keras.clear_session", "tf.set_memory_growth", "tf.get_logger", "tf.set_verbosity",
    "tf.set_log_device_placement", "tf.reset_default_graph", "tf.run_functions_eagerly",
    "tf.set_intra_op_parallelism_threads", "tf.set_inter_op_parallelism_threads",
    "keras.disable_interactive_logging",
)  # fmt: skip
"""The functions that configure only TensorFlow's runtime."""


def remove_setting(rewriter: Rewriter, statement: Statement) -> str | None:
    small = syntax.get_only_statement(statement)
    calls = syntax.find_all(small.value, cst.Call) if isinstance(small, cst.Expr) else []
    if not any(rewriter.source.get_api(call.func) in _SETTINGS for call in calls):
        return None
    return "" if len(syntax.get_body(rewriter.source.parents[statement])) > 1 else "pass"


def convert_function(rewriter: Rewriter, node: cst.BaseExpression) -> str | None:
    source = rewriter.source
    if isinstance(node, cst.Attribute) and node.attr.value in ("__version__", "VERSION"):
        return "torch.__version__" if source.has_kind(node.value, "module") else None
    if isinstance(node, cst.Call):
        return _convert_call(rewriter, node)
    api = source.get_api(node) or ""
    if api.startswith("datasets."):
        return api
    if any(isinstance(parent, cst.Annotation) for parent in source.iterate_ancestors(node)):
        return _ANNOTATIONS.get(api, "object") if api else None
    return _NAMES.get(api)


def _convert_call(rewriter: Rewriter, node: cst.Call) -> str | None:
    api = rewriter.source.get_api(node.func) or ""
    if api in _CALLS:
        return _CALLS[api](KerasCall(rewriter, node))
    converters = {"initializers": convert_initializer, "regularizers": convert_regularizer}
    if converter := converters.get(api.partition(".")[0]):
        with open_call(rewriter, node) as call:
            return converter(call)
    return None
