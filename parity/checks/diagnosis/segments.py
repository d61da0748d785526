"""Diagnose a segment: the operations between two layers with weights.

A segment ends at a module's run or, after the last, at the model's output. An activation is
reported only if repairing it gives Keras's values at that end.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from parity.checks import causes
from parity.checks.findings import Finding
from parity.checks.matching.forward import ForwardComparison, ModuleRun
from parity.checks.matching.layouts import align, is_equivalent
from parity.checks.matching.replayer import StepReplayer
from parity.checks.matching.search import generate_tied_pairings
from parity.core.arrays import get_shape
from parity.equivalents.activations import NO_ACTIVATION, Activation, get_activation
from parity.equivalents.descriptions import LayerCall
from parity.protocol.torch_records import Operation, Repairs, SourceLocation
from parity.report.blocks import Cell

_SEARCH_DEPTH = 3
_SINGLE_INPUT_KINDS = (
    "Activation", "AveragePooling", "Cropping", "Dropout", "Flatten", "Global", "MaxPooling",
    "Permute", "Reshape", "UpSampling", "ZeroPadding",
)  # fmt: skip


class Segment:
    def __init__(self, comparison: ForwardComparison, index: int) -> None:
        self.comparison = comparison
        self.index = index
        self.end = comparison.runs[index] if index < len(comparison.runs) else None
        self.operations = comparison.operations[: self.end.operations_before if self.end else None]
        self.random_ops = comparison.random_ops.pairs[
            : self.end.random_op_count if self.end else None
        ]
        """The port's random ops from the start of its pass to `end`, the range of `operations`."""

    @property
    def start(self) -> ModuleRun | None:
        return self.comparison.runs[self.index - 1] if self.index else None

    @property
    def location(self) -> SourceLocation | None:
        run = self.end or self.start
        return run.location if run else None

    @property
    def local_operations(self) -> list[Operation]:
        return self.operations[self.start.operations_before if self.start else 0 :]

    @property
    def local_calls(self) -> list[LayerCall]:
        """The Keras calls in this segment, after the last layer that has a rule."""
        calls: list[LayerCall] = []
        for call in self.keras_calls:
            if self.comparison.pairing.has_rule(call):
                calls = []
            else:
                calls.append(call)
        return calls

    @property
    def has_mask(self) -> bool:
        masks = self.end.mask_count if self.end else self.comparison.mask_count
        return masks > (self.start.mask_count if self.start else 0)

    @property
    def keras_calls(self) -> list[LayerCall]:
        """All of Keras's calls before the end of the segment."""
        calls = self.comparison.step.calls
        if self.end is None or not self.end.calls:
            return calls
        return calls[: calls.index(self.end.calls[0])]

    def has_same_output(self) -> bool:
        if self.end is None:
            return not self.comparison.output_match.differing
        return self.end.matches or self.end.module.name in self.comparison.setup.not_replaced

    def has_same_input(self) -> bool:
        """Return whether the values agree up to the input of `end`."""
        if self.has_same_output() or self.end is None:
            return self.has_same_output()
        if self.end.input_alignment:
            return self.end.input_alignment.matches
        # The module may get its input already padded.
        if not self.operations or not self.end.calls:
            return False
        last = self.operations[-1]
        return last.name == "pad" and is_equivalent(self.end.calls[0].input, last.input)

    def is_independent(self) -> bool:
        """Return whether no earlier fault can affect this segment."""
        return self.start is not None and self.start.is_replaced and self.is_sequential()

    def is_sequential(self) -> bool:
        """Return whether Keras computes this segment only from the output of `start`."""
        if self.start is None or not self.start.calls or (self.end and not self.end.calls):
            return False
        calls = self.local_calls
        last = self.end.calls[0].input if self.end else self.comparison.step.outputs[0]
        outputs = [self.start.calls[-1].output, *(call.output for call in calls)]
        inputs = [*(call.input for call in calls), last]
        return all(call.kind.startswith(_SINGLE_INPUT_KINDS) for call in calls) and all(
            output is not None and input is not None and np.array_equal(output, input)
            for output, input in zip(outputs, inputs, strict=True)
        )

    def has_unpaired_layer(self) -> bool:
        unpaired = {call.name for call in self.comparison.pairing.unpaired}
        return any(call.name in unpaired for call in self.keras_calls)

    def repair_activation(self, replayer: StepReplayer) -> "tuple[Finding, Segment] | None":
        """Try the tied pairings too, as a faulty activation makes all of them mismatch."""
        tied = generate_tied_pairings(replayer, self.comparison, self.index)
        segments = (Segment(item, self.index) for item in itertools.chain([self.comparison], tied))
        return next(filter(None, (item._try_activations(replayer) for item in segments)), None)

    def _try_activations(self, replayer: StepReplayer) -> "tuple[Finding, Segment] | None":
        comparison = self.comparison
        proposals = itertools.chain(self._propose_replacements(), self._propose_additions())
        for finding, repairs in proposals:
            setup = replace(comparison.setup, repairs=repairs)
            candidate = Segment(replayer.compare(setup, comparison.pairing), self.index)
            if candidate.has_same_input():
                return finding, candidate
        return None

    def report_unknown(self) -> Finding:
        keras_ops = [str(get_activation(call) or call.kind) for call in self.local_calls]
        evidence = self.describe_position() | {
            "keras does": ", ".join(keras_ops) or None,
            "torch does": ", ".join(op.name for op in self.local_operations) or None,
        }
        return causes.FORWARD_UNKNOWN.report(evidence, self.location)

    def describe_position(self) -> dict[str, Cell]:
        if end := self.end:
            position = f"the input of {end.calls[0]}, {end.module}"
            keras = end.calls[0].input
            torch = end.input
            alignment = end.input_alignment
        else:
            position = "the model's output"
            differing = next(iter(self.comparison.output_match.differing), 0)
            keras = self.comparison.step.outputs[differing]
            outputs = list(self.comparison.outputs.values())
            torch = outputs[min(differing, len(outputs) - 1)]
            alignment = align(keras, torch)
        if alignment:
            return {"shows at": position, "relative gap": alignment.relative_error}
        shapes = f"keras {get_shape(keras)}, torch {get_shape(torch)}"
        return {"shows at": position, "shapes": shapes}

    def _propose_replacements(self) -> Iterator[tuple[Finding, Repairs]]:
        """Yield repairs that remove a recent activation, or substitute a Keras activation."""
        repairs = self.comparison.setup.repairs
        total = self.comparison.activation_count
        recent = [op for op in self.operations[::-1] if op.activation_number is not None]
        reverse = self.keras_calls[::-1]
        in_keras = _list_activations(reverse)
        nearest = _list_activations(itertools.takewhile(lambda call: not call.weights, reverse))
        for operation in recent[:_SEARCH_DEPTH]:
            assert operation.activation_number is not None
            axes = (-1, *range(operation.input.ndim - 1)) if "softmax" in operation.name else ()
            other_axes = [Activation(operation.name, axis=axis) for axis in axes]
            for option in dict.fromkeys([*other_axes, *nearest, NO_ACTIVATION, *in_keras]):
                evidence = {"torch": operation.location.module, **self.describe_position()}
                finding = _report_replacement(operation, option, evidence)
                replaced = {**repairs.replaced_activations, operation.activation_number: option}
                yield (
                    finding,
                    replace(repairs, replaced_activations=replaced, activation_count=total),
                )

    def _propose_additions(self) -> Iterator[tuple[Finding, Repairs]]:
        """Yield repairs that append Keras's activation to a recent layer."""
        repairs = self.comparison.setup.repairs
        for run in self.comparison.runs[: self.index][::-1][:_SEARCH_DEPTH]:
            option = self._find_next_activation(run.calls[-1]) if run.is_replaced else None
            if option is None:
                continue
            evidence = {"torch": str(run.module), **self.describe_position()}
            layer = run.calls[-1].name
            fields = {"keras": option, "layer": layer, "code": option.format_torch_code()}
            finding = causes.ACTIVATION_MISSING.report(evidence, run.location, **fields)
            yield (
                finding,
                replace(
                    repairs,
                    appended_activations={**repairs.appended_activations, run.module.name: option},
                ),
            )

    def _find_next_activation(self, call: LayerCall) -> Activation | None:
        calls = self.comparison.step.calls
        for later in calls[calls.index(call) + 1 :]:
            activation = get_activation(later)
            if activation and np.array_equal(np.asarray(later.input), np.asarray(call.output)):
                return activation
        return None


def _list_activations(calls: Iterable[LayerCall]) -> list[Activation]:
    return list(filter(None, map(get_activation, calls)))


def _report_replacement(
    operation: Operation, keras: Activation, evidence: dict[str, Cell]
) -> Finding:
    name = operation.name
    if keras is NO_ACTIVATION:
        return causes.ACTIVATION_EXTRA.report(evidence, operation.location, torch=name)
    if name == keras.name and "softmax" in name:
        return causes.SOFTMAX_AXIS.report(
            evidence, operation.location, function=name, dim=keras.axis
        )
    if name == keras.name:
        name += " with other options"
    fields = {"keras": keras, "torch": name, "code": keras.format_torch_code()}
    return causes.ACTIVATION.report(evidence, operation.location, **fields)
