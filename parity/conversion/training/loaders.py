"""Convert `ImageDataGenerator` to an `ImagePipeline`, and its iterators to a `DataLoader`."""

from collections.abc import Sequence

import libcst as cst

from parity.conversion import syntax
from parity.conversion.calls import KerasCall, open_call
from parity.conversion.rewriter import Rewriter
from parity.conversion.source import Source
from parity.conversion.syntax import Statement, get_text
from parity.conversion.training.tf_data import get_dataset_state
from parity.core.errors import UnconvertibleError
from parity.equivalents.converters.interface import format_call, get_option
from parity.equivalents.observed import Value

_GENERATOR = "keras.ImageDataGenerator"
_ITERATORS = ("keras.NumpyArrayIterator", "keras.DirectoryIterator", "keras.DataFrameIterator")
_WARP_OPTIONS = (
    "rotation_range", "width_shift_range", "height_shift_range", "shear_range", "zoom_range",
    "horizontal_flip", "vertical_flip",
)  # fmt: skip
_FILE_OPTIONS = ("target_size", "color_mode", "classes", "class_mode", "subset", "interpolation")
_DATASETS = {
    "keras.flow": ("ImageArrays", ("x", "y"), ("subset",)),
    "keras.flow_from_directory": (
        "ImageDirectory",
        ("directory",),
        (*_FILE_OPTIONS, "follow_links", "keep_aspect_ratio"),
    ),
    "keras.flow_from_dataframe": (
        "ImageTable",
        ("dataframe", "directory"),
        ("x_col", "y_col", *_FILE_OPTIONS, "validate_filenames"),
    ),
}
"""The dataset class for each method, with its positional and its keyword parameters."""
_DATASET_ATTRIBUTES = (
    "class_indices", "labels", "filenames", "filepaths", "directory", "target_size", "image_shape",
    "color_mode", "class_mode", "x", "y",
)  # fmt: skip
_ATTRIBUTES = {
    **{name: f"{{}}.dataset.{name}" for name in _DATASET_ATTRIBUTES},
    "classes": "{}.dataset.labels",
    "samples": "len({}.dataset)",
    "n": "len({}.dataset)",
    "num_classes": "len({}.dataset.class_indices)",
    "batch_size": "{}.batch_size",
}
_METHODS = {"reset": "reset_batches", "next": "read_next_batch", "__next__": "read_next_batch"}


def is_loader(source: Source, node: cst.CSTNode | None) -> bool:
    """Return whether `node` is an iterator that the port replaces with a `DataLoader`."""
    return any(value.name in _ITERATORS for value in _list_objects(source, node))


def remove_generator_fit(rewriter: Rewriter, statement: Statement) -> str | None:
    """Remove `generator.fit(x)`, which affects only the options that have no converter."""
    source, parts = rewriter.source, syntax.split_method_call(statement)
    if not parts or parts[1] != "fit" or source.get_value(parts[0]).name != _GENERATOR:
        return None
    return "" if len(syntax.get_body(source.parents[statement])) > 1 else "pass"


def convert_loader(rewriter: Rewriter, node: cst.BaseExpression) -> str | None:
    source = rewriter.source
    match node:
        case cst.Call() if source.get_api(node.func) == _GENERATOR:
            with open_call(rewriter, node) as call:
                return _format_pipeline(call)
        case cst.Call(cst.Attribute(owner)) if (api := source.get_api(node.func)) in _DATASETS:
            with open_call(rewriter, node) as call:
                return _format_loader(call, rewriter.get_code(owner), *_DATASETS[api])
        case cst.Call(cst.Attribute(owner, cst.Name(name))) if is_loader(source, owner):
            return f"{_METHODS[name]}({rewriter.get_code(owner)})" if name in _METHODS else None
        case cst.Call(cst.Name("next"), [cst.Arg(owner)]) if is_loader(source, owner):
            return f"read_next_batch({rewriter.get_code(owner)})"
        case cst.Call(function, arguments) if any(is_loader(source, a.value) for a in arguments):
            is_safe = get_text(function) in ("len", "print", "type")
            if source.has_kind(function, "library") and not is_safe:
                raise UnconvertibleError(f"it passes a Keras iterator to {get_text(function)}")
        case cst.Attribute(owner, cst.Name(name)) if is_loader(source, owner):
            is_assigned = isinstance(source.parents[node], cst.AssignTarget)
            if is_assigned or name not in _ATTRIBUTES:
                raise UnconvertibleError(f"{get_text(node)} has no converter")
            return _ATTRIBUTES[name].format(rewriter.get_code(owner))
        case cst.Subscript(owner, [cst.SubscriptElement(cst.Index(index))]) if is_loader(
            source, owner
        ):
            return f"read_batch({rewriter.get_code(owner)}, {rewriter.get_code(index)})"
    return None


def convert_iteration(rewriter: Rewriter, node: cst.BaseExpression) -> str | None:
    """Convert the iterable of a `for`. Keras's iterators are infinite, and yield NumPy arrays."""
    parent = rewriter.source.parents.get(node)
    is_iterable = isinstance(parent, cst.For | cst.CompFor) and parent.iter is node
    if not is_iterable or not is_loader(rewriter.source, node):
        return None
    return f"repeat_batches({convert_loader(rewriter, node) or get_text(node)})"


def validate_fit(rewriter: Rewriter, call: KerasCall) -> None:
    """Raise unless each epoch of `call` is a new pass over its loaders."""
    for data, steps in (("x", "steps_per_epoch"), ("validation_data", "validation_steps")):
        if not any(value.kind == "object" for value in call.list_values(data)):
            continue
        source, node = rewriter.source, call.get_node(data)
        step_counts = [value.data for value in call.list_values(steps) if value.data]
        if (state := get_dataset_state(source, node)) and set(step_counts) - {state.length}:
            raise UnconvertibleError(f"{steps} is not the length of the dataset")
        if not is_loader(source, node):
            continue
        batch_count, is_shuffled = _list_objects(source, node)[-1].data
        for step_count in step_counts:
            _validate_steps(steps, step_count, batch_count, call.is_keras_2)
        if data == "x" and not is_shuffled and call.get_value("shuffle"):
            raise UnconvertibleError(
                "its iterator has shuffle=False, so fit shuffles whole batches. Pass the same "
                "shuffle to both"
            )


def _validate_steps(parameter: str, step_count: int, batch_count: int, is_keras_2: bool) -> None:
    """Keras 2 restarts the iterator in each epoch. In training, Keras 3 continues it."""
    if is_keras_2 and step_count > batch_count:
        effect = "Keras runs out of data"
    elif not is_keras_2 and parameter == "steps_per_epoch" and step_count < batch_count:
        is_uneven = batch_count % step_count
        effect = f"Keras's epochs {'are uneven' if is_uneven else 'read different batches'}"
    else:
        return
    raise UnconvertibleError(
        f"with {parameter}={step_count} and {batch_count} batches, {effect}. Remove that argument"
    )


def _list_objects(source: Source, node: cst.CSTNode | None) -> Sequence[Value]:
    """Return the Keras objects at `node`. If it never ran, return those of the same variable."""
    if node is None:
        return ()
    is_unobserved = isinstance(node, cst.Name | cst.Attribute) and not source.has_run(node)
    is_read = not isinstance(source.parents.get(node), cst.AssignTarget)
    nodes = source.find_references(get_text(node)) if is_unobserved and is_read else [node]
    return [value for item in nodes for value in source.list_values(item) if value.kind == "object"]


def _get_options(call: KerasCall, *parameters: str) -> dict[str, str]:
    return {name: call.get_code(name) for name in parameters if call.is_given(name)}


def _format_pipeline(call: KerasCall) -> str:
    fill = _get_options(call, "fill_mode", "cval")
    warp = _get_options(call, *_WARP_OPTIONS)
    intensity = _get_options(call, "channel_shift_range", "brightness_range")
    return format_call(
        "ImagePipeline",
        format_call("RandomWarp", **warp, **fill) if warp else None,
        format_call("RandomIntensity", **intensity) if intensity else None,
        get_option(call, "preprocessing_function"),
        **_get_options(call, "rescale", "validation_split"),
    )


def _format_loader(
    call: KerasCall, pipeline: str, cls: str, positional: Sequence[str], keywords: Sequence[str]
) -> str:
    if any(value.kind == "sequence" for value in call.list_values(positional[0])):
        raise UnconvertibleError("flow has a converter only for one array of images")
    if any(value.data in ("multi_output", "other") for value in call.list_values("class_mode")):
        raise UnconvertibleError("the class modes 'multi_output' and 'other' have no converter")
    options = _get_options(call, *keywords)
    if "class_mode" in keywords and call.get_code("class_mode") == "None":
        options["class_mode"] = "None"
    call.ignore("ignore_class_split")
    arguments = _get_options(call, *positional).values()
    seed = get_option(call, "seed")
    has_seed = all(value.data is not None for value in call.list_values("seed"))
    return format_call(
        "DataLoader",
        format_call(cls, *arguments, transform=pipeline, **options),
        batch_size=call.get_code("batch_size"),
        shuffle=call.get_code("shuffle"),
        generator=f"torch.Generator().manual_seed({seed})" if seed and has_seed else None,
    )
