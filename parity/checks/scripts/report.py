"""The result of `parity.check`."""

import linecache
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from parity.checks.findings import SCRIPT_TERMS, STAGE_NAMES, Finding
from parity.checks.lockstep.script import LockstepEnd
from parity.checks.report import PortReport
from parity.checks.seeds.comparison import SeedsReport
from parity.isolation.journal import Resource
from parity.protocol.notebooks import format_location
from parity.protocol.seeds import TrainingPlan
from parity.protocol.torch_records import SourceLocation
from parity.report.blocks import Block, Facts, Paragraph, format_count
from parity.report.figures import Figure
from parity.report.findings import ReportedFinding

_SHOWN_OPERATION_COUNT = 8
_OPERATION_DESCRIPTIONS: dict[Resource, str] = {
    "network": "network access ({})",
    "file": "a write to {}",
    "program": "the program `{}`",
    "process": "a signal to process {}",
}


@dataclass(frozen=True)
class BlockedOperation:
    """An operation that a script attempted and the check prevented."""

    resource: Resource
    target: str
    file: str
    line: int | None
    """The line number, or `None` for a library's thread or an already open connection."""
    cell: int | None = None

    @property
    def description(self) -> str:
        return _OPERATION_DESCRIPTIONS[self.resource].format(self.target)

    @property
    def location(self) -> str:
        return format_location(self.file, self.line, self.cell)


@dataclass(frozen=True)
class Extent:
    """The number of steps, epochs and simulated curves that were compared."""

    steps: int = 0
    epochs: int = 0
    shortened_to: int | None = None
    """The number of leading steps of each shortened epoch, or `None`."""
    validation_batches: int | None = None
    """The number of compared batches of each shortened validation, or `None`."""
    is_whole: bool = False
    curves: int = 0
    """The number of synthetic curves on which the stopper and the schedule ran."""
    rehearsed_epochs: int = 0
    total_steps: int | None = None
    """The step count of the training, up to the epoch limit unless `is_whole`. May be unknown."""
    ended_by: LockstepEnd = "check"

    def __str__(self) -> str:
        steps = format_count(self.steps, "step")
        if self.total_steps:
            bound = "" if self.is_whole else "at most "
            steps = f"{self.steps:,} of {bound}{format_count(self.total_steps, 'step')}"
        epochs = format_count(self.epochs, "shortened epoch" if self.shortened_to else "epoch")
        text = f"Compared {steps} in {epochs}"
        if self.validation_batches:
            text += f", with {self.validation_batches:,} batches of each validation"
        if self.ended_by == "divergence":
            text += ", until Keras's training diverged."
        elif not self.is_whole:
            text += ". Pass --full to compare every step."
        elif self.ended_by == "port":
            text += ", which is the port's whole training on Keras's weights."
        else:
            text += ", which is Keras's whole training on the port's batches."
        if self.curves:
            curves = format_count(self.curves, "made-up curve")
            text += f" Tried the learning-rate schedule and the stopper on {curves}"
            text += f" of up to {format_count(self.rehearsed_epochs, 'epoch')}."
        return text


@dataclass(frozen=True, repr=False, eq=False)
class ScriptReport(PortReport):
    extent: Extent = Extent()
    blocked: Sequence[BlockedOperation] = ()
    parts: Sequence["ScriptReport"] = ()
    """The reports that this one combines, if there are several trainings."""
    plan: TrainingPlan | None = None
    seeds: SeedsReport | None = None

    @property
    def trainings(self) -> Sequence["ScriptReport"]:
        """The report of each pair of trainings, in order."""
        return self.parts or [self]

    def format_headline(self) -> str:
        if not self:
            return super().format_headline()
        accepted = sum(finding.accepted for finding in self.findings)
        suffix = f", apart from {format_count(accepted, 'accepted finding')}" if accepted else ""
        return f"the port trains and stops as Keras does{suffix}"

    def render_body(self) -> Iterator[Block]:
        if self.parts:
            yield Facts(
                [(f"training {n}", part._summarize()) for n, part in enumerate(self.parts, 1)]
            )
        elif self.extent.steps:
            yield Paragraph(str(self.extent))
        if self.unseen:
            yield Paragraph(f"Not seen: {'; '.join(self.unseen.values())}.")
        yield Facts(list(self.stages.items()))
        if self.blocked:
            yield Paragraph(f"The check blocked {format_count(len(self.blocked), 'operation')}:")
            shown = self.blocked[:_SHOWN_OPERATION_COUNT]
            yield Facts([(operation.location, operation.description) for operation in shown])
        yield from (Paragraph(note, "quiet") for note in self.notes)

    def render_blocks(self) -> Iterator[Block]:
        yield from super().render_blocks()
        yield from self.seeds.render_blocks() if self.seeds else ()

    def build_figures(self) -> Iterator[Figure]:
        yield from super().build_figures()
        yield from self.seeds.build_figures() if self.seeds else ()

    def as_dict(self) -> dict[str, Any]:
        blocked = [vars(operation) for operation in self.blocked]
        added: dict[str, Any] = {"followed": vars(self.extent), "blocked": blocked}
        added["seeds"] = self.seeds and self.seeds.as_dict()
        trainings = [
            {key: part_dict[key] for key in ("verdict", "stages", "findings")}
            | {"followed": vars(part.extent)}
            for part in self.trainings
            for part_dict in [PortReport.as_dict(part)]
        ]
        return super().as_dict() | added | {"trainings": trainings}

    def _summarize(self) -> str:
        if self.extent.steps:
            return f"{self.verdict}. {self.extent}"
        names = ", ".join(dict.fromkeys(finding.name for finding in self.findings))
        return f"{self.verdict} ({names})" if names else self.verdict

    def _get_verdict(self, stage: str) -> str:
        if self.parts and not any(finding.stage == stage for finding in self.findings):
            verdicts = [part._get_verdict(stage) for part in self.parts]
            number = next((n for n, verdict in enumerate(verdicts, 1) if verdict != "same"), 1)
            is_partial = "same" in verdicts and verdicts[number - 1].startswith("not judged")
            return verdicts[number - 1] + f" (training {number})" * is_partial
        verdict = super()._get_verdict(stage)
        is_partly_seen = verdict == "not seen" and stage in ("data", "stopping")
        return "partly seen" if is_partly_seen else verdict


def create_script_report(report: PortReport, extent: Extent) -> ScriptReport:
    """Return `report` with `extent`, and with the source line of each finding."""
    findings = []
    for finding in report.findings:
        linecache.checkcache(finding.file)  # The user may have edited it since an earlier check.
        findings.append(replace(finding, source=SourceLocation(finding.file, finding.line).text))
    return ScriptReport(**vars(replace(report, findings=findings)), extent=extent)


def combine_reports(reports: Sequence[ScriptReport]) -> ScriptReport:
    """Return one report for the trainings in `reports`. A repeated finding is listed once.

    Its curves and settings are those of the first training that fails, or else of the last.
    """
    if len(reports) == 1:
        return reports[0]
    parts = [
        replace(report, findings=[replace(item, training=number) for item in report.findings])
        for number, report in enumerate(reports, 1)
    ]
    groups: dict[Hashable, list[ReportedFinding]] = {}
    for finding in (finding for part in parts for finding in part.findings):
        key = finding.stage, finding.name, finding.cause, finding.fix, finding.file, finding.line
        groups.setdefault((key, finding.snippet), []).append(finding)
    findings = []
    for first, *repeats in groups.values():
        numbers = ", ".join(str(finding.training) for finding in repeats)
        evidence = {"also in training": numbers} if repeats else {}
        findings.append(replace(first, evidence={**first.evidence, **evidence}))
    return replace(
        next((part for part in parts if not part), parts[-1]),
        findings=findings,
        unseen={key: text for part in parts for key, text in part.unseen.items()},
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        versions=parts[0].versions,
        steps=sum(part.steps for part in parts),
        parts=parts,
    )


def create_inconclusive_report(finding: Finding) -> ScriptReport:
    """Return an inconclusive report for `finding`. No stage ran, so `accept` does not apply."""
    skipped: dict[str, str] = dict.fromkeys(STAGE_NAMES, "the script cannot be followed")
    report = PortReport([finding.render(SCRIPT_TERMS)], STAGE_NAMES, {}, skipped)
    return create_script_report(report, Extent())
