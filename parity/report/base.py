"""The base classes of all reports."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from parity.core.files import FilePath, atomic_write
from parity.report.blocks import Block, Heading, Paragraph, format_count
from parity.report.figures import Figure
from parity.report.findings import ReportedFinding, Verdict, get_worst_verdict, group_by_fix

MAX_SHOWN_FINDINGS = 12
_DEFAULTS_INTRODUCTION = (
    Heading("Defaults that differ between Keras and torch"),
    Paragraph("These also change the training. Apply each fix, or accept it by name.", "quiet"),
)


class Report(ABC):
    """A result that renders as text, JSON, HTML and plots.

    Subclasses that are dataclasses pass `repr=False`, to inherit the short `__repr__`.
    """

    @abstractmethod
    def format_headline(self) -> str:
        """Return a one-sentence summary of the result."""

    @abstractmethod
    def render_body(self) -> Iterator[Block]:
        """Yield the blocks below the headline."""

    @abstractmethod
    def as_dict(self) -> dict[str, Any]:
        """Return the content of the JSON document."""

    def build_figures(self) -> Iterator[Figure]:
        """Yield the report's figures, starting with the main figure."""
        return iter(())

    def render_title(self) -> Heading:
        return Heading(self.format_headline())

    def render_blocks(self) -> Iterator[Block]:
        """Yield all blocks after the title."""
        return self.render_body()

    def to_json(self) -> str:
        from parity.report.jsontext import to_json

        return to_json(self.as_dict())

    def to_html(self) -> str:
        """Return a self-contained page that needs no network and no JavaScript."""
        from parity.report.page import to_html

        return to_html(
            self.render_title(), self.build_figures(), self.render_blocks(), whole_page=True
        )

    def save_html(self, path: FilePath) -> None:
        page = self.to_html()
        with atomic_write(path) as file:
            file.write(page.encode())

    def save_plot(self, path: FilePath) -> None:
        """Write the main figure as PNG or SVG, depending on the suffix of `path`."""
        from parity.report.plots import save_plot

        save_plot(next(self.build_figures(), None), path)

    def __str__(self) -> str:
        from parity.report.terminal import to_text

        return to_text([self.render_title(), *self.render_blocks()])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.render_title().text}>"

    def _repr_html_(self) -> str:
        from parity.report.page import to_html

        figures = itertools.islice(self.build_figures(), 2)
        return to_html(self.render_title(), figures, self.render_blocks(), whole_page=False)


class CheckReport(Report):
    """A report with a verdict. The report is truthy if the verdict is `same` or `rounding`."""

    findings: Sequence[ReportedFinding]
    """The findings of the check, earliest first."""

    @property
    def verdict(self) -> Verdict:
        return get_worst_verdict(
            finding.verdict for finding in self.findings if not finding.accepted
        )

    def __bool__(self) -> bool:
        return self.verdict in ("same", "rounding")

    def assert_passed(self) -> None:
        """Raise an `AssertionError` that holds the whole report, unless the check passed."""
        __tracebackhide__ = True
        if not self:
            raise AssertionError(str(self))

    def as_dict(self) -> dict[str, Any]:
        findings = [finding.as_dict() for finding in self.findings]
        return {"verdict": self.verdict, "findings": findings}

    def render_title(self) -> Heading:
        return Heading(f"{self.verdict}: {self.format_headline()}", self.verdict)

    def render_blocks(self) -> Iterator[Block]:
        yield from self.render_body()
        faults = [finding for finding in self.findings if not finding.is_default]
        defaults = group_by_fix([finding for finding in self.findings if finding.is_default])
        for index, finding in enumerate([*faults, *defaults][:MAX_SHOWN_FINDINGS]):
            if index == len(faults):
                yield from _DEFAULTS_INTRODUCTION
            yield from finding.render_blocks()
        if (hidden := len(faults) + len(defaults) - MAX_SHOWN_FINDINGS) > 0:
            yield Paragraph(f"The JSON report has {format_count(hidden, 'more finding')}.", "quiet")
