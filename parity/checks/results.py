"""The output types of a stage, and the immutable `CheckResult` that accumulates them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from parity.checks.findings import Cause, Finding, StageName
from parity.checks.lockstep.records import KnownDifferences, Training


class Skipped(NamedTuple):
    """A record that `stage` could not be fully compared because of a finding."""

    stage: StageName
    reason: str
    is_fallback: bool = False
    """Whether an earlier skip reason for `stage` takes precedence over `reason`."""


class Unseen(NamedTuple):
    """A part of the training that the check was not given."""

    subject: str
    description: str


class Note(NamedTuple):
    text: str


StageOutput = Finding | Skipped | Unseen | Note | KnownDifferences | Training


@dataclass(frozen=True)
class CheckResult:
    findings: tuple[Finding, ...] = ()
    skipped: Mapping[StageName, str] = field(default_factory=dict)
    unseen: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    known: KnownDifferences = field(default_factory=KnownDifferences)
    training: Training | None = None

    def add(self, *outputs: StageOutput) -> "CheckResult":
        """Return a copy that includes `outputs`. A `Training` replaces the previous one."""
        result = self
        for output in outputs:
            match output:
                case Finding():
                    result = replace(result, findings=(*result.findings, output))
                case Skipped(stage, reason, is_fallback):
                    if not (is_fallback and stage in result.skipped):
                        result = replace(result, skipped={**result.skipped, stage: reason})
                case Unseen(subject, description):
                    result = replace(result, unseen={**result.unseen, subject: description})
                case Note(text):
                    result = replace(result, notes=(*result.notes, text))
                case KnownDifferences():
                    result = replace(result, known=result.known | output)
                case Training():
                    result = replace(result, training=output)
        return result

    def with_findings(self, findings: Iterable[Finding]) -> "CheckResult":
        return replace(self, findings=tuple(findings))

    def has_cause(self, *causes: Cause) -> bool:
        return any(finding.cause in causes for finding in self.findings)

    def has_mismatch(self, stage: StageName) -> bool:
        """Return whether `stage` differed at a step of the training."""
        return self.training is not None and stage in self.training.mismatches
