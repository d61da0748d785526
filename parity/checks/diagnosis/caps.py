"""Find a ReLU that lacks Keras's cap at 6, even if no value in the compared step exceeds 6.

The cap has many implementations, so it is tested by behaviour. The port runs on large values, once
unchanged and once with ReLU6 for its ReLU. With the cap, both runs give the same values.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from parity.checks import causes
from parity.checks.diagnosis.segments import Segment
from parity.checks.findings import Finding
from parity.checks.matching.forward import ForwardComparison
from parity.checks.matching.layouts import is_equivalent
from parity.checks.matching.replayer import StepReplayer
from parity.core.arrays import Array
from parity.equivalents.activations import Activation, get_activation
from parity.equivalents.descriptions import LayerCall
from parity.protocol.torch_records import Operation, Repairs

_RELU6 = Activation("relu6")
_SCALED_MAXIMUM = 60


class _Candidate(NamedTuple):
    """A segment in which Keras's only activation is ReLU6, and the port's is ReLU."""

    segment_index: int
    layer: LayerCall
    """The Keras call whose output is the input of the ReLU6."""
    relu: Operation


def diagnose_caps(
    replayer: StepReplayer, comparison: ForwardComparison
) -> tuple[list[Finding], Repairs]:
    """Return the findings, and the repairs of `comparison` with the missing caps added."""
    setup = comparison.setup
    if not (candidates := list(_find_candidates(comparison))):
        return [], setup.repairs
    scaled = _scale_outputs(replayer, [candidate.layer for candidate in candidates])
    original = scaled.compare(setup, comparison.pairing)
    capped_setup = replace(setup, repairs=_add_caps(comparison, candidates))
    capped = scaled.compare(capped_setup, comparison.pairing)
    confirmed = [site for site in candidates if _has_effect(original, capped, site.segment_index)]
    if not confirmed:
        return [], setup.repairs
    return [_report_cap(site) for site in confirmed], _add_caps(comparison, confirmed)


def _find_candidates(comparison: ForwardComparison) -> Iterator[_Candidate]:
    if not any(get_activation(call) == _RELU6 for call in comparison.step.calls):
        return
    for index in range(1, len(comparison.runs) + 1):
        segment = Segment(comparison, index)
        start = segment.start
        if start is None or not start.is_replaced or not segment.has_same_output():
            continue
        in_keras = [call for call in segment.local_calls if call.kind == "Activation"]
        in_port = [op for op in segment.local_operations if op.activation_number is not None]
        if len(in_keras) != 1 or len(in_port) != 1:
            continue
        layer = start.calls[-1]
        relu = in_port[0]
        call = in_keras[0]
        is_capped = get_activation(call) == _RELU6 and is_equivalent(call.input, layer.output)
        is_repaired = relu.activation_number in comparison.setup.repairs.replaced_activations
        if is_capped and relu.name == "relu" and not is_repaired:
            yield _Candidate(index, layer, relu)


def _scale_outputs(replayer: StepReplayer, layers: list[LayerCall]) -> StepReplayer:
    """Scale up the Keras outputs of `layers`, which replace the port's outputs in a replay."""
    calls = []
    for call in replayer.step.calls:
        if call in layers and call.output is not None and call.output.any():
            sizes = np.abs(call.output)
            call = replace(call, output=sizes * (_SCALED_MAXIMUM / sizes.max()))
        calls.append(call)
    return replace(replayer, step=replace(replayer.step, calls=calls))


def _add_caps(comparison: ForwardComparison, candidates: list[_Candidate]) -> Repairs:
    repairs = comparison.setup.repairs
    replaced = dict(repairs.replaced_activations)
    for candidate in candidates:
        assert candidate.relu.activation_number is not None
        replaced[candidate.relu.activation_number] = _RELU6
    return replace(
        repairs, replaced_activations=replaced, activation_count=comparison.activation_count
    )


def _has_effect(original: ForwardComparison, capped: ForwardComparison, index: int) -> bool:
    pairs = zip(_get_values(original, index), _get_values(capped, index), strict=False)
    return not all(is_equivalent(without, with_cap) for without, with_cap in pairs)


def _get_values(comparison: ForwardComparison, index: int) -> list[Array]:
    """Return the port's values at the end of segment `index`."""
    if index >= len(comparison.runs):
        return list(comparison.outputs.values())
    values = comparison.runs[index].input
    return [] if values is None else [values]


def _report_cap(candidate: _Candidate) -> Finding:
    location = candidate.relu.location
    evidence = {
        "keras": f"after {candidate.layer}",
        "torch": location.module,
        "shows at": "values above 6, which this step does not have",
    }
    code = _RELU6.format_torch_code()
    return causes.ACTIVATION.report(evidence, location, keras=_RELU6, torch="relu", code=code)
