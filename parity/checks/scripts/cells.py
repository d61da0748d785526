"""Convert a report's line numbers in notebooks to cells and lines within them."""

from dataclasses import replace
from typing import TypeVar

from parity.checks.scripts.report import BlockedOperation, ScriptReport
from parity.protocol.notebooks import get_source_line
from parity.report.findings import ReportedFinding

Located = TypeVar("Located", ReportedFinding, BlockedOperation)


def locate_in_cells(report: ScriptReport) -> ScriptReport:
    return replace(
        report,
        findings=[_locate_in_cell(finding) for finding in report.findings],
        blocked=[_locate_in_cell(operation) for operation in report.blocked],
        parts=[locate_in_cells(part) for part in report.parts],
    )


def _locate_in_cell(item: Located) -> Located:
    origin = get_source_line(item.file, item.line)
    return replace(item, cell=origin.cell, line=origin.line) if origin else item
