"""What the checks of a script's earlier trainings tell the check of a later one."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from parity.checks.simulation.branch_coverage import iterate_branches
from parity.checks.simulation.learning_rates import SimulationPair
from parity.protocol.conditions import Branch, ConditionTraces
from parity.protocol.torch_records import SourceLocation
from parity.protocol.trace import Logs


@dataclass(frozen=True)
class VerifiedLoop:
    """An epoch loop that has passed on all curves, with branch coverage."""

    pairs: Sequence[SimulationPair]
    settled_branches: set[Branch]

    def is_repeated_by(self, pairs: Sequence[SimulationPair], lockstep: ConditionTraces) -> bool:
        """Return whether both scripts act on the curves of `pairs` as they did in this loop."""
        for pair in pairs:
            earlier = next((item for item in self.pairs if item.curve == pair.curve), None)
            if earlier is None or self._summarize(earlier) != self._summarize(pair):
                return False
        runs = lockstep, *(pair.torch.conditions for pair in pairs)
        return all(self.settled_branches.issuperset(iterate_branches(run)) for run in runs)

    def _summarize(self, pair: SimulationPair) -> object:
        _, keras, torch = pair
        # These branches were exempt because of their operands, which must be the same.
        distances = {
            branch: [
                item.distance for item in torch.conditions[branch.condition].approaches.values()
            ]
            for branch in iterate_branches(torch.conditions)
            if branch.opposite not in self.settled_branches
        }
        return (
            [rates.tolist() for rates in (*keras.rates, *torch.rates)],
            (keras.kept_epoch, keras.checkpoint_epoch, keras.side_effects),
            (torch.epochs, torch.end, torch.kept_epochs, torch.initial_weight_epochs),
            {file.epoch for file in torch.files.values()},
            distances,
        )


@dataclass
class EarlierTrainings:
    has_trained: bool = False
    """Whether the port has made real steps, whose weights and optimizer state can leak."""
    logs: list[Logs] = field(default_factory=list)
    """The real epochs' metrics, any of which a stopper may still hold as its best value."""
    loads_checkpoint: bool = False
    """Whether the Keras script loaded its best checkpoint after the latest training."""
    verified_loops: dict[Hashable, VerifiedLoop] = field(default_factory=dict)
    _compared: set[tuple[SourceLocation, SourceLocation]] = field(default_factory=set)

    def record_lockstep(self, fit: SourceLocation, step: SourceLocation) -> bool:
        """Return whether the lines `fit` and `step` have run in lockstep before."""
        is_repeat = (fit, step) in self._compared
        self._compared.add((fit, step))
        return is_repeat
