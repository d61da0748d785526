"""The `replay` and `replay_report` entry points."""

from typing import Any

from parity.core.errors import InputError
from parity.replays.logs import find_curve, read_log
from parity.replays.report import ReplayReport
from parity.replays.result import apply_rule
from parity.stopping.behaviours import get_behaviour
from parity.stopping.outcome import Outcome
from parity.stopping.rule import Rule
from parity.stopping.settings import DEFAULTS, Settings, expand_axes, validate_setting_names
from parity.stopping.traits import list_behaviours


def replay(
    values: Any, *, like: str | None = None, run: int | None = None, **settings: Any
) -> Outcome:
    """Return the outcome of early stopping with Keras's `settings` on the log `values`.

        parity.replay([0.59, 0.51, 0.54], patience=1, like="keras-2.10").stop_epoch  # 3

    Args:
        values: numbers, a Keras `History`, a dict of lists, or the path of a log.
        like: the release or library to reproduce.
        run: the 1-based run number, if the log contains several runs.
        settings: the arguments of Keras's `EarlyStopping`.
    """
    validate_setting_names(settings)
    rule = Rule(Settings(**settings), get_behaviour(like))
    curve = find_curve(read_log(values), rule.settings.monitor, run)
    return apply_rule(rule.behaviour.name, rule, curve, curve.get_metric_names()).outcome


def replay_report(values: Any, *, run: int | None = None, **axes: Any) -> ReplayReport:
    """Replay `values` for each combination of `axes`, and return a report with explanations.

    Args:
        values: numbers, a Keras `History`, a dict of lists, or the path of a log.
        run: the 1-based run number, if the log contains several runs.
        axes: the arguments of Keras's `EarlyStopping`, and `like`. Each may be a list, and `like`
            may be "all".
    """
    validate_setting_names(axes.keys() - {"like"})
    monitor = axes.get("monitor", DEFAULTS["monitor"])
    if not isinstance(monitor, str):
        raise InputError(f"monitor={monitor!r} is not a string. Pass one metric name.")
    requested = [row["like"] for row in expand_axes({"like": axes.get("like")})]
    includes_all = "all" in requested
    behaviours = [get_behaviour(name) for name in requested if name != "all"]
    labeled_behaviours = [(behaviour.name, behaviour) for behaviour in behaviours]
    if includes_all:
        labeled_behaviours += list_behaviours()

    curve = find_curve(read_log(values), monitor, run)
    rules = []
    rejections = {}
    for row in expand_axes(axes | {"like": labeled_behaviours}):
        label, behaviour = row.pop("like")
        settings = Settings(**row)
        try:
            rules.append((label, Rule(settings, behaviour)))
        except InputError as error:
            if not includes_all:
                raise
            first_sentence = str(error).partition(". ")[0].rstrip(".")
            rejections[label] = f"{first_sentence}, so it is left out."
    if not rules:
        raise InputError(rejections.popitem()[1])

    metrics = curve.get_metric_names()
    results = [apply_rule(label, rule, curve, metrics) for label, rule in rules]
    return ReplayReport(curve, results, rejections)
