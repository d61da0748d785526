"""The `weights` stage: check that every layer and module with weights is paired."""

import math
from collections.abc import Iterable, Iterator

from parity.checks import causes
from parity.checks.context import CheckContext
from parity.checks.diagnosis.forward import ForwardResult
from parity.checks.findings import Finding
from parity.checks.lockstep.records import KnownDifferences
from parity.checks.matching.pair import Pair
from parity.checks.stages.stage import Stage
from parity.core.arrays import Shape
from parity.equivalents.descriptions import LayerCall, TorchModule
from parity.equivalents.layers import has_keras_layer
from parity.equivalents.layers.recurrent import format_module, is_second_bias
from parity.protocol.keras_records import KerasModel
from parity.protocol.torch_records import SourceLocation
from parity.report.blocks import Cell


def diagnose_pairing(
    keras: KerasModel, modules: list[TorchModule], forward: ForwardResult
) -> Iterator[Finding]:
    pairing = forward.comparison.pairing
    locations = forward.comparison.locations
    unplaced_weights = pairing.unassigned_weights
    mismatched = [pair for pair in pairing.pairs.values() if pair.layers and not pair.fits]
    extra = [pair.module for pair in pairing.pairs.values() if not pair.layers and not pair.fits]
    # A module that never ran does no harm, unless its weights are used without calling it.
    never_called = [module for module in modules if module.name not in pairing.pairs]

    layers = [*pairing.unpaired, *(call for pair in mismatched for call in pair.layers)]
    unpaired = [*extra, *(pair.module for pair in mismatched)]
    if layers or unplaced_weights:
        unpaired += never_called
    if (unplaced_weights and unpaired) or _may_be_equivalent(keras, layers, unpaired):
        evidence: dict[str, Cell] = {
            "keras": ", ".join([*map(str, layers), *unplaced_weights]) or None,
            "torch": ", ".join(map(str, unpaired)) or None,
        }
        located = (locations[module.name] for module in unpaired if module.name in locations)
        yield causes.UNSUPPORTED_LAYER.report(evidence, next(located, None))
    elif layers and not unpaired and _may_be_external(keras, layers, forward):
        yield causes.OUTSIDE_THE_MODEL.report({"keras": ", ".join(map(str, layers))})
    else:
        for pair in mismatched:
            if pair.module.name not in forward.secondary_mismatches or _has_other_width(pair):
                yield _report_shapes(pair, locations[pair.module.name])
        for call in pairing.unpaired:
            yield causes.LAYER_MISSING.report({"keras": str(call)})
        if unplaced_weights:
            yield causes.LAYER_MISSING.report({"keras": ", ".join(unplaced_weights)})
        for module in extra:
            yield causes.LAYER_EXTRA.report({"torch": str(module)}, locations[module.name])
    for pair in pairing.fitting_pairs:
        if not pair.is_by_shape:
            yield from _diagnose_optional_weights(pair, locations[pair.module.name])


def _has_other_width(pair: Pair) -> bool:
    """Return whether the output sizes differ, which no earlier layer can explain."""
    bias = pair.positions.get("bias")
    is_plain = pair.module.kind in ("Linear", "Conv1d") and "bias" in pair.module.shapes
    return is_plain and bias is not None and bias.shape != pair.module.shapes["bias"]


def _may_be_external(keras: KerasModel, layers: list[LayerCall], forward: ForwardResult) -> bool:
    """Return whether `layers` may be outside the model, like a teacher that only the loss calls."""
    indices = (index for call in layers for index in call.weights.values())
    return forward.comparison.agrees and not any(keras.weights[i].is_trained for i in indices)


def _may_be_equivalent(
    keras: KerasModel, layers: list[LayerCall], modules: list[TorchModule]
) -> bool:
    """Return whether the unpaired `layers` and `modules` may be equivalent without a rule."""
    if not layers or not modules:
        return False
    if not all(has_keras_layer(module) for module in modules):
        return True
    indices = {index for call in layers for index in call.weights.values()}
    in_keras = [keras.weights[index].shape for index in indices]
    in_port = [shape for module in modules for shape in module.shapes.values()]
    if _count_entries(in_keras) == _count_entries(in_port):
        return True
    # The biases may be arranged differently, as in a recurrent cell.
    keras_kernels = _count_entries(shape for shape in in_keras if len(shape) > 1)
    port_kernels = _count_entries(shape for shape in in_port if len(shape) > 1)
    return keras_kernels > 0 and keras_kernels == port_kernels


def _count_entries(shapes: Iterable[Shape]) -> int:
    return sum(math.prod(shape) for shape in shapes)


def _report_shapes(pair: Pair, location: SourceLocation) -> Finding:
    expected = {role: positions.shape for role, positions in pair.positions.items()}
    shapes = {"needs shapes": str(expected), "has shapes": str(pair.module.shapes)}
    return causes.SHAPE.report(_describe_pair(pair) | shapes, location)


def _diagnose_optional_weights(pair: Pair, location: SourceLocation) -> Iterator[Finding]:
    roles = (role for role in pair.module.shapes if role not in pair.positions)
    extra = [role for role in roles if not is_second_bias(role)]
    if pair.unsupported_options:
        yield _report_equation(pair, location)
    elif pair.missing_roles:
        yield causes.MISSING_BIAS.report(_describe_pair(pair), location, role=pair.missing_roles[0])
    elif extra:
        yield causes.EXTRA_BIAS.report(_describe_pair(pair), location, role=extra[0])


def _report_equation(pair: Pair, location: SourceLocation) -> Finding:
    call, option, torch = pair.unsupported_options[0]
    if option == "reset_after":
        return causes.RESET_AFTER.report(_describe_pair(pair), location)
    keras = call.config[option]
    fields = {"option": option, "keras": keras, "torch": torch}
    modules = list(filter(None, map(format_module, pair.layers)))
    if len(modules) < len(pair.layers):
        return causes.CUSTOM_CELL_ACTIVATION.report(_describe_pair(pair), location, **fields)
    cause = causes.HARD_SIGMOID if keras == "hard_sigmoid" else causes.RECURRENT_ACTIVATION
    return cause.report(_describe_pair(pair), location, code=", then ".join(modules), **fields)


def _describe_pair(pair: Pair) -> dict[str, Cell]:
    return {"keras": ", ".join(map(str, pair.layers)), "torch": str(pair.module)}


def _evaluate_first_step(context: CheckContext, known: KnownDifferences) -> Iterator[Finding]:
    return diagnose_pairing(context.keras.model, context.port.list_modules(), context.forward)


STAGE = Stage("weights", _evaluate_first_step, full_coverage=None)
