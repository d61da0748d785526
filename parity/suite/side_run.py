"""Run one problem in one framework.

The problem is trained once, and every setting is applied to that shared training. A sample of
settings is then confirmed by separate trainings, in which the stopper stops and restores the model.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Protocol

from parity.core.arrays import Array
from parity.core.digests import compute_digest, find_epoch_by_digest
from parity.core.distances import compute_max_error, compute_relative_error
from parity.protocol.problem import Dtype, Problem
from parity.protocol.trace import DirectFit, Logs, Trace, Weights
from parity.report.progress import Progress
from parity.stopping.outcome import Outcome
from parity.stopping.settings import Settings
from parity.suite import default_grid
from parity.suite.plan import Plan

TOLERANCE: dict[Dtype, float] = {"float64": 1e-6, "float32": 1e-4}
"""The maximum relative error at which values and weights count as equal."""

State = dict[str, Weights]
"""The training state between epochs: `weights`, `learning_rate`, and the optimizer's variables."""
Retraining = tuple[list[Logs], list[State]]
"""The logs and the state at the end of each epoch."""


class StopperGroup(Protocol):
    def step(self, logs: Logs) -> bool: ...
    def finish(self) -> list[Outcome]: ...


class Trainer(Protocol):
    def make_stoppers(self, settings: Sequence[Settings]) -> StopperGroup: ...
    def train(self, should_stop: Callable[[Logs], bool]) -> Trace: ...
    def train_directly(self, settings: Settings) -> DirectFit: ...
    def retrain(
        self,
        epochs: int,
        states: Sequence[State] = (),
        perturb: Callable[[Array], Array] | None = None,
    ) -> Retraining:
        """Train for `epochs` epochs without a stopper, and return each epoch's logs and state.

        After each epoch, the state is read and then replaced by that epoch's entry in `states`.
        `perturb` changes each trainable weight before each step.
        """


class TrainingSide(Protocol):
    def open_trainer(
        self, problem: Problem, dtype: Dtype, like: str
    ) -> AbstractContextManager[Trainer]: ...
    def get_versions(self) -> dict[str, str]: ...


class ReferenceSide(TrainingSide, Protocol):
    def get_release(self) -> str: ...


@dataclass
class SideRun:
    trace: Trace
    outcomes: dict[Settings, Outcome]
    direct: dict[Settings, str | None] = field(default_factory=dict)
    """Maps each separately trained setting to its mismatch with the shared training, or `None`."""

    @property
    def selection(self) -> tuple[list[Settings], list[Settings]]:
        """The settings of this run, and the subset that was also trained separately."""
        return list(self.outcomes), list(self.direct)


def run_side(
    side: TrainingSide,
    plan: Plan,
    like: str,
    progress: Progress,
    direct: Sequence[Settings] | None = None,
) -> SideRun:
    """Run `plan` on `side`. `direct` lists the settings to train separately (default: a sample)."""
    with side.open_trainer(plan.problem, plan.dtype, like) as trainer:
        if plan.settings:
            run = _train_until_all_stop(trainer, plan, progress)
        else:
            run = _train_and_derive_settings(trainer, plan, progress)
        if direct is None:
            direct = _sample_settings(run, plan.direct)
        for settings in direct:
            progress(f"a training of its own for {settings}")
            fit = trainer.train_directly(settings)
            digests = [compute_digest(weights) for weights in fit.trace.weights]
            kept_epoch = find_epoch_by_digest(
                compute_digest(fit.final_weights), digests, run.outcomes[settings].kept_epoch
            )
            outcome = replace(fit.outcome, kept_epoch=kept_epoch)
            run.direct[settings] = _find_mismatch(
                fit, outcome, run, settings, TOLERANCE[plan.dtype]
            )
            run.outcomes[settings] = outcome
    return run


def _train_until_all_stop(trainer: Trainer, plan: Plan, progress: Progress) -> SideRun:
    settings = list(dict.fromkeys(plan.settings))
    stoppers = trainer.make_stoppers(settings)
    trace = _train_with_progress(trainer, plan, progress, stoppers.step)
    return SideRun(trace, dict(zip(settings, stoppers.finish(), strict=True)))


def _train_and_derive_settings(trainer: Trainer, plan: Plan, progress: Progress) -> SideRun:
    trace = _train_with_progress(trainer, plan, progress, lambda logs: False)
    settings = default_grid.derive_settings(plan.problem, trace)
    stoppers = trainer.make_stoppers(settings)
    for logs in trace.history:
        stoppers.step(logs)
    return SideRun(trace, dict(zip(settings, stoppers.finish(), strict=True)))


def _train_with_progress(
    trainer: Trainer, plan: Plan, progress: Progress, should_stop: Callable[[Logs], bool]
) -> Trace:
    epochs = itertools.count(1)

    def end_epoch(logs: Logs) -> bool:
        progress(f"epoch {next(epochs)} of at most {plan.problem.epochs}")
        return should_stop(logs)

    return trainer.train(end_epoch)


def _sample_settings(run: SideRun, size: int) -> list[Settings]:
    """Return `size` settings of `run`, cycling: restored at a stop, at the limit, not restored."""
    restored_at_stop = []
    restored_at_limit = []
    not_restored = []
    # Sort by the most non-default arguments, and then by the earliest stop epoch.
    ordered = sorted(
        run.outcomes,
        key=lambda case: (-len(case.get_changed_names()), run.outcomes[case].stop_epoch),
    )
    for settings in ordered:
        outcome = run.outcomes[settings]
        if outcome.kept_epoch == outcome.stop_epoch:
            not_restored.append(settings)
        elif outcome.stopped_early:
            restored_at_stop.append(settings)
        else:
            restored_at_limit.append(settings)
    rounds = itertools.zip_longest(restored_at_stop, restored_at_limit, not_restored)
    interleaved = itertools.chain.from_iterable(rounds)
    return [settings for settings in interleaved if settings is not None][:size]


def _find_mismatch(
    fit: DirectFit, outcome: Outcome, run: SideRun, settings: Settings, tolerance: float
) -> str | None:
    """Describe how the separate training `fit` differs from the shared `run`, or return `None`."""
    shared = run.outcomes[settings]
    if outcome.decision != shared.decision or outcome.kept_epoch is None:
        return f"there it {outcome}, and on the shared training it {shared}"
    kept_epoch = outcome.kept_epoch
    if compute_max_error(fit.final_weights, run.trace.weights[kept_epoch - 1]) > tolerance:
        return f"its weights of epoch {kept_epoch} are not those of the shared training"
    for name, value in fit.evaluation.items():
        logged = fit.trace.history[kept_epoch - 1].get(name, value)
        if compute_relative_error(value, logged) > tolerance:
            return (
                f"the model that it left has {name} {value:.9g}, but epoch {kept_epoch} logged "
                f"{logged:.9g}"
            )
    return None
