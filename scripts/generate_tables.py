"""Regenerate the tables in the docs (`make docs`). A test fails if they are out of date."""

import itertools
import re
import warnings
from pathlib import Path

import parity
from parity.checks.causes import CAUSES
from parity.checks.findings import FUNCTION_TERMS
from parity.conformance.faults import FAULTS
from parity.stopping import traits
from parity.stopping.behaviours import LIBRARIES, NEWEST_KERAS, RELEASES

DOCS = Path(__file__).parents[1] / "docs"
GENERATED_BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def format_sentences(parts):
    return " ".join(
        f"{part if part.startswith(('mode', 'min_')) else part[0].upper() + part[1:]}."
        for part in parts
    )


def render_releases():
    labels = [label for label, _ in traits.list_behaviours()]
    oldest_differences = [
        *traits.describe_differences(RELEASES[0], RELEASES[-1]).values(),
        *(f"it has no `{name}`" for name in RELEASES[0].lacks),
    ]
    rows = [[labels[0], f"Unlike {NEWEST_KERAS}: {format_sentences(oldest_differences)}"]]
    for label, (previous, row) in zip(labels[1:], itertools.pairwise(RELEASES), strict=False):
        added = [f"it gains `{name}`" for name in previous.lacks if name not in row.lacks]
        changes = [*added, *traits.describe_differences(row, previous).values()]
        rows.append([label, format_sentences(changes)])
    return format_table(["Releases", "What changed"], rows)


def render_libraries():
    from tests.helpers import peers

    rows = []
    for library in LIBRARIES:
        findings = parity.check_stopper(
            peers.LOOPS[library.name], peers.SUPPORTED_SETTINGS
        ).findings
        differing = (finding for finding in findings if finding.verdict == "different")
        for index, finding in enumerate(differing):
            evidence = finding.evidence
            rows.append(
                [
                    library.name * (not index),
                    f"`{finding.name}`",
                    evidence["curve"],
                    f"`{evidence['settings']}`",
                    evidence["keras"],
                    evidence["your loop"].partition("(")[0],
                ]
            )
    return format_table(["Library", "Finding", "Curve", "Settings", "Keras", "The library"], rows)


def render_assumptions():
    return format_table(
        ["Library", "`restore_best_weights` stands for"],
        [[library.name, library.assumes] for library in LIBRARIES],
    )


def render_faults():
    causes = {}
    for fault in FAULTS:
        causes.setdefault(fault.name, {})[fault.cause] = None
    return format_table(
        ["Name", "Cause"], [[f"`{name}`", " Or: ".join(texts)] for name, texts in causes.items()]
    )


def render_template(cause, terms, placeholder="…"):
    """Return a finding of `cause` that has `placeholder` for each of its parameters."""
    fields = re.findall(r"{(\w+)}", f"{{stage}} {cause.name} {cause.message} {cause.fix}")
    return cause.report(**dict.fromkeys(set(fields) - terms.keys(), placeholder)).render(terms)


def render_causes(verdicts, last_column, is_script_only=False):
    findings = [
        render_template(cause, FUNCTION_TERMS)
        for cause in CAUSES
        if cause.verdict in verdicts and cause.is_script_only == is_script_only
    ]
    rows = [[item.stage, f"`{item.name}`", item.cause, item.fix] for item in findings]
    return format_table(["Stage", "Name", "Cause", last_column], rows)


def render_differences():
    return render_causes(("different", "rounding"), "Fix")


def render_limits():
    return render_causes(("inconclusive",), "Workaround")


def render_script_differences():
    return render_causes(("different",), "Fix", is_script_only=True)


def render_script_limits():
    return render_causes(("inconclusive",), "Workaround", is_script_only=True)


RENDERERS = {
    "releases": render_releases,
    "libraries": render_libraries,
    "assumptions": render_assumptions,
    "mistakes": render_faults,
    "differences": render_differences,
    "limits": render_limits,
    "script_differences": render_script_differences,
    "script_limits": render_script_limits,
}
"""The renderer for each `<!-- generated: NAME -->` marker."""


def fill_generated_blocks(text):
    return GENERATED_BLOCK.sub(lambda match: match[1] + RENDERERS[match[2]]() + match[3], text)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for page in DOCS.glob("*.md"):
        page.write_text(fill_generated_blocks(page.read_text()))
