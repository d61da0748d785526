"""The result of `check_port`, `verify_port` and `copy_weights`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from parity.checks.findings import STAGE_NAMES
from parity.core.distances import compute_relative_error
from parity.protocol.trace import Logs
from parity.report.base import CheckReport
from parity.report.blocks import Block, Cell, Facts, Paragraph, format_count
from parity.report.figures import Curves, Figure, StepErrors
from parity.report.findings import ReportedFinding, get_worst_verdict, group_by_fix
from parity.stopping.outcome import Outcome
from parity.stopping.settings import Settings


@dataclass(frozen=True)
class TrainingHistory:
    """The per-epoch logs, learning rates and outcome of one framework's training."""

    history: list[Logs]
    outcome: Outcome
    rates: list[float]
    """The learning rate of each epoch's last step."""


@dataclass(frozen=True, repr=False, eq=False)
class PortReport(CheckReport):
    findings: Sequence[ReportedFinding]
    judged: Sequence[str]
    """The names of the stages, in evaluation order."""
    pairs: Mapping[str, str]
    """The name of the torch module that received each Keras layer's weights, by layer name."""
    unjudged: Mapping[str, str] = field(default_factory=dict)
    """The reason for each stage that a finding prevented from being fully compared."""
    unseen: Mapping[str, str] = field(default_factory=dict)
    """A description of each input that the check did not receive, by stage."""
    notes: Sequence[str] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    settings: Settings = field(default_factory=Settings)
    runs: Mapping[str, TrainingHistory] = field(default_factory=dict)
    """The "keras" and "torch" histories. The port's values are computed from Keras's weights."""
    steps: int = 0
    """The number of training steps that were compared."""
    gaps: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The relative error at each compared training step, by stage."""

    @property
    def keras(self) -> Outcome | None:
        return self.runs["keras"].outcome if self.runs else None

    @property
    def torch(self) -> Outcome | None:
        return self.runs["torch"].outcome if self.runs else None

    @property
    def curve_gap(self) -> float | None:
        """The largest relative error between Keras and the port in the monitored metric."""
        if not self.runs:
            return None
        pairs = zip(self._get_curve("keras"), self._get_curve("torch"), strict=False)
        return max(compute_relative_error(keras, torch) for keras, torch in pairs)

    @property
    def stages(self) -> dict[str, str]:
        """The verdict of each stage, or the reason that the stage has no verdict."""
        return {stage: self._get_verdict(stage) for stage in self.judged}

    def format_headline(self) -> str:
        failing = [finding for finding in self.findings if not finding.accepted]
        worst = [finding for finding in failing if finding.verdict == self.verdict]
        first = min(worst, key=lambda finding: finding.is_default, default=None)
        if first and first.is_default:
            names = ", ".join(dict.fromkeys(finding.name for finding in group_by_fix(worst)))
            return f"the port has torch's defaults where Keras's differ ({names})"
        if first and self.verdict == "different":
            return f"the port first differs at the {first.stage} stage ({first.name})"
        if first and self.verdict == "inconclusive":
            return f"the {first.stage} stage could not be compared ({first.name})"
        agreement = f"the port agrees with Keras {self._describe_extent()}"
        if accepted := len(self.findings) - len(failing):
            return f"{agreement}, apart from {format_count(accepted, 'accepted finding')}"
        return agreement

    def render_body(self) -> Iterator[Block]:
        if self.unseen:
            yield Paragraph(f"Not seen: {'; '.join(self.unseen.values())}.")
        facts: list[tuple[str, Cell]] = list(self.stages.items())
        if self.runs:
            facts.append(("Keras's training", str(self.keras)))
            facts.append((f"largest {self.settings.monitor} gap", self.curve_gap))
        yield Facts(facts)
        yield from (Paragraph(note, "quiet") for note in self.notes)

    def build_figures(self) -> Iterator[Figure]:
        if self.runs:
            curves = {side: self._get_curve(side) for side in self.runs}
            outcomes = {side: run.outcome for side, run in self.runs.items()}
            title = "Both curves, computed from Keras's weights"
            yield Curves(title, self.settings, curves, outcomes)
        if self.steps:
            title = "The relative gap at each step, starting from the same weights"
            yield StepErrors(title, self.gaps)

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {
            "stages": self.stages,
            "unseen": dict(self.unseen),
            "steps": self.steps,
            "pairs": dict(self.pairs),
            "settings": self.settings.as_dict(),
            "keras": self.keras and self.keras.as_dict(),
            "torch": self.torch and self.torch.as_dict(),
            "curve_gap": self.curve_gap,
            "notes": list(self.notes),
            "versions": dict(self.versions),
        }

    def _describe_extent(self) -> str:
        if not self.steps:
            return "at its first step" if "update" in self.judged else "in its forward pass"
        epochs = format_count(len(self.runs["torch"].history), "epoch") if self.runs else "epoch 1"
        return f"in {format_count(self.steps, 'step')} of {epochs}"

    def _get_curve(self, side: str) -> list[float | None]:
        return [logs.get(self.settings.monitor) for logs in self.runs[side].history]

    def _get_verdict(self, stage: str) -> str:
        findings = [finding for finding in self.findings if finding.stage == stage]
        if verdicts := [finding.verdict for finding in findings if not finding.accepted]:
            return get_worst_verdict(verdicts)
        if findings:
            return "accepted"
        if stage in self.unjudged:
            return f"not judged: {self.unjudged[stage]}"
        if stage in self.unseen:  # Updates are compared even if their scheduler is not seen.
            return "partly seen" if stage == "update" else "not seen"
        return "same"


def merge_findings(findings: Iterable[ReportedFinding]) -> list[ReportedFinding]:
    """Sort `findings` by stage, and merge the findings of one fault in several layers."""
    by_cause: dict[tuple[str, ...], ReportedFinding] = {}
    for finding in sorted(findings, key=lambda finding: STAGE_NAMES.index(finding.stage)):
        key = finding.stage, finding.name, finding.cause, finding.fix
        by_cause[key] = _merge_pair(by_cause[key], finding) if key in by_cause else finding
    return list(by_cause.values())


def _merge_pair(first: ReportedFinding, other: ReportedFinding) -> ReportedFinding:
    evidence = dict(first.evidence)
    location = other.evidence.get("torch") or other.evidence.get("keras")
    if location and location not in (evidence.get("torch"), evidence.get("keras")):
        earlier = evidence.get("also in")
        evidence["also in"] = f"{earlier}; {location}" if earlier else location
    lines = dict.fromkeys([*first.snippet.splitlines(), *other.snippet.splitlines()])
    return replace(
        first,
        evidence=evidence,
        snippet="\n".join(lines),
        is_default=first.is_default and other.is_default,
        fixed_by=first.fixed_by if first.fixed_by == other.fixed_by else None,
    )
