"""Merge the accumulated micro-batches of a script into steps with Keras's batch size.

A merged step calls the model once, on the concatenated inputs. Each micro-batch's recorded calls
then compute its loss from its rows of the outputs, and the step backpropagates the sum. That gives
the accumulated gradients, if the model treats each row independently of the others.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from parity.core.arrays import Array
from parity.protocol.scripts import SampleCollection, ScriptBatch, ScriptStep
from torch_side._checks.port.containers import iterate_tensors, map_leaves
from torch_side._checks.port.random_ops import RANDOM_FUNCTIONS
from torch_side._checks.script.tape import (
    Entry,
    Slot,
    Tape,
    clone_weights,
    restore_values,
    set_modes,
)

Item = TypeVar("Item")


def can_merge_tapes(tapes: Sequence[Tape]) -> bool:
    """Return whether `tapes` call one model on similar inputs, and only the last alters weights."""
    return (
        all(map(_is_simple_step, tapes))
        and len(set(map(_describe_call, tapes))) == 1
        and not any(_may_write_weights(tape, tape.entries) for tape in tapes[:-1])
        and not _may_write_weights(tapes[-1], tapes[-1].entries[: tapes[-1].find_index("backward")])
    )


def has_independent_rows(tapes: Sequence[Tape]) -> bool:
    """Return whether the model's outputs for one of `tapes` do not depend on the other ones.

    That is false with batch normalization. Gradient hooks also act on each micro-batch.
    """
    if any(parameter._backward_hooks for parameter in tapes[0].calls[0].function.parameters()):
        return False
    try:
        outputs = _run_model(tapes)
        for index in (0, -1):
            repeated = _run_model([tapes[index]] * len(tapes))
            torch.testing.assert_close(outputs[index], repeated[index])
    except Exception:  # The user's model may raise anything on the concatenated inputs.
        return False
    return True


def merge_tapes(tapes: Sequence[Tape]) -> Tape:
    """Return a tape for one step on all batches of `tapes`. Its loss is the sum of theirs."""
    sizes, inputs = _count_rows(tapes), _concatenate_inputs(tapes)
    parts = [_renumber_slots(tape, index, len(tapes)) for index, tape in enumerate(tapes)]
    call, last = parts[0].calls[0], parts[-1]
    backward, *later_entries = last.entries[last.find_index("backward") :]
    merged = Tape()
    merged.loss = -1
    outputs = list(range(-2, -2 - len(call.outputs), -1))

    def create_entry(function: Any, slots: list[int], *args: Any, results: list[int]) -> Entry:
        arguments: Any = (list(map(Slot, slots)), *args), {}
        return Entry("function", function, arguments, slots, backward.location, True, results)

    part_outputs = [slot for part in parts for slot in part.calls[0].outputs]
    roots = [part.entries[part.find_index("backward")].inputs[0] for part in parts]
    merged.entries = [
        replace(call, outputs=outputs),
        create_entry(_split_rows, outputs, sizes, results=part_outputs),
        *(entry for part in parts for entry in part.entries[1 : part.find_index("backward")]),
        create_entry(sum, roots, results=[merged.loss]),
        replace(backward, arguments=((Slot(merged.loss),), {}), inputs=[merged.loss]),
        *later_entries,
    ]
    for part in parts:
        merged.constants |= part.constants
        merged.parameters |= part.parameters
    merged.constants.update(zip(call.inputs, inputs, strict=True))
    merged.loss_divisor = tapes[-1].gradient_scale
    merged.clears_gradients = tapes[0].clears_gradients
    merged.skips_update = tapes[-1].skips_update
    return merged


def merge_steps(steps: Sequence[ScriptStep]) -> ScriptStep:
    return replace(
        steps[0],
        batch=_merge_batches([step.batch for step in steps]),
        loss=sum(step.backward_value for step in steps),
        ends_epoch=steps[-1].ends_epoch,
    )


def merge_collection(collection: SampleCollection, count: int) -> SampleCollection | None:
    """Return `collection` with each `count` steps merged, or `None` if their shapes differ."""
    steps, epoch_length = collection.steps, collection.steps_per_epoch
    if not collection.is_complete:
        steps = steps[: max(len(steps) // count, 1) * count]
    try:
        return replace(
            collection,
            steps=list(map(merge_steps, _iterate_groups(steps, count))),
            second_epoch=list(map(_merge_batches, _iterate_groups(collection.second_epoch, count))),
            steps_per_epoch=epoch_length and math.ceil(epoch_length / count),
        )
    except (KeyError, ValueError):
        return None


def _iterate_groups(items: Sequence[Item], count: int) -> Iterator[Sequence[Item]]:
    return (items[start : start + count] for start in range(0, len(items), count))


def _merge_batches(batches: Sequence[ScriptBatch]) -> ScriptBatch:
    first = batches[0]

    def merge_targets(arrays: list[Array]) -> Array:
        is_constant = all(np.array_equal(array, arrays[0]) for array in arrays)
        is_per_row = len(arrays[0]) == len(first.inputs[0]) or not is_constant
        return np.concatenate(arrays) if is_per_row else arrays[0]  # Such as class weights.

    inputs = zip(*(batch.inputs for batch in batches), strict=True)
    return ScriptBatch(
        list(map(np.concatenate, inputs)),
        {key: merge_targets([batch.targets[key] for batch in batches]) for key in first.targets},
        first.sampler,
    )


def _is_simple_step(tape: Tape) -> bool:
    """Return whether `tape` starts with its only model call, on inputs of one row count."""
    call, *others = tape.entries
    inputs = [tape.constants.get(slot) for slot in call.inputs]
    row_counts = {0 if tensor is None or not tensor.ndim else len(tensor) for tensor in inputs}
    return (
        tape.calls == [call]
        and len(row_counts) == 1
        and 0 not in row_counts
        and [len(entry.inputs) for entry in others if entry.kind == "backward"] == [1]
        and not any(entry.name.rstrip("_") in RANDOM_FUNCTIONS for entry in others)
    )


def _describe_call(tape: Tape) -> tuple[Any, ...]:
    """Return everything about the model call of `tape`, except its inputs' values and row count."""
    call = tape.calls[0]
    arguments = map_leaves(call.arguments, Slot, lambda slot: tape.constants[slot.number].shape[1:])
    return call.function, tuple(call.modes), len(call.outputs), repr(arguments)


def _may_write_weights(tape: Tape, entries: Sequence[Entry]) -> bool:
    """Return whether one of `entries` may change a parameter of `tape`, or its gradient."""
    derived = set(tape.parameters)
    for entry in entries:
        if entry.kind in ("function", "update") and derived.issuperset(entry.inputs[:1]):
            if entry.has_effects:
                return True
            derived.update(entry.outputs if derived.issuperset(entry.inputs) else ())
    return False


def _count_rows(tapes: Sequence[Tape]) -> list[int]:
    return [len(tape.constants[tape.calls[0].inputs[0]]) for tape in tapes]


def _concatenate_inputs(tapes: Sequence[Tape]) -> list[Tensor]:
    inputs = ([tape.constants[slot] for slot in tape.calls[0].inputs] for tape in tapes)
    return list(map(torch.cat, zip(*inputs, strict=True)))


def _split_rows(outputs: list[Tensor], sizes: list[int]) -> list[list[Tensor]]:
    """Return the rows of `outputs` for each micro-batch, as copies that in-place calls accept."""
    parts = zip(*(output.split_with_sizes(sizes) for output in outputs), strict=True)
    return [[rows.clone() for rows in part] for part in parts]


def _run_model(tapes: Sequence[Tape]) -> list[list[Tensor]]:
    """Call the model on all inputs of `tapes`, and restore its buffers and the random state."""
    call = tapes[0].calls[0]
    inputs = dict(zip(call.inputs, _concatenate_inputs(tapes), strict=True))
    args, kwargs = map_leaves(call.arguments, Slot, lambda slot: inputs[slot.number])
    weights = clone_weights(call.function)
    set_modes(call.modes)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            outputs = list(iterate_tensors(call.function(*args, **kwargs)))
    finally:
        restore_values(weights)
    return _split_rows(outputs, _count_rows(tapes))


def _renumber_slots(tape: Tape, index: int, count: int) -> Tape:
    """Return a copy of `tape` whose slots differ from those for any other `index` below `count`."""

    def renumber(slot: int) -> int:
        return slot * count + index

    copy = Tape()
    copy.constants = {renumber(slot): tensor for slot, tensor in tape.constants.items()}
    copy.parameters = {renumber(slot): tensor for slot, tensor in tape.parameters.items()}
    copy.entries = [
        replace(
            entry,
            arguments=map_leaves(entry.arguments, Slot, lambda slot: Slot(renumber(slot.number))),
            inputs=list(map(renumber, entry.inputs)),
            outputs=list(map(renumber, entry.outputs)),
        )
        for entry in tape.entries
    ]
    return copy
