"""The effect of each verdict on the report and the exit code."""

import json

import pytest

from parity.report.base import CheckReport
from parity.report.findings import ReportedFinding


class Check(CheckReport):
    def __init__(self, *findings):
        self.findings = findings

    def format_headline(self):
        return "a check"

    def render_body(self):
        return iter(())


def create_finding(verdict="different", **fields):
    return ReportedFinding("update", "epsilon", "A cause.", "A fix.", verdict=verdict, **fields)


@pytest.mark.parametrize(
    ("verdicts", "expected", "code"),
    [
        ([], "same", 0),
        (["rounding"], "rounding", 0),
        (["rounding", "inconclusive"], "inconclusive", 3),
        (["different", "inconclusive"], "different", 1),
    ],
)
def test_the_worst_finding_sets_verdict_and_exit_code(cli, monkeypatch, verdicts, expected, code):
    report = Check(*map(create_finding, verdicts))
    monkeypatch.setattr("parity.suite.run", lambda *_, **__: report)
    assert report.verdict == expected
    assert bool(report) == (code == 0)
    assert cli("run").code == code


def test_inconclusive_does_not_pass():
    report = Check(create_finding("inconclusive"))
    with pytest.raises(AssertionError, match="inconclusive: a check"):
        report.assert_passed()
    assert '<h1 class="inconclusive">' in report.to_html()


def test_an_accepted_finding_is_listed_and_hides_no_other():
    accepted = create_finding(accepted=True)
    assert Check(accepted).verdict == "same"
    assert "update: epsilon (accepted)" in str(Check(accepted))
    assert Check(accepted, create_finding()).verdict == "different"


def test_a_finding_reports_its_source_location():
    report = Check(create_finding(file="project/train.py", line=12))
    assert ["at", "train.py:12"] in [line.split() for line in str(report).splitlines()]
    [written] = json.loads(report.to_json())["findings"]
    assert (written["file"], written["line"]) == ("project/train.py", 12)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("two\nlines"), "RuntimeError: two lines"),
        (MemoryError(), "out of memory"),
        (EOFError(), "EOFError"),
        (BrokenPipeError(32, "Broken pipe"), "Broken pipe"),
    ],
)
def test_a_crash_is_one_line_and_exit_code_2(cli, monkeypatch, error, expected):
    def crash(*_, **__):
        raise error

    monkeypatch.setattr("parity.suite.run", crash)
    result = cli("run")
    assert result.code == 2
    [line] = result.err.splitlines()
    assert expected in line
