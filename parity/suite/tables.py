"""The tables of a run's report: a pair of rows for each setting, or a row for each problem."""

from collections.abc import Iterator, Sequence

from parity.report.blocks import Block, Cell, Paragraph, Table
from parity.report.findings import get_worst_verdict
from parity.stopping.outcome import Outcome
from parity.stopping.settings import Settings, get_varied_names
from parity.suite.comparison import Comparison, Result


def build_settings_table(results: Sequence[Result], labels: tuple[str, str]) -> Iterator[Block]:
    """Yield the constant arguments of `results`, then a table with a column per varied one."""
    names = get_varied_names([result.settings for result in results])
    first = results[0].settings
    constant = {
        name: value for name, value in first.get_changed_names().items() if name not in names
    }
    if constant:
        yield Paragraph(f"With {Settings(**constant)}:")
    rows: list[list[Cell]] = []
    for result in results:
        case = [result.problem, *(str(result.settings[name]) for name in names)]
        rows.append([*case, labels[0], *_format_outcome(result.keras), result.verdict])
        rows.append([*[""] * len(case), labels[1], *_format_outcome(result.torch), ""])
    best_value = "best value" if "monitor" in names else f"best {first.monitor}"
    outcome = ["last epoch", "best epoch", best_value, "weights kept"]
    yield Table(["problem", *names, "trained by", *outcome, "verdict"], rows)


def build_problems_table(comparisons: Sequence[Comparison]) -> Table:
    rows: list[list[Cell]] = []
    for comparison in comparisons:
        results = comparison.results
        stop_epochs = [result.keras.stop_epoch for result in results]
        rows.append(
            [
                comparison.problem,
                comparison.dtype,
                len(results),
                len({result.keras.decision for result in results}),
                f"{min(stop_epochs)} to {max(stop_epochs)}",
                f"{max(result.curve_gap for result in results):.1g}",
                get_worst_verdict(result.verdict for result in results),
            ]
        )
    columns = ["settings", "distinct outcomes", "last epochs", "relative curve gap", "verdict"]
    return Table(["problem", "dtype", *columns], rows)


def _format_outcome(outcome: Outcome) -> list[Cell]:
    last_epoch = str(outcome.stop_epoch)
    if not outcome.stopped_early:
        last_epoch += " (the limit)"
    kept = None if outcome.kept_epoch is None else f"epoch {outcome.kept_epoch}"
    return [last_epoch, outcome.best_epoch, outcome.best_value, kept]
