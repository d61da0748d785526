"""Candidate faults for one port, of which a faulty pair injects exactly one.

Each builder registers its candidates next to the code that they affect. Registration consumes no
random numbers, so a seed gives the same Keras model with and without its fault.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    stage: str
    name: str
    late: bool

    def __str__(self):
        return f"{'late ' if self.late else ''}{self.stage} fault: {self.name}"


@dataclass(frozen=True)
class FaultCandidate:
    stage: str
    name: str
    set_active: Callable[[bool], None]
    early: bool = True
    late: bool = True


class FaultFlag:
    """A flag that is true while its fault is active."""

    def __init__(self):
        self.active = False

    def __bool__(self):
        return self.active


class FaultInjector:
    def __init__(self, steps_per_epoch):
        self.steps_per_epoch = steps_per_epoch
        self.steps = 0
        self.candidates = []
        self.late_candidate = None

    def register(self, stage, name, set_active):
        self.candidates.append(FaultCandidate(stage, name, set_active))

    def register_override(self, stage, name, owner, attribute, faulty_value):
        """Register a fault that sets `attribute` of `owner` to `faulty_value`."""
        correct_value = getattr(owner, attribute)
        self.register(
            stage,
            name,
            lambda active: setattr(owner, attribute, faulty_value if active else correct_value),
        )

    def register_setup_fault(self, stage, name, inject):
        """Register a fault that `inject` applies during setup. It cannot be a late fault."""
        self.candidates.append(FaultCandidate(stage, name, lambda _: inject(), late=False))

    def register_flag(self, stage, name, possible=True, early=True):
        """Register a fault if `possible`, and return the `FaultFlag` that the caller tests."""
        flag = FaultFlag()
        if possible:
            self.candidates.append(
                FaultCandidate(stage, name, lambda active: setattr(flag, "active", active), early)
            )
        return flag

    def unregister(self, *prefixes):
        """Remove the faults whose names start with `prefixes`, which a later layer may mask."""
        self.candidates = [
            candidate for candidate in self.candidates if not candidate.name.startswith(prefixes)
        ]

    def inject_random_fault(self, seed):
        """Inject and return one fault. Sample the stage first, so the layer count adds no bias."""
        rng, late = random.Random(f"fault {seed}"), seed % 2 == 1
        candidates = [
            candidate
            for candidate in self.candidates
            if (candidate.late if late else candidate.early)
        ]
        stages = sorted({candidate.stage for candidate in candidates})
        # Few models have the first two stages, and `forward` has the most fault kinds.
        upweighted_stages = [
            stage for stage in stages if stage in ("randomness", "statistics", "forward")
        ]
        stage = rng.choice(stages + upweighted_stages)
        name = rng.choice(
            sorted({candidate.name for candidate in candidates if candidate.stage == stage})
        )
        candidate = rng.choice(
            [
                candidate
                for candidate in candidates
                if (candidate.stage, candidate.name) == (stage, name)
            ]
        )
        if late:
            self.late_candidate = candidate
        else:
            candidate.set_active(True)
        return Fault(stage, name, late)

    def count_step(self):
        """Increment `steps`, and set the late fault active if `steps` exceeds `steps_per_epoch`."""
        self.steps += 1
        if self.late_candidate:
            self.late_candidate.set_active(self.steps > self.steps_per_epoch)
