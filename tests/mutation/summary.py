"""Format the results of a mutation run, and compare them with the targets."""

import difflib
from collections import Counter

MIN_HARMLESS_PASS_PERCENT = 95


def list_selected(trials, group):
    return [trial for trial in trials if trial.group == group and trial.is_selected]


def list_wrong_verdicts(trials, group):
    """Return the selected trials of `group` that passed if harmful, or else did not pass."""
    selected = list_selected(trials, group)
    return [trial for trial in selected if trial.has_passed == (group == "harmful")]


def meets_targets(trials):
    harmless_count = len(list_selected(trials, "harmless"))
    pass_count = harmless_count - len(list_wrong_verdicts(trials, "harmless"))
    return (
        not list_wrong_verdicts(trials, "baseline")
        and not list_wrong_verdicts(trials, "harmful")
        and 100 * pass_count >= MIN_HARMLESS_PASS_PERCENT * harmless_count
    )


def format_diff(mutant):
    original = mutant.pair.read_source(mutant.side).splitlines()
    path = f"{mutant.pair.name}/train_{mutant.side}.py"
    lines = difflib.unified_diff(original, mutant.source.splitlines(), path, "mutant", lineterm="")
    return "\n".join(lines)


def _format_counts(trials):
    """Return the counts of verdicts and, in parentheses, of the effects of unselected trials."""
    verdicts = Counter(trial.verdict for trial in trials if trial.is_selected)
    effects = Counter(trial.effect for trial in trials if not trial.is_selected)
    checked, excluded = (
        ", ".join(f"{count} {name}" for name, count in counts.most_common())
        for counts in (verdicts, effects)
    )
    return (checked or "none checked") + (f" (excluded: {excluded})" if excluded else "")


def format_summary(trials):
    diffs, table, totals = [], [], []
    for group in ("baseline", "harmful", "harmless"):
        for trial in list_wrong_verdicts(trials, group):
            title = f"{group} {trial.mutant.operator} {trial.mutant.compute_digest()}"
            diffs += [f"{title}: {trial.verdict} [{trial.details}]", format_diff(trial.mutant), ""]
        members = [trial for trial in trials if trial.group == group]
        table.append(f"{group}: {_format_counts(members)}")
        for side, operator in sorted(
            {(item.mutant.side, item.mutant.operator) for item in members}
        ):
            rows = [t for t in members if (t.mutant.side, t.mutant.operator) == (side, operator)]
            table.append(f"  {side}  {operator:<24} {_format_counts(rows)}")
        selected = list_selected(trials, group)
        pass_count = sum(trial.has_passed for trial in selected)
        totals.append(f"{group}: {pass_count} of {len(selected)} passed")
    totals.append(f"The targets are {'met' if meets_targets(trials) else 'missed'}.")
    return "\n".join([*diffs, *table, "", *totals])
