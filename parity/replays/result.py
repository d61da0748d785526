"""The result of applying one stopping rule to one curve."""

import collections
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from parity.replays.logs import Curve
from parity.stopping.outcome import Outcome
from parity.stopping.rule import Rule, State
from parity.stopping.settings import Settings

_RECENT_EPOCHS = 2000


@dataclass(frozen=True)
class Result:
    like: str
    rule: Rule = field(repr=False)
    outcome: Outcome
    recent_start: State = field(repr=False)
    """The state before the last `_RECENT_EPOCHS` epochs, from which explanations are computed."""

    @property
    def settings(self) -> Settings:
        return self.rule.settings

    def get_transitions(self, curve: Curve) -> Iterator[tuple[State, State]]:
        """Return the (before, after) state pair of each epoch from `recent_start` to the stop."""
        values = curve.values[self.recent_start.epoch : self.outcome.stop_epoch]
        return itertools.pairwise(
            [self.recent_start, *self.rule.iterate_states(values, self.recent_start)]
        )


def apply_rule(like: str, rule: Rule, curve: Curve, metrics: list[str]) -> Result:
    states = collections.deque([rule.create_initial_state()], _RECENT_EPOCHS)
    states.extend(rule.iterate_states(curve.values))
    outcome = rule.get_outcome(states[-1])
    outcome = replace(outcome, kept_logs=curve.get_logs(outcome.kept_epoch, metrics))
    return Result(like, rule, outcome, recent_start=states[0])
