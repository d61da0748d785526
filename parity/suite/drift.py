"""Distinguish float64 rounding error that training amplifies from an implementation fault."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from parity.core.arrays import Array
from parity.protocol.trace import Trace, Weights
from parity.suite.differences import Difference, find_differences
from parity.suite.side_run import TOLERANCE, Retraining, State, Trainer

_TOLERANCE = TOLERANCE["float64"]
_MAX_PERTURBATIONS = 64
"""The maximum number of random one-ULP perturbations, most of which may grow more slowly than the
frameworks' rounding error. Correct code usually needs one or two; only a fault uses all."""


@dataclass(frozen=True)
class EpochwiseComparison:
    """The differences that remain when torch starts each epoch from Keras's state."""

    difference: Difference | None
    """The first difference that rounding does not explain."""
    sensitive: Difference | None
    """The first difference in an epoch that is sensitive to perturbation in both frameworks."""


def find_drift_epoch(first: Trace, second: Trace) -> int | None:
    """Return the first epoch whose logs or weights differ beyond the float64 tolerance."""
    differences = find_differences(_to_retraining(first), _to_retraining(second), _TOLERANCE)
    return differences[0].epoch if differences else None


def drifts_if_perturbed(
    trainer: Trainer,
    trace: Trace,
    by_epoch: int,
    reduce: Callable[[Weights], Weights] = lambda weights: weights,
) -> bool:
    """Return whether one-ULP perturbations make `trainer` diverge from `trace` by `by_epoch`.

    `reduce` converts weights to their representation in `trace`.
    """
    for seed in range(_MAX_PERTURBATIONS):
        history, states = trainer.retrain(by_epoch, perturb=_make_ulp_perturbation(seed))
        perturbed = Trace(history, [reduce(state["weights"]) for state in states])
        if find_drift_epoch(trace, perturbed) is not None:
            return True
    return False


def compare_epoch_by_epoch(keras: Trainer, torch: Trainer, epochs: int) -> EpochwiseComparison:
    keras_run = keras.retrain(epochs)
    _, keras_states = keras_run
    torch_run = torch.retrain(epochs, keras_states)
    torch_is_sensitive = _make_sensitivity_test(torch, torch_run, keras_states)
    # Require Keras to be sensitive too, or a fault that destabilizes torch would pass as rounding.
    keras_is_sensitive = _make_sensitivity_test(keras, keras_run, keras_states)

    sensitive = None
    for difference in find_differences(keras_run, torch_run, _TOLERANCE):
        if sensitive and difference.name == "learning_rate":
            continue  # ReduceLROnPlateau's state depends on logs that rounding changed.
        if not (torch_is_sensitive(difference.epoch) and keras_is_sensitive(difference.epoch)):
            return EpochwiseComparison(difference, sensitive)
        sensitive = sensitive or difference
    return EpochwiseComparison(None, sensitive)


def _make_sensitivity_test(
    trainer: Trainer, unperturbed: Retraining, states: Sequence[State]
) -> Callable[[int], bool]:
    """Return a lazy predicate for whether one-ULP perturbations alter an `unperturbed` epoch."""
    sensitive_epochs: set[int] = set()
    seeds = itertools.count()

    def is_sensitive(epoch: int) -> bool:
        for _ in range(_MAX_PERTURBATIONS):
            if epoch in sensitive_epochs:
                break
            # After one sensitive epoch, later epochs are likely to be queried too.
            epochs = len(states) if sensitive_epochs else epoch
            perturbed = trainer.retrain(epochs, states, _make_ulp_perturbation(next(seeds)))
            differences = find_differences(unperturbed, perturbed, _TOLERANCE)
            sensitive_epochs.update(difference.epoch for difference in differences)
        return epoch in sensitive_epochs

    return is_sensitive


def _make_ulp_perturbation(seed: int) -> Callable[[Array], Array]:
    """Return a function that moves each element up or down by one ULP, at random from `seed`."""
    random = np.random.RandomState(seed)
    return lambda array: np.nextafter(array, random.choice([-np.inf, np.inf], array.shape))


def _to_retraining(trace: Trace) -> Retraining:
    return trace.history, [{"weights": weights} for weights in trace.weights]
