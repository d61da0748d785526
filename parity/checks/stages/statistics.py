"""The `statistics` stage: compare batch normalization's running mean and variance."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from parity.checks import causes, tolerances
from parity.checks.context import CheckContext
from parity.checks.findings import Finding
from parity.checks.lockstep.records import KnownDifferences, Training
from parity.checks.matching.forward import ModuleRun
from parity.checks.results import Skipped, StageOutput
from parity.checks.stages.stage import Stage
from parity.core.arrays import Array
from parity.equivalents.layers.normalization import DEFAULT_FRACTIONS, uses_batch_statistics
from parity.protocol import probes
from parity.report.blocks import Cell


class _Estimate(NamedTuple):
    """A layer's parameters, inferred from its running statistics after one batch from zeros."""

    fraction: float
    """The weight of one batch in the statistics."""
    bias_factor: float
    """The ratio of the batch variance that the layer uses to the biased batch variance."""


def _evaluate_first_step(context: CheckContext, known: KnownDifferences) -> Iterator[StageOutput]:
    context.port.reset()
    for run in _list_normalizations(context):
        findings = list(_diagnose_run(context, run, {}))
        if findings or run.module.options["training"] != uses_batch_statistics(run.calls[0]):
            yield KnownDifferences(tensors=frozenset(_get_buffer_names(run)))
        yield from findings


def _evaluate_training(context: CheckContext, training: Training) -> Iterator[StageOutput]:
    if (forward := training.mismatches.get("forward")) and _list_normalizations(context):
        reason = f"the forward stage differs from step {forward.number} on"
        yield Skipped("statistics", reason, is_fallback=True)
    if not (mismatch := training.get_port_mismatch("statistics")):
        return
    mismatch.restore()
    for run in _list_normalizations(context):
        names = _get_buffer_names(run)
        if errors := [mismatch.errors[name] for name in names if name in mismatch.errors]:
            evidence = {**mismatch.when, **_describe_run(run), "relative gap": max(errors)}
            findings = list(_diagnose_run(context, run, mismatch.when))
            yield from findings or [causes.STATISTICS_UNKNOWN.report(evidence, run.location)]


def _list_normalizations(context: CheckContext) -> list[ModuleRun]:
    runs = (run for run in context.forward.comparison.runs if run.is_paired and not run.use)
    return [run for run in runs if "running_mean" in run.module.shapes]


def _get_buffer_names(run: ModuleRun) -> list[str]:
    return [run.module.get_tensor_name("running_mean"), run.module.get_tensor_name("running_var")]


def _describe_run(run: ModuleRun) -> dict[str, Cell]:
    return {"keras": str(run.calls[0]), "torch": str(run.module)}


def _diagnose_run(context: CheckContext, run: ModuleRun, when: dict[str, str]) -> Iterator[Finding]:
    """Yield findings for the statistics of `run.module`, run in isolation on four samples."""
    call = run.calls[0]
    statistics = context.keras.statistics.get(call.name)
    if statistics is None or run.input is None or not uses_batch_statistics(call):
        return
    channels = len(statistics[0])
    batch = probes.create_normalization_batch(channels)
    names = _get_buffer_names(run)
    context.port.write_tensors(dict.fromkeys(names, np.zeros(channels)))
    spatial = [1] * (run.input.ndim - 2)
    x = batch.reshape(*batch.shape, *spatial)
    if not context.port.run_module(run.module.name, x, {"training": True}):
        return  # It normalizes another axis. The training will show its statistics.
    after = context.port.read_tensors()
    keras = _estimate_parameters(batch, statistics)
    torch = _estimate_parameters(batch, [after[name] for name in names])

    evidence = {**when, **_describe_run(run)}
    if not math.isclose(torch.fraction, keras.fraction, rel_tol=tolerances.UPDATE):
        is_builtin = "eps" in run.module.options  # `torch_side`'s module has Keras's momentum.
        momentum = keras.fraction if is_builtin else call.config["momentum"]
        fields = {"keras": f"{keras.fraction:.4g}", "torch": f"{torch.fraction:.4g}"}
        cause = causes.BATCHNORM_MOMENTUM
        finding = cause.report(evidence, run.location, "", momentum=f"{momentum:.4g}", **fields)
        fractions = keras.fraction, torch.fraction
        is_default = bool(np.allclose(fractions, DEFAULT_FRACTIONS, tolerances.UPDATE))
        yield replace(finding, is_default=is_default).with_module(run.module.name)
    if not torch.fraction:
        return
    ratio = torch.bias_factor / keras.bias_factor
    factors = f"keras {keras.bias_factor:.4g}, torch {torch.bias_factor:.4g}, on four samples"
    evidence["bias factor"] = factors
    cause = causes.BATCHNORM_VARIANCE
    if math.isclose(ratio, 4 / 3, rel_tol=tolerances.UPDATE):
        code = _format_keras_module(run, channels)
        finding = cause.report(evidence, run.location, code, keras="biased", torch="unbiased")
        yield finding.with_module(run.module.name, is_replaced=True)
    elif math.isclose(ratio, 3 / 4, rel_tol=tolerances.UPDATE):
        code = _format_builtin_module(run, channels)
        finding = cause.report(evidence, run.location, code, keras="unbiased", torch="biased")
        yield finding.with_module(run.module.name, is_replaced=True)
    elif not math.isclose(ratio, 1, rel_tol=tolerances.UPDATE):
        yield causes.STATISTICS_UNKNOWN.report(evidence, run.location)


def _estimate_parameters(batch: Array, statistics: Sequence[Array]) -> _Estimate:
    mean, variance = statistics
    fraction = float(mean.sum() / batch.mean(0).sum())
    return _Estimate(fraction, float(variance.sum() / batch.var(0).sum()) / (fraction or 1))


def _format_keras_module(run: ModuleRun, channels: int) -> str:
    config = run.calls[0].config
    options = f"momentum={config['momentum']:g}, epsilon={config['epsilon']:g}"
    options += "".join(f", {name}=False" for name in ("center", "scale") if not config[name])
    return f"torch_side.BatchNormalization({channels}, {options})"


def _format_builtin_module(run: ModuleRun, channels: int) -> str:
    """Return code for torch's module, whose unbiased variance matches Keras 2's fused kernel."""
    assert run.input is not None
    config = run.calls[0].config
    options = f"eps={config['epsilon']:g}, momentum={1 - config['momentum']:.4g}"
    if not (config["center"] or config["scale"]):
        options += ", affine=False"
    return f"nn.BatchNorm{max(run.input.ndim - 2, 1)}d({channels}, {options})"


STAGE = Stage("statistics", _evaluate_first_step, _evaluate_training)
