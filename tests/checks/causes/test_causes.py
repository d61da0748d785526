"""Each cause is injected, reported, and resolved by applying its printed fix."""

import operator
import re

import pytest

from parity.checks import causes
from parity.checks.findings import FUNCTION_TERMS
from scripts.generate_tables import render_template
from tests.checks.causes import (  # noqa: F401  Importing them registers their cases.
    embedding_cases,
    layout_cases,
    loss_cases,
    model_cases,
    training_cases,
    weightless_cases,
)
from tests.checks.causes.fault_injection import CASES


def is_finding_of_cause(cause, finding):
    get_texts = operator.attrgetter("stage", "name", "cause", "fix")
    templates = get_texts(render_template(cause, FUNCTION_TERMS, "…"))
    patterns = (re.escape(template).replace("…", ".+") for template in templates)
    return all(map(re.fullmatch, patterns, get_texts(finding)))


@pytest.mark.parametrize("name", CASES)
def test_only_the_injected_cause_is_reported_and_its_fix_works(name):
    cause, case = CASES[name]
    report = case(None)
    unaccepted = [finding for finding in report.findings if not finding.accepted]
    assert [is_finding_of_cause(cause, finding) for finding in unaccepted] == [True], str(report)
    assert report.verdict == cause.verdict

    fixed = case(unaccepted[0])
    assert fixed.verdict == "same", str(fixed)


def test_every_cause_has_a_case():
    injected = {cause for cause, _ in CASES.values()}
    assert injected == {cause for cause in causes.CAUSES if not cause.is_script_only}
