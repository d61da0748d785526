"""Convert a `tf.data` pipeline over arrays to a `TensorDataset` and a `DataLoader`."""

import libcst as cst

from parity.conversion import syntax
from parity.conversion.calls import open_call
from parity.conversion.rewriter import Rewriter
from parity.conversion.source import Source
from parity.core.errors import UnconvertibleError
from parity.equivalents.converters.interface import format_call, get_option
from parity.equivalents.observed import DatasetState


def get_dataset_state(source: Source, node: cst.CSTNode | None) -> DatasetState | None:
    """Return the state of the `tf.data.Dataset` at `node`, or `None` for any other value."""
    state = source.get_value(node).data if node else None
    return state if isinstance(state, DatasetState) else None


def convert_dataset(rewriter: Rewriter, node: cst.BaseExpression) -> str | None:
    source, parts = rewriter.source, syntax.split_method_call(node)
    if not parts or not get_dataset_state(source, node):
        return None
    owner, method, call = parts
    if method == "from_tensor_slices":
        return _format_slices(rewriter, call)
    if not (state := get_dataset_state(source, owner)):
        return None
    if method == "batch" and not state.is_batched:
        return _format_loader(rewriter, owner, call)
    if method == "cache" and state.is_shuffled:
        raise UnconvertibleError("cache after shuffle repeats the first epoch's order")
    if method in ("cache", "prefetch"):
        return rewriter.get_code(owner)
    if method == "shuffle":
        raise UnconvertibleError("shuffle has a converter only directly before batch")
    raise UnconvertibleError(f"this call of Dataset.{method} has no converter")


def _format_slices(rewriter: Rewriter, node: cst.Call) -> str:
    with open_call(rewriter, node, {"tensors": None}) as call:
        values = call.list_values("tensors")
        kinds = ([item.kind for item in v.data] if v.kind == "sequence" else [] for v in values)
        if any(item != ["array", "array"] for item in kinds):
            raise UnconvertibleError("from_tensor_slices has a converter only for a pair of arrays")
        if items := syntax.get_items(call.get_node("tensors")):
            return format_call("slice_arrays", *map(rewriter.get_code, items))
        return f"slice_arrays(*{call.get_code('tensors')})"


def _format_loader(rewriter: Rewriter, dataset: cst.BaseExpression, node: cst.Call) -> str:
    """Return the `DataLoader` for the `batch` call `node`, and for a `shuffle` before it."""
    options = {}
    parts = syntax.split_method_call(dataset)
    if parts and parts[1] == "shuffle":
        options = _convert_shuffle(rewriter, parts[2])
        dataset = parts[0]
    with open_call(rewriter, node, {"batch_size": None, "drop_remainder": False}) as call:
        call.ignore("num_parallel_calls")
        return format_call(
            "DataLoader",
            rewriter.get_code(dataset),
            batch_size=call.get_code("batch_size"),
            drop_last=get_option(call, "drop_remainder"),
            **options,
        )


def _convert_shuffle(rewriter: Rewriter, node: cst.Call) -> dict[str, str]:
    state = get_dataset_state(rewriter.source, node)
    if not state or not state.has_full_buffer:
        raise UnconvertibleError(
            "the buffer_size of shuffle is below the sample count, and a DataLoader shuffles all "
            "samples. Pass the sample count"
        )
    defaults = {"buffer_size": None, "seed": None, "reshuffle_each_iteration": True}
    with open_call(rewriter, node, defaults) as call:
        call.ignore("buffer_size")
        seed = get_option(call, "seed")
        if seed and all(value.data is not None for value in call.list_values("seed")):
            return {"shuffle": "True", "generator": f"torch.Generator().manual_seed({seed})"}
        return {"shuffle": "True"}
