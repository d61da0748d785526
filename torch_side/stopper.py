"""A port of `keras.callbacks.EarlyStopping` for a custom training loop."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import TracebackType
from typing import Any, Literal, NamedTuple

from torch.distributed import ProcessGroup
from torch.nn import Module

from parity.core.errors import InputError
from parity.stopping.behaviours import get_behaviour
from parity.stopping.outcome import Outcome
from parity.stopping.rule import Rule, State
from parity.stopping.settings import Mode, Settings, validate_integer
from torch_side import frozen_base, saved_state
from torch_side.atomic import Guard
from torch_side.monitor import Logs, Monitor
from torch_side.ranks import TIMEOUT, Ranks, fingerprint_of
from torch_side.snapshot import Snapshot
from torch_side.weights import Modules, Weights, drop_lazy_weights


class _Progress(NamedTuple):
    """The state of a run. It is immutable, so a signal handler never sees a partial update."""

    state: State
    last_logs: Mapping[str, float] = {}
    saved_logs: Mapping[str, float] = {}
    """The metrics of the epoch that is in the snapshot."""
    kept_epoch: int | None = None
    """The epoch whose weights are currently in the model, or `None` if unknown."""
    kept_logs: Mapping[str, float] = {}


class EarlyStopping:
    """Stop a training loop at the same epoch as Keras, and end with the same epoch's weights.

        with EarlyStopping(model, patience=3, restore_best_weights=True) as stopper:
            for epoch in range(100):
                train_one_epoch()
                if stopper.step({"val_loss": validate()}):
                    break

    The arguments from `monitor` to `start_from_epoch` are Keras's. Unlike in Keras, a NaN never
    becomes the best value, and a monitor missing from the logs is an error.

    Args:
        model: a module, or a list or dict of modules, optionally compiled, DDP-wrapped or sharded.
        like: the Keras release or other library to emulate, including its bugs.
        validation_freq: the validation interval in epochs. Other epochs need no `monitor` value.
        snapshot_device: the device of the best weights. "cpu" saves GPU memory; "model" is faster.
        distributed: whether the ranks that train one model decide together, once
            `torch.distributed` is initialised. With a process group, all of its ranks do.
        timeout: seconds to wait for the other ranks.
    """

    def __init__(
        self,
        model: Modules | None = None,
        monitor: str = "val_loss",
        min_delta: float = 0.0,
        patience: int = 0,
        verbose: int = 0,
        mode: Mode = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = False,
        start_from_epoch: int = 0,
        *,
        like: str | None = None,
        validation_freq: int = 1,
        snapshot_device: Literal["cpu", "model"] = "cpu",
        distributed: "bool | ProcessGroup" = True,
        timeout: float = TIMEOUT,
    ) -> None:
        self.settings = Settings(
            monitor, min_delta, patience, mode, baseline, restore_best_weights, start_from_epoch
        )
        if restore_best_weights and model is None:
            raise InputError("restore_best_weights=True needs the model as the first argument.")
        if snapshot_device not in ("cpu", "model"):
            raise InputError(f"snapshot_device must be 'cpu' or 'model', not {snapshot_device!r}.")
        self.verbose = verbose
        self._rule = Rule(self.settings, get_behaviour(like))
        strict = self._rule.behaviour.missing_monitor == "error"
        self._weights = Weights(Module() if model is None else model)
        fingerprint = None if model is None else functools.partial(fingerprint_of, self._weights)
        self._ranks = Ranks(distributed, timeout, fingerprint)
        self._monitor = Monitor(monitor, validation_freq, self._ranks, strict)
        self._snapshot_on_cpu = snapshot_device == "cpu"
        self._snapshot = self._create_snapshot()
        self._guard = Guard()
        self._phase: Literal["new", "loaded", "running", "ended"] = "new"
        self._progress = _Progress(self._rule.create_initial_state())

    def begin(self) -> None:
        """Start a new run, or resume the run that `load_state_dict` loaded."""
        self._ranks.reset_members()
        if self._phase != "loaded":
            # With `like=`, some releases carry state over from the run before.
            previous = None if self._phase == "new" else self._progress.state
            with self._guard.acquire():
                self._progress = _Progress(self._rule.create_initial_state(previous))
                self._snapshot.clear()
        self._phase = "running"

    def epochs(self, limit: int) -> Iterator[int]:
        """Yield the remaining 1-based epoch numbers up to `limit`, until the run stops."""
        for epoch in range(self._progress.state.epoch + 1, limit + 1):
            if self.stopped:
                return
            yield epoch

    def step(
        self,
        logs: Logs | None,
        *,
        epoch: int | None = None,
        weight: float = 1.0,
        state_dict: Mapping[str, Any] | None = None,
    ) -> bool:
        """Record one epoch's `logs`, and return whether to stop.

        Args:
            logs: the epoch's metrics, or `None` for an epoch without validation.
            epoch: the 1-based epoch number. Required only if `step` is not called in every epoch.
            weight: in a distributed job, the sample count of this rank's `logs`.
            state_dict: the weights that were validated, if the model does not hold them now.
        """
        before = self._progress
        state = before.state
        if self._phase != "running":
            raise InputError(
                "step() was called outside a run. Use `with EarlyStopping(...) as stopper:`, or "
                "call begin() before the loop and finish() after it."
            )
        if state.stopped:
            return self._handle_step_after_stop()
        if epoch is not None:
            epoch = validate_integer(
                "epoch (counted from 1, and rising)", epoch, least=state.epoch + 1
            )
            state = state._replace(epoch=epoch - 1)

        value, metrics = self._monitor.read(logs, state.epoch + 1, weight)
        state = self._rule.step(state, value)
        progress = _Progress(state, metrics, before.saved_logs, state.epoch, metrics)
        if state_dict is not None and not self._weights.matches(state_dict):
            progress = progress._replace(kept_epoch=None, kept_logs={})
        if self.settings.restore_best_weights and state.saved_epoch == state.epoch:
            live = self._weights.read() if state_dict is None else state_dict
            progress = progress._replace(saved_logs=metrics)
            self._guard.run_atomically(functools.partial(self._save_snapshot, live, progress))
        else:
            self._progress = progress
        return state.stopped

    def finish(self) -> None:
        """End the run, and restore the best weights if `restore_best_weights` applies."""
        if self._phase != "running":
            raise InputError("finish() was called outside a run. Call begin() first.")
        self._phase = "ended"
        if self.stopped:
            self._print_if_verbose(f"Epoch {self._progress.state.epoch}: early stopping")
        if self.would_restore:
            self.restore()
            if len(self._ranks.members) > 1:
                self._weights.broadcast_buffers()

    def restore(self) -> None:
        """Load the best weights so far into the model. `__exit__` skips this after an exception."""
        with self._guard.acquire():
            self._require_snapshot()
            best = self._progress.state.saved_epoch
            self._print_if_verbose(
                f"Restoring model weights from the end of the best epoch: {best}."
            )
            self._guard.run_atomically(self._restore_snapshot)

    def note_loaded_model(self, saved: Mapping[str, Any] | None = None) -> None:
        """Update `outcome` after other weights have been loaded into the model.

        Args:
            saved: the `state_dict()` that was saved with the loaded weights, if any.
        """
        epoch, logs = _get_kept_epoch(saved) if saved else (None, {})
        self._progress = self._progress._replace(kept_epoch=epoch, kept_logs=logs)

    @property
    def best_weights(self) -> dict[str, Any]:
        """The best state dict of the unwrapped model: this rank's shards under `fully_shard`."""
        with self._guard.acquire():
            self._require_snapshot()
            return drop_lazy_weights(self._snapshot.export())

    @property
    def stopped(self) -> bool:
        return self._progress.state.stopped

    @property
    def would_restore(self) -> bool:
        """Whether `finish` would restore the best weights if the run ended now."""
        return self._rule.will_restore(self._progress.state)

    @property
    def outcome(self) -> Outcome:
        """The result so far. `kept_epoch` and `kept_logs` describe the model's current weights."""
        with self._guard.acquire():
            progress = self._progress
        outcome = self._rule.get_outcome(progress.state)
        return replace(outcome, kept_epoch=progress.kept_epoch, kept_logs=dict(progress.kept_logs))

    def state_dict(self) -> dict[str, Any]:
        """Return the state for resuming a run, loadable with `torch.load(weights_only=True)`."""
        with self._guard.acquire():
            progress = self._progress
            weights = self._snapshot.export()
        weights, frozen = frozen_base.drop_frozen(weights, self._weights)
        has_shards = bool(weights) and self._weights.has_local_shards
        packed = saved_state.pack(
            "EarlyStopping",
            self._get_arguments(),
            state=progress.state._asdict(),
            last_logs=_stringify_keys(progress.last_logs),
            saved_logs=_stringify_keys(progress.saved_logs),
            weights=weights,
            frozen=frozen,
            shard=self._ranks.describe_rank() if has_shards else None,
        )
        holds_last_epoch = progress.kept_epoch == (progress.state.epoch or None)
        if not holds_last_epoch:
            packed["kept"] = progress.kept_epoch, _stringify_keys(progress.kept_logs)
        return packed

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Resume from `saved`, a `state_dict()` result, before or inside the `with` block."""
        with saved_state.validate_state("EarlyStopping", self._get_arguments(), saved):
            state = State(**saved["state"])
            kept_epoch, kept_logs = _get_kept_epoch(saved)
            progress = _Progress(
                state, dict(saved["last_logs"]), dict(saved["saved_logs"]), kept_epoch, kept_logs
            )
            if saved["shard"] not in (None, self._ranks.describe_rank()):
                raise InputError(
                    f"This state holds the shards of {saved['shard']}, and this is "
                    f"{self._ranks.describe_rank()}. Save and load one state for each rank."
                )
            weights = None
            if self.settings.restore_best_weights and state.saved_epoch is not None:
                frozen = saved.get("frozen", {})
                weights = frozen_base.restore_frozen(saved["weights"], frozen, self._weights)
            self._guard.run_atomically(functools.partial(self._load_snapshot, weights, progress))
        if self._phase != "running":
            self._phase = "loaded"

    def __enter__(self) -> "EarlyStopping":
        self.begin()
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if error_type is not None:
            # As in Keras, nothing is restored, so the model still matches its optimizer.
            self._phase = "ended"
            self.note_loaded_model()
        elif self._phase == "running":
            self.finish()

    def _create_snapshot(self) -> Snapshot:
        return Snapshot(self._weights, self._snapshot_on_cpu)

    def _save_snapshot(self, live: Mapping[str, Any], progress: _Progress) -> None:
        self._snapshot.take(live)
        self._progress = progress

    def _load_snapshot(self, weights: Mapping[str, Any] | None, progress: _Progress) -> None:
        if weights is not None:
            self._snapshot.load(weights)
        self._progress = progress

    def _restore_snapshot(self) -> None:
        progress = self._progress
        self._snapshot.restore()
        best = progress.state.saved_epoch
        self._progress = progress._replace(kept_epoch=best, kept_logs=progress.saved_logs)

    def _handle_step_after_stop(self) -> bool:
        if self.would_restore:
            return True  # The restore undoes the extra training.
        raise InputError(
            f"This run stopped at epoch {self._progress.state.epoch}, but training continued. Exit "
            "the loop when step() returns True; after a resume, loop over stopper.epochs(limit)."
        )

    def _require_snapshot(self) -> None:
        if not self.settings.restore_best_weights:
            raise InputError("No weights were saved. Pass restore_best_weights=True.")
        if self._progress.state.saved_epoch is None:
            raise InputError(
                f"There are no weights to restore: under {self._rule.behaviour.name} behaviour, no "
                f"epoch up to {self._progress.state.epoch} was saved. Check baseline and "
                "start_from_epoch."
            )

    def _get_arguments(self) -> dict[str, Any]:
        return {
            **self.settings.as_dict(),
            "like": self._rule.behaviour.name.split()[0],
            "validation_freq": self._monitor.validation_freq,
        }

    def _print_if_verbose(self, text: str) -> None:
        if self.verbose and self._ranks.is_first():
            print(text)


def _stringify_keys(logs: Mapping[str, float]) -> dict[str, float]:
    """Return `logs` with `str` keys: `torch.load(weights_only=True)` rejects NumPy strings."""
    return {str(name): value for name, value in logs.items()}


def _get_kept_epoch(saved: Mapping[str, Any]) -> tuple[int | None, dict[str, float]]:
    """Return the epoch whose weights the model held when `saved` was created, and its metrics."""
    if saved.get("kept"):
        epoch, logs = saved["kept"]
        return epoch, dict(logs)
    return saved["state"]["epoch"] or None, dict(saved["last_logs"])
