"""The result of `parity.convert`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from parity.checks import causes
from parity.checks.findings import SCRIPT_TERMS
from parity.checks.scripts.report import ScriptReport
from parity.conversion.conversion import Unconverted
from parity.report.base import CheckReport
from parity.report.blocks import Block, Heading, Paragraph, format_count
from parity.report.figures import Figure
from parity.report.findings import ReportedFinding


@dataclass(frozen=True, repr=False, eq=False)
class ConversionReport(CheckReport):
    output: Path
    copies: Sequence[Path] = ()
    """The converted copies of the modules that the original imports."""
    unconverted: Sequence[Unconverted] = ()
    check: ScriptReport | None = None
    """The report of `parity.check` on the original and the port, if that ran."""
    notes: Sequence[str] = ()

    @property
    def findings(self) -> Sequence[ReportedFinding]:  # type: ignore[override]
        return (
            self.check.findings
            if self.check is not None
            else list(map(_report_statement, self.unconverted))
        )

    def format_headline(self) -> str:
        if self.check is not None:
            return self.check.format_headline()
        if self.unconverted:
            return f"{format_count(len(self.unconverted), 'statement')} could not be converted"
        return "the port was written, and not checked"

    def render_title(self) -> Heading:
        if self.check is None and not self.unconverted:
            return Heading(f"unchecked: {self.format_headline()}")
        return super().render_title()

    def render_body(self) -> Iterator[Block]:
        yield Paragraph(f"Wrote {', '.join(map(str, [self.output, *self.copies]))}.")
        yield from (Paragraph(note, "quiet") for note in self.notes)
        yield from self.check.render_body() if self.check is not None else ()

    def build_figures(self) -> Iterator[Figure]:
        return self.check.build_figures() if self.check is not None else iter(())

    def as_dict(self) -> dict[str, Any]:
        content = self.check.as_dict() if self.check is not None else super().as_dict()
        if self.check is None and not self.unconverted:
            content["verdict"] = None
        return content | {
            "output": str(self.output),
            "copies": list(map(str, self.copies)),
            "unconverted": [item._asdict() for item in self.unconverted],
        }


def _report_statement(item: Unconverted) -> ReportedFinding:
    finding = causes.UNCONVERTED.report(reason=item.reason).render(SCRIPT_TERMS)
    return replace(finding, file=item.file, line=item.line, cell=item.cell)
