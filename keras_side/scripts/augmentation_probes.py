"""Find the disabled transforms of each argument of `fit`, and measure them."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np

from keras_side.library import tf
from keras_side.probes.adapters import KerasStream, to_tensors
from keras_side.probes.layers import list_leaves
from keras_side.scripts.augmentation import SWITCH, SWITCH_NAME, apply_layer, describe_layer
from parity.core.patching import patched, wrap_function
from parity.protocol.augmentation import Augmentation, KerasAugmentations
from parity.protocol.batches import Batch, Source, list_arrays
from parity.protocol.workload import Workload
from parity.runner.augmentation import TransformCall, measure_augmentation
from parity.runner.randomness import SEED

_PROBED_BATCH_COUNT = 4
_SAMPLE_PRESERVING_DATASETS = (
    "AssertCardinality", "Batch", "Filter", "Map", "Options", "PaddedBatch", "ParallelBatch",
    "ParallelMap", "Prefetch", "Repeat", "Shuffle", "Skip", "Take", "Unbatch", "Zip",
)  # fmt: skip
"""The datasets that take every sample from one input, and read that input in each epoch."""

_Calls = dict[Hashable, list[TransformCall]]


class _WeightsReachedError(BaseException):
    """Raised to abort a model call at the first layer that has trainable weights."""


def measure_augmentations(
    model: Any, workload: Workload, datasets: Sequence[Any], includes_model: bool, stack: ExitStack
) -> KerasAugmentations:
    """Measure the transforms of `datasets`, which are the training and the validation data.

    `includes_model` adds the random layers before the first weights, and disables them in `stack`.
    """
    sources = workload.train, workload.validation
    all_calls = SWITCH.calls
    parts = [_record_stream(source, sources) if all_calls else {} for source in sources]
    stored = {key: all_calls[key] for key in all_calls if not any(key in part for part in parts)}
    limits = [next(_find_limits(data), None) for data in datasets]
    if stored:
        parts[0] |= stored
        limits[0] = limits[0] or "it stores batches that were augmented once"
    example = workload.get_probe_batch()
    if includes_model:
        in_model = [_record_model(model, example, training) for training in (True, False)]
        parts = [part | calls for part, calls in zip(parts, in_model, strict=True)]
        for layer in in_model[0]:
            stack.enter_context(patched(layer, call=wrap_function(layer.call, _return_inputs)))  # type: ignore[attr-defined]
    return KerasAugmentations(*map(partial(_measure_calls, example), parts, limits))


def _return_inputs(original: Any, inputs: Any, *_: Any, **__: Any) -> Any:
    return inputs


def _measure_calls(example: Batch, calls: _Calls, limit: str | None) -> Augmentation:
    if not calls:
        return Augmentation(limit=limit)
    images = [array for array in list_arrays(example) if array.ndim > 2]
    transforms = [column[0].transform for column in calls.values()]
    generators = [transform for transform in transforms if transform.name == "ImageDataGenerator"]
    if len(images) != 1 or len(set(generators)) < len(generators):
        limit = "its batches combine several images or generators"
    if limit:
        return Augmentation(transforms, limit=limit)
    np.random.seed(SEED + 1)
    tf.random.set_seed(SEED)
    chains = list(zip(*calls.values(), strict=False))
    return measure_augmentation(chains, images[0].shape[1:3])


def _record_stream(source: Source | None, sources: Sequence[Source | None]) -> _Calls:
    """Return the transform calls that a new pass over `source` causes."""
    if not isinstance(source, KerasStream):
        return {}
    for stream in sources:
        if isinstance(stream, KerasStream):
            stream.close_pass()  # An open pass prefetches in the background.
    calls = SWITCH.calls = {}
    list(itertools.islice(source.iterate_epoch(1), _PROBED_BATCH_COUNT))
    source.close_pass()
    return calls


def _find_limits(dataset: Any) -> Iterator[str]:
    """Yield a reason for each step of `dataset` that stores or mixes its transformed samples."""
    if not (SWITCH.is_in_graph and isinstance(dataset, tf.data.Dataset)):
        return
    name = type(dataset).__name__.strip("_").removesuffix("Dataset")
    if name not in _SAMPLE_PRESERVING_DATASETS and any(map(_has_switch, dataset._inputs())):
        yield f"its transformed samples pass through a {name}Dataset"
    for upstream in dataset._inputs():
        yield from _find_limits(upstream)


def _has_switch(dataset: Any) -> bool:
    graphs = (wrapper.function.graph for wrapper in dataset._functions())
    names = (op.name for graph in graphs for op in graph.get_operations())
    return any(SWITCH_NAME in name for name in names) or any(map(_has_switch, dataset._inputs()))


def _record_model(model: Any, example: Batch, training: bool) -> _Calls:
    """Return the calls of random layers that precede the first trainable weights, by layer."""
    calls: _Calls = {}

    def record_call(layer: Any, original: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        transform = describe_layer(layer)
        if not transform or not tf.is_tensor(inputs) or inputs.shape.rank != 4:
            if layer.weights and type(layer).__name__ != "Normalization":
                raise _WeightsReachedError
            return original(inputs, *args, **options)
        if layer in calls:
            transform = transform._replace(name=f"a repeated {transform.name}", kind="other")
        if options.get("training", True):
            apply = partial(apply_layer, original, args, options)
            calls[layer] = [TransformCall(transform, image, apply) for image in inputs.numpy()]
        return inputs

    leaves = [leaf.layer for leaf in list_leaves(model)]
    if any(map(describe_layer, leaves)):
        with ExitStack() as stack, suppress(_WeightsReachedError):
            for layer in leaves:
                call = wrap_function(layer.call, partial(record_call, layer))
                stack.enter_context(patched(layer, call=call))
            model(to_tensors(example[0]), training=training)
    return calls
