"""Convert between a `SideRun` and a `RecordedProblem`."""

from dataclasses import replace

import numpy as np

from parity.core.errors import ParityError
from parity.protocol.trace import Trace, Weights
from parity.stopping.outcome import Outcome
from parity.suite.plan import Plan
from parity.suite.recordings.schema import Case, Epoch, RecordedProblem
from parity.suite.recordings.summaries import compute_fingerprint, compute_sketch
from parity.suite.side_run import SideRun


def to_recorded(plan: Plan, seed: int | None, run: SideRun) -> RecordedProblem:
    cases = []
    for settings, outcome in run.outcomes.items():
        if outcome.kept_epoch is None or run.direct.get(settings):
            raise ParityError(
                f"Nothing was recorded: Keras is not reproducible on {plan.problem.name!r} with "
                f"{settings}: {run.direct[settings]}. Record without these settings."
            )
        cases.append(
            Case(
                settings.get_changed_names(),
                outcome.stop_epoch,
                outcome.stopped_early,
                outcome.best_epoch,
                outcome.best_value,
                outcome.kept_epoch,
                settings in run.direct,
            )
        )
    epochs = [
        Epoch({name: float(value) for name, value in logs.items()}, list(compute_sketch(weights)))
        for logs, weights in zip(run.trace.history, run.trace.weights, strict=True)
    ]
    problem = plan.problem
    fingerprint = compute_fingerprint(problem)
    return RecordedProblem(
        problem.name, plan.is_built_in, seed, plan.dtype, fingerprint, epochs, cases
    )


def to_run(recorded: RecordedProblem) -> SideRun:
    run = SideRun(Trace(), {})
    for epoch in recorded.epochs:
        run.trace.history.append({name: float(value) for name, value in epoch.logs.items()})
        run.trace.weights.append([np.array([float(number) for number in epoch.weights])])
    for case in recorded.cases:
        settings = case.as_settings()
        best_value = None if case.best_value is None else float(case.best_value)
        run.outcomes[settings] = Outcome(
            case.stop_epoch, case.stopped_early, case.best_epoch, best_value, case.kept_epoch
        )
        if case.direct:
            run.direct[settings] = None
    return run


def sketch_run(run: SideRun) -> SideRun:
    """Return `run` with each epoch's weights reduced to their sketch, as in a recording."""
    weights = [sketch_weights(epoch_weights) for epoch_weights in run.trace.weights]
    return replace(run, trace=Trace(run.trace.history, weights))


def sketch_weights(weights: Weights) -> Weights:
    return [np.array(compute_sketch(weights))]
