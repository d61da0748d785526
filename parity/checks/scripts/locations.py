"""Locate a finding in the torch script, if the finding's measurement has no location."""

import linecache
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from parity.checks import causes
from parity.checks.context import CheckContext
from parity.checks.findings import Finding
from parity.checks.scripts.trainer_fixes import adapt_fix
from parity.protocol.scripts import ScriptLocations
from parity.protocol.torch_records import SourceLocation

_LOSS_CAUSES = causes.BROADCAST, causes.MISSING_REGULARIZER, causes.VALIDATION_REGULARIZER
_RATE_CAUSES = causes.SCHEDULE, causes.SCRIPT_SCHEDULE, causes.PLATEAU, causes.OTHER_PLATEAU
_BY_CAUSE = {
    causes.SOFTMAX_TWICE: ("softmax", "loss call"),
    causes.SIGMOID_TWICE: ("sigmoid", "loss call"),
    causes.MICROBATCH_LOSS: ("backward",),
    causes.NO_UPDATE: ("step", "backward"),
    causes.BETWEEN_EPOCHS: ("epochs",),
    causes.MISSING_TRAIN: ("epochs", "forward"),
    **dict.fromkeys([causes.MISSING_ZERO_GRAD, causes.GRADIENT_SCALE], ("backward",)),
    **dict.fromkeys(_LOSS_CAUSES, ("loss call",)),
    **dict.fromkeys([causes.ACCUMULATION, causes.CONSTRAINT, causes.MISSING_CLIPPING], ("step",)),
    **dict.fromkeys([causes.CLIPPING, causes.CLIPPING_EXTRA], ("clipping", "step")),
    **dict.fromkeys(_RATE_CAUSES, ("scheduler", "rate", "optimizer")),
}
_BY_STAGE = {
    "initialization": ("model",),
    "weights": ("model",),
    "forward": ("forward",),
    "loss": ("loss", "backward"),
    "gradients": ("loss", "backward"),
    "update": ("optimizer", "step"),
    "stopping": ("stopper", "epochs"),
}
_REPEATED_ACTIVATIONS = {causes.SOFTMAX_TWICE: "softmax", causes.SIGMOID_TWICE: "sigmoid"}


@dataclass(frozen=True)
class ScriptLocator:
    records: ScriptLocations

    def get_location(self, *names: str) -> SourceLocation | None:
        """Return the location of the first of `names` that was recorded."""
        return next(filter(None, map(self.records.locations.get, names)), None)

    def locate_finding(self, finding: Finding, context: CheckContext) -> Finding:
        location = finding.location
        if finding.stage == "initialization" and location:
            location = self.records.initialized.get(location, location)
        elif finding.cause in (causes.GRADIENTS_UNKNOWN, causes.NO_GRADIENT):
            location = self.get_location("detach") or location
        names = *_BY_CAUSE.get(finding.cause, ()), *_BY_STAGE.get(finding.stage, ()), "forward"
        location = location or _locate_in_model(finding, context) or self.get_location(*names)
        if trainer := self.records.names.trainer:
            finding = adapt_fix(finding, trainer)
        return replace(finding, location=location if location and location.file else None)

    def locate_loader(self, size: int) -> SourceLocation | None:
        """Return the location of the loader with about `size` samples, or of the batch loop."""
        similar = [loader for loader in self.records.loaders if size / 2 < loader[1] < size * 2]
        nearest = min(similar, key=lambda loader: abs(loader[1] - size), default=None)
        return nearest[0] if nearest else self.get_location("batches")

    def locate_validation_data(
        self, callers: Sequence[SourceLocation], size: int, training: SourceLocation | None
    ) -> SourceLocation | None:
        """Return the location of the validation loader, or of the epoch loop's validation call."""
        for location, sample_count in reversed(self.records.loaders):
            if sample_count == size and location != training:
                return location
        file, line, _ = self.get_location("epochs") or SourceLocation(None, None)
        in_loop = (call for call in callers if call.file == file and (call.line or 0) > (line or 0))
        return min(in_loop, key=lambda call: call.line or 0, default=next(reversed(callers), None))

    def locate_split(self, size: int, training_size: int) -> SourceLocation | None:
        """Return the first line that created an array with `size` rows."""
        for location, _, shapes in self.records.arrays:
            if any(shape[0] == size for shape in shapes):
                return location
        return self.locate_loader(training_size)

    def locate_scaling(self, size: int, feature_count: int) -> SourceLocation | None:
        """Return the line of the last arithmetic on full input arrays, or of their creation."""
        created = scaled = None
        for location, is_arithmetic, shapes in self.records.arrays:
            if any(shape[0] >= size and math.prod(shape[1:]) == feature_count for shape in shapes):
                created = created or location
                if is_arithmetic or "transform" in location.text:
                    scaled = location
        return scaled or created or self.locate_loader(size)


def locate_metric_object(location: SourceLocation | None) -> SourceLocation | None:
    """Return the line that constructs the object whose `compute()` is called at `location`."""
    call = re.search(r"([\w.]+)\.compute\(\)", location.text) if location else None
    if not location or not call:
        return None
    assignment = re.compile(rf"\s*{re.escape(call[1])}\s*=\s*[\w.]+\(")
    earlier = linecache.getlines(location.file or "")[: location.line]
    lines = [number for number, text in enumerate(earlier, 1) if assignment.match(text)]
    return SourceLocation(location.file, lines[-1]) if lines else None


def _locate_in_model(finding: Finding, context: CheckContext) -> SourceLocation | None:
    comparison = context.forward.comparison
    if activation := _REPEATED_ACTIVATIONS.get(finding.cause):
        last = comparison.operations[-1:]
        return next((call.location for call in last if call.name == activation), None)
    if finding.tensors:
        return comparison.locations.get(finding.tensors[0].rpartition(".")[0])
    return None
