"""Extract the plan of the real runs from the check of one training."""

from collections import ChainMap

from parity.checks.scripts.script_loop import ScriptLoop
from parity.checks.simulation.metric_matching import MetricVariant
from parity.checks.simulation.simulator import MetricOverrides
from parity.protocol.seeds import TrainingPlan


def create_plan(loop: ScriptLoop) -> TrainingPlan:
    settings = loop.keras.get_probes().callbacks.settings
    fit = loop.keras.fit
    variants = loop.metrics.get_variant_overrides(settings.monitor) if loop.metrics else {}
    overrides = loop.final_request.overrides.items()
    monitored = {key: item for key, item in overrides if item.metric == settings.monitor}
    scalars = _select_scalars(monitored, variants)
    exact_keys = {key for variant in variants if not variant.fault for key in variants[variant]}
    return TrainingPlan(
        monitor=settings.monitor,
        maximizes=settings.mode == "max",
        scalars=scalars,
        fit_shape=fit.shape,
        epoch_loop=loop.locator.get_location("epochs"),
        has_same_samples=fit.validation is None or loop.data.validates_on_keras_samples,
        torch_number=loop.script.number,
        has_same_metric=not exact_keys.isdisjoint(scalars),
    )


def _select_scalars(
    monitored: MetricOverrides, variants: dict[MetricVariant, MetricOverrides]
) -> MetricOverrides:
    """Return the `monitored` scalars in their true units, or else the closest of `variants`."""
    if monitored:
        units = ChainMap(*variants.values())  # A simulation may omit a scale.
        return {key: units.get(key, override) for key, override in monitored.items()}
    usable = [variant for variant in variants if not variant.is_last_batch]
    usable.sort(key=lambda variant: (bool(variant.fault), variant.unit != "plain"))
    return variants[usable[0]] if usable else {}
