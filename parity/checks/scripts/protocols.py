"""The interfaces that `parity check` requires from the torch side."""

from collections.abc import Callable, Sequence
from typing import NoReturn, Protocol

from parity.checks.protocols import TorchPort
from parity.protocol.augmentation import ImageLoading
from parity.protocol.conditions import ConditionTraces
from parity.protocol.scripts import (
    CarriedState,
    FitShape,
    SampleCollection,
    ScriptEpoch,
    ScriptLocations,
    ScriptStep,
)
from parity.protocol.simulations import SimulationRequest, TorchSimulation
from parity.protocol.torch_records import ForwardObserver, SourceLocation
from parity.runner.runner import ScriptRunner
from parity.runner.script import ScriptError


class TracedScript(Protocol):
    """One training of a paused torch script. Methods may raise `UnsupportedScriptError`."""

    number: int
    location: SourceLocation
    carried: CarriedState | None
    microbatch_count: int
    late_error: ScriptError | None

    @property
    def port(self) -> TorchPort: ...

    @property
    def used_autocast(self) -> bool: ...

    def describe_image_loading(self) -> ImageLoading: ...

    def is_followed(self, fit: FitShape) -> bool: ...

    def collect_samples(
        self, budget: float, fit: FitShape, awaits_validation: bool
    ) -> SampleCollection: ...

    def simulate(self, request: SimulationRequest) -> TorchSimulation: ...

    def merge_microbatches(
        self, collection: SampleCollection, batch_size: int
    ) -> SampleCollection: ...

    def open_port(self, collection: SampleCollection, resets_optimizer: bool) -> ScriptStep: ...

    def get_locations(self) -> ScriptLocations: ...

    def get_conditions(self) -> ConditionTraces: ...

    def locate_site(self, site: int | str) -> SourceLocation | None: ...

    def shorten_epochs(self, steps: int | None, extra_indices: Sequence[int]) -> None: ...

    def shorten_validation(self, batches: int | None, extra_indices: Sequence[int]) -> None: ...

    def run_next_step(self) -> ScriptStep: ...

    def run_until_validation(self, observer: ForwardObserver) -> bool: ...

    def end_epoch(self, observer: ForwardObserver, in_eval_mode: bool) -> ScriptEpoch: ...

    def end_lockstep(self) -> None: ...

    def skip_training(self, fit: FitShape, is_cut_short: bool) -> "TracedScript | None": ...

    def finish_training(self, request: SimulationRequest) -> "TracedScript | None": ...

    def finish_script(self) -> SourceLocation | None: ...


class TorchScripts(Protocol):
    def get_versions(self) -> dict[str, str]: ...

    def run_script(
        self, runner: ScriptRunner, check: Callable[[Callable[[], TracedScript]], None]
    ) -> NoReturn: ...
