"""Compare the options of `torch_side`'s recurrent modules with those of their Keras layers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from parity.checks import causes
from parity.checks.findings import Finding
from parity.checks.matching.forward import ForwardComparison, ModuleRun
from parity.checks.matching.random_ops import find_mask_option, is_sampled_in_loop
from parity.equivalents.dropouts import RECURRENT_RATES
from parity.equivalents.layers.recurrent import (
    get_cell_activations,
    has_keras_options,
    uses_keras_2_fused_kernel,
)
from parity.protocol.keras_records import find_source_layer
from parity.protocol.torch_records import Repairs


def diagnose_recurrent_options(comparison: ForwardComparison) -> tuple[list[Finding], Repairs]:
    """Return a finding for each option that differs, and the repairs that correct them all."""
    findings: list[Finding] = []
    repairs = comparison.setup.repairs
    attributes = dict(repairs.attributes)
    for run in comparison.runs:
        if run.is_paired and has_keras_options(run.module):
            repaired = attributes.get(run.module.name, {})
            actual = {**run.module.options, **repaired}
            expected = _get_expected_options(comparison, run, actual)
            if faulty := {name: value for name, value in expected.items() if actual[name] != value}:
                findings += _report_options(run, faulty)
                attributes[run.module.name] = {**repaired, **faulty}
    return findings, replace(repairs, attributes=attributes)


def _get_expected_options(
    comparison: ForwardComparison, run: ModuleRun, actual: dict[str, Any]
) -> dict[str, Any]:
    call = run.calls[0]
    # An activation that `torch_side` has no name for is compared only through the outputs.
    expected: dict[str, Any] = {
        option: name for option, name in get_cell_activations(call).items() if name
    }
    if not call.training and not actual["training"]:
        return expected
    for option in RECURRENT_RATES:
        expected[option] = float(call.config[option]) if call.training else 0.0
    step = comparison.step
    masks = [op for op in step.draws if find_source_layer(step, op) is call]
    input_sites = {op.site for op in masks if find_mask_option(step, op) == "dropout"}
    external_sites = {pair.site for pair in comparison.random_ops.pairs if not pair.is_internal}
    if not actual["dropout"] and input_sites <= external_sites:  # The port drops the inputs itself.
        expected["dropout"] = 0.0
    if any(expected[option] for option in RECURRENT_RATES):
        has_loop_masks = any(is_sampled_in_loop(step, op) for op in masks)
        expected["dropout_per_step"] = has_loop_masks or uses_keras_2_fused_kernel(call)
        expected["training"] = True
    return expected


def _report_options(run: ModuleRun, faulty: dict[str, Any]) -> Iterator[Finding]:
    evidence = {"keras": str(run.calls[0]), "torch": str(run.module)}
    for option, expected in faulty.items():
        if option == "training":
            yield causes.RECURRENT_EVALUATION_MODE.report(evidence, run.location)
            continue
        cause = causes.RECURRENT_RATE if option in RECURRENT_RATES else causes.LAYER_OPTION
        values = {"keras": repr(expected), "torch": repr(run.module.options[option])}
        finding = cause.report(evidence, run.location, option=option, **values)
        yield finding.with_module(run.module.name)
