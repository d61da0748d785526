"""Compare one forward pass of the port with the recorded Keras pass.

Before a torch module runs, it is paired with a Keras layer and receives that layer's weights. Its
output is then replaced by the Keras output. Every segment is therefore compared on equal inputs,
and a fault does not propagate to later segments.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from parity.checks.matching.choices import Choices
from parity.checks.matching.layouts import Alignment, align, find_next_shape, find_spatial_shape
from parity.checks.matching.outputs import OutputMatch
from parity.checks.matching.pair import Pair
from parity.checks.matching.pairing import EquivalentForms, Pairing
from parity.checks.matching.random_ops import RandomOpPairing
from parity.checks.protocols import TorchPort
from parity.core.arrays import Array
from parity.equivalents.descriptions import LayerCall, TorchModule
from parity.equivalents.layers.normalization import estimate_summation_error
from parity.equivalents.layers.recurrent import has_keras_options, select_keras_output
from parity.protocol.keras_records import KerasStep
from parity.protocol.torch_records import (
    ForwardObserver,
    Operation,
    Repairs,
    SharedRandomSample,
    SourceLocation,
    TorchRandomOp,
)


@dataclass(frozen=True)
class ComparisonSetup:
    """The choices for ambiguous pairings, and the faults to repair during the pass."""

    choices: Mapping[str, str] = field(default_factory=dict)
    forms: EquivalentForms = field(default_factory=EquivalentForms)
    repairs: Repairs = field(default_factory=Repairs)
    not_replaced: frozenset[str] = frozenset()
    """The modules whose outputs are kept, because the port uses another representation."""
    outputs_not_compared: bool = False
    """Whether the model outputs use another representation, so that only the loss is compared."""
    augmented: str | None = None
    """The module whose input is also replaced, because both models augment it randomly."""


@dataclass
class ModuleRun:
    """One call of a torch module, with the calls of the corresponding Keras layers."""

    module: TorchModule
    pair: Pair
    use: int
    """The number of earlier calls of this module."""
    calls: list[LayerCall]
    location: SourceLocation
    input: Array | None
    input_alignment: Alignment | None
    operations_before: int
    """The number of operations that the port ran before this module call."""
    random_op_count: int = 0
    choice_count: int = 0
    output: Array | None = None
    recurrent_outputs: Sequence[Array] = ()
    """The outputs at all time steps, and the last states."""
    mask_count: int = 0
    alignment: Alignment | None = None
    """The comparison with the Keras output; `None` if no layout matches the shapes."""
    is_replaced: bool = False
    """Whether the port continued with the Keras output instead of the module's output."""

    @property
    def is_paired(self) -> bool:
        return self.pair.fits and bool(self.calls)

    @property
    def matches(self) -> bool:
        return self.alignment is not None and self.alignment.matches

    def select_output(self, outputs: Sequence[Array]) -> Array:
        """Return the part of `outputs` that corresponds to the Keras layer's output."""
        if self.pair.rule.is_recurrent and len(outputs) > 1:
            return select_keras_output(self.module, self.calls[-1], outputs)
        return outputs[0]


def _retain_array(torch: Array, keras: Array | None, alignment: Alignment | None) -> Array:
    """Return a copy of `torch`, or, to save memory, a view of `keras` if the two match."""
    if keras is not None and alignment and alignment.matches:
        return alignment.layout.apply(keras, torch.shape)
    return torch.copy()


class ForwardComparison(ForwardObserver):
    needs_details = True
    needs_random_ops = True

    def __init__(
        self, step: KerasStep, port: TorchPort, pairing: Pairing, setup: ComparisonSetup
    ) -> None:
        self.step = step
        self.pairing = pairing
        self.setup = setup
        self.repairs = setup.repairs
        self.choices = Choices(setup.choices)
        self.random_ops = RandomOpPairing(step, self.choices, setup.forms.reorders)
        self.runs: list[ModuleRun] = []
        self.operations: list[Operation] = []
        self.outputs: dict[str | int, Array] = {}
        self.output_match = OutputMatch()
        self.mask_count = 0
        self.locations: dict[str, SourceLocation] = {}
        """The source location of each module's first call."""
        self._port = port
        self._running: list[ModuleRun] = []
        self._call_counts: Counter[str] = Counter()
        self._pending_calls = {
            call: index for index, call in enumerate(step.calls) if pairing.has_rule(call)
        }
        self._calls_by_layer: dict[str, list[LayerCall]] = defaultdict(list)
        for call in self._pending_calls:
            self._calls_by_layer[call.name].append(call)
        for module in port.list_modules():
            if module.name in setup.forms.never_called:
                self._pair_by_shape(module)

    @property
    def match_count(self) -> int:
        """The number of matching module runs, plus 1 if the model outputs match."""
        modules = sum(run.matches for run in self.runs)
        return modules if self.output_match.differing else modules + 1

    @property
    def activation_count(self) -> int:
        return sum(operation.activation_number is not None for operation in self.operations)

    @property
    def agrees(self) -> bool:
        compared = (run for run in self.runs if run.module.name not in self.setup.not_replaced)
        return all(run.matches for run in compared) and not self.output_match.differing

    @property
    def is_reproduced(self) -> bool:
        """Whether the model outputs and all replaced module outputs match Keras's."""
        replaced = (run for run in self.runs if run.is_replaced)
        return all(run.matches for run in replaced) and not self.output_match.differing

    def on_module_input(
        self, module: TorchModule, input: Array | None, location: SourceLocation
    ) -> Array | None:
        self.locations.setdefault(module.name, location)
        if self.pairing.is_paired_by_shape(module):
            self._pair_by_shape(module)
            return None
        pair = self.pairing.pairs.get(module.name)
        if pair is None:
            pair = self.pairing.add(module, input, self.choices)
            if pair.fits:
                self._port.write_tensors(pair.to_torch(self.step.before, scale=1))
        use = self._call_counts[module.name]
        self._call_counts[module.name] += 1
        calls = []
        for layer in pair.layers:
            calls += self._calls_by_layer[layer.name][use : use + 1]  # A shared layer has several.
        for call in calls:
            del self._pending_calls[call]
        keras_input = calls[0].input if calls else None
        alignment = self.align(calls[0], keras_input, input) if calls else None
        is_augmented = module.name == self.setup.augmented
        if is_augmented and not use and alignment and input is not None:
            assert keras_input is not None
            input = alignment.layout.apply(keras_input, input.shape)
            alignment = replace(alignment, relative_error=0.0)
        saved = None if input is None else _retain_array(input, keras_input, alignment)
        run = ModuleRun(module, pair, use, calls, location, saved, alignment, len(self.operations))
        self.runs.append(run)
        self._running.append(run)
        return input if is_augmented else None

    def on_module_output(self, module: TorchModule, outputs: list[Array]) -> Array | None:
        if self.pairing.is_paired_by_shape(module):
            return None
        run = self._running.pop()
        run.mask_count = self.mask_count
        run.random_op_count = len(self.random_ops.pairs)
        run.choice_count = len(self.choices.alternatives)
        if not run.calls or not outputs:
            return None
        call = run.calls[-1]
        output = run.select_output(outputs)
        run.alignment = self.align(call, call.output, output)
        run.output = _retain_array(output, call.output, run.alignment)
        if run.pair.rule.is_recurrent:
            run.recurrent_outputs = [array.copy() for array in outputs]
        # A recurrent module has outputs that Keras's record lacks.
        if run.pair.rule.is_recurrent or module.name in self.setup.not_replaced:
            return None
        if run.alignment is None or call.output is None:
            return None
        run.is_replaced = True
        return run.alignment.layout.apply(call.output, run.output.shape)

    def on_operation(self, operation: Operation) -> None:
        is_activation = operation.output is None and "softmax" not in operation.name
        input = np.empty(0) if is_activation else operation.input.copy()
        output = None if operation.output is None else operation.output.copy()
        self.operations.append(operation._replace(input=input, output=output))

    def on_mask(self) -> None:
        self.mask_count += 1

    def on_random_op(self, op: TorchRandomOp) -> SharedRandomSample | None:
        if self._running and has_keras_options(self._running[-1].module):
            return self.random_ops.add_internal(op, self._running[-1].calls)
        next_layer = next(iter(self._pending_calls.values()), len(self.step.calls))
        return self.random_ops.add(op, next_layer)

    def on_model_output(self, outputs: Mapping[str | int, Array]) -> None:
        self.outputs = {key: array.copy() for key, array in outputs.items()}

    def align(self, call: LayerCall, keras: Array | None, torch: Array | None) -> Alignment | None:
        """Return the `Alignment` of `keras` and `torch`, two inputs or two outputs of `call`."""
        is_output = keras is call.output
        shape = find_next_shape(self.step.calls, call) if is_output else None
        forms = self.setup.forms
        # An output has Keras's order, unless the layer preserves the order of its input.
        may_be_reordered = not is_output or call.kind.endswith("Normalization")
        reorders = forms.reorders and (may_be_reordered or call.name in forms.swapped_halves)
        result = align(keras, torch, shape or find_spatial_shape(self.step.calls, call), reorders)
        if result and is_output:
            return replace(result, tolerance=result.tolerance + estimate_summation_error(call))
        return result

    def _pair_by_shape(self, module: TorchModule) -> None:
        if module.name not in self.pairing.pairs:
            pair = self.pairing.add_by_shape(module, self.choices)
            self._port.write_tensors(pair.to_torch(self.step.before, scale=1))
