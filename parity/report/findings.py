"""The `Verdict` type, and the findings that determine a report's verdict."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from parity.protocol.notebooks import format_location
from parity.report.blocks import Block, Cell, Code, Facts, Heading

Verdict = Literal["same", "rounding", "inconclusive", "different"]

"""The result of a check. The values are in order of increasing severity."""


def get_worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=get_args(Verdict).index, default="same")


@dataclass(frozen=True)
class ReportedFinding:
    """One difference between the two implementations, or one comparison that could not be run."""

    stage: str
    """The stage that produced the finding, such as `forward` or `stopping`."""
    name: str
    """A stable label such as `patience-off-by-one`; `unknown` if no measurement names the cause."""
    cause: str
    fix: str
    evidence: Mapping[str, Cell] = field(default_factory=dict)
    """The measurements, with the values of both frameworks."""
    snippet: str = ""
    """A command or test that reproduces the finding, or the code that fixes it."""
    verdict: Verdict = "different"
    file: str | None = None
    """The path of the user's source file that contains `line`."""
    line: int | None = None
    accepted: bool = False
    """Whether the user accepted the finding, which is then listed but not in the verdict."""
    is_default: bool = field(default=False, kw_only=True)
    """Whether the difference is between the frameworks' defaults, and not in the user's code."""
    fixed_by: str | None = field(default=None, kw_only=True)
    """The name of another default's finding whose fix also removes this one."""
    source: str = ""
    """The source code at `file` and `line`."""
    training: int | None = None
    """The 1-based number of the training, if the scripts have several."""
    cell: int | None = None
    """The 1-based index of the cell that contains `line`, if `file` is a notebook."""

    def as_dict(self) -> dict[str, Any]:
        return {**vars(self), "evidence": dict(self.evidence)}

    def render_blocks(self) -> Iterator[Block]:
        if self.accepted:
            yield Heading(f"{self.stage}: {self.name} (accepted)")
        else:
            yield Heading(f"{self.stage}: {self.name}", self.verdict)
        yield Facts(list(self._iterate_facts()))
        if self.snippet:
            yield Code(self.snippet)

    def _iterate_facts(self) -> Iterator[tuple[str, Cell]]:
        if self.training is not None:
            yield "training", self.training
        if self.file is not None:
            yield "at", format_location(self.file, self.line, self.cell)
        if self.source:
            yield "line", self.source
        yield "cause", self.cause
        yield from self.evidence.items()
        yield "fix", self.fix


def group_by_fix(defaults: Sequence[ReportedFinding]) -> list[ReportedFinding]:
    """Return one of `defaults` for each fix. Its evidence lists the others that the fix removes."""
    groups = [finding for finding in defaults if not finding.fixed_by]
    for finding in filter(lambda finding: finding.fixed_by, defaults):
        keys = [(group.name, group.accepted) for group in groups]
        if (key := (finding.fixed_by, finding.accepted)) not in keys:
            groups.append(finding)
            continue
        group = groups[keys.index(key)]
        evidence = {**group.evidence, f"also {finding.name}": finding.cause}
        groups[keys.index(key)] = replace(group, evidence=evidence)
    return groups
