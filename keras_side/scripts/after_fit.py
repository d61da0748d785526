"""Record which weights the Keras script loads, evaluates and saves after `fit`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from parity.core.budget import Budget
from parity.core.heartbeat import heartbeat
from parity.core.patching import intercept_calls, patched
from parity.protocol.scripts import AfterFit, KerasWeights, get_stem
from parity.protocol.trace import Logs

_EVALUATION_METHODS = ("evaluate", "predict", "test_on_batch", "predict_on_batch", "__call__")
_BUDGET = 20_000
_BATCH_CALL_COST = 5
_DATASET_CALL_COST = 80
"""The cost of `evaluate` and `predict`, which create a data pipeline in each call."""


class AfterFitRecorder:
    """Records the use of weights after `fit`. Checkpoint loads are simulated: none was written."""

    def __init__(self, end_script: Callable[[Exception], None]) -> None:
        """Create a recorder that calls `end_script` when the model calls exceed `_BUDGET`."""
        self._end_script = end_script
        self._is_recording = False
        self._is_in_nested_call = False
        self._earlier_checkpoints: dict[Path, Any] = {}
        """The model of each checkpoint file of an earlier `fit`."""
        self.weights_from_files: list[Any] = []
        """The variables that the script loaded from files other than its checkpoints."""
        self._reset(None)

    def _reset(self, model: Any) -> None:
        self._budget = Budget(_BUDGET)
        self._model = model
        self._checkpoints: dict[str, KerasWeights] = {}
        self._weights_by_model: list[tuple[Any, KerasWeights]] = []
        self._loaded: KerasWeights | None = None
        self._evaluated: set[KerasWeights] = set()
        self._saved: dict[str, KerasWeights] = {}

    def start(self, keras: Any, model: Any, callbacks: Sequence[Any], last_logs: Logs) -> None:
        """Start recording the uses of `model`, just before the intercepted `fit` returns."""
        for name in _EVALUATION_METHODS if self._model is None else ():
            intercept_calls(keras.Model, name, self._evaluate)
        self._reset(model)
        self._is_recording = True
        self._weights_by_model.append((model, "final"))
        checkpoints = [c for c in callbacks if isinstance(c, keras.callbacks.ModelCheckpoint)]
        best_only_count = sum(bool(checkpoint.save_best_only) for checkpoint in checkpoints)
        for checkpoint in checkpoints:
            weights = _classify_checkpoint(checkpoint, best_only_count)
            self._checkpoints[str(checkpoint.filepath)] = weights
            if file := _create_placeholder_file(checkpoint, last_logs):
                self._earlier_checkpoints[file.resolve()] = model

    def finish(self, error: str | None, may_load_more: bool) -> AfterFit:
        self._is_recording = False
        return AfterFit(
            error,
            self._loaded,
            may_load_more=may_load_more and bool(self._checkpoints) and not self._loaded,
            evaluated=frozenset(() if error else self._evaluated),
            checkpoints={get_stem(path): weights for path, weights in self._checkpoints.items()},
            saved=self._saved,
        )

    def intercept_saving_api(self, saving_api: Any) -> None:
        intercept_calls(saving_api, "load_model", self._load_model)
        intercept_calls(saving_api, "load_weights", self._load_weights)
        intercept_calls(saving_api, "save_model", self._save)
        intercept_calls(saving_api, "save_weights", self._save)

    def _load_model(self, original: Any, filepath: Any, *args: Any, **options: Any) -> Any:
        weights = self._find_checkpoint_weights(filepath)
        source = self._model if weights else self._find_earlier_model(filepath)
        if source is None:
            model = original(filepath, *args, **options)
            self.weights_from_files += getattr(model, "weights", ())
            return model
        # A shallow copy shares the layers, but is distinguishable from the trained model.
        loaded = object.__new__(type(source))
        vars(loaded).update(vars(source))
        self._record_load(loaded, weights)
        return loaded

    def _load_weights(
        self, original: Any, model: Any, filepath: Any, *args: Any, **options: Any
    ) -> Any:
        weights = self._find_checkpoint_weights(filepath)
        source = self._model if weights else self._find_earlier_model(filepath)
        if source is None:
            return original(model, filepath, *args, **options)
        with suppress(ValueError):  # A model of another architecture keeps its weights.
            model.set_weights(source.get_weights())
        self._record_load(model, weights)
        return None

    def _evaluate(self, original: Any, model: Any, /, *args: Any, **options: Any) -> Any:
        if not self._is_recording:
            return original(model, *args, **options)
        if not self._is_in_nested_call:
            self._count_call(original.__name__)
        weights = self.find_model_weights(model)
        if weights and not options.get("training") and not self._is_in_nested_call:
            self._evaluated.add(weights)
        # A loaded model runs the trained model's functions, which call the trained model.
        with patched(self, _is_in_nested_call=True):
            return original(model, *args, **options)

    def _count_call(self, method: str) -> None:
        heartbeat.record_progress()
        is_dataset_call = method in ("evaluate", "predict")
        self._budget.spend(_DATASET_CALL_COST if is_dataset_call else _BATCH_CALL_COST)
        if self._budget.is_exhausted:
            self._end_script(RuntimeError("too many model calls for the check"))

    def _save(self, original: Any, model: Any, filepath: Any, *args: Any, **options: Any) -> Any:
        self._earlier_checkpoints.pop(Path(str(filepath)).resolve(), None)
        if self._is_recording and (weights := self.find_model_weights(model)):
            self._saved[get_stem(filepath)] = weights
        with patched(self, _is_in_nested_call=True):
            return original(model, filepath, *args, **options)

    def _record_load(self, model: Any, weights: KerasWeights | None) -> None:
        if weights:
            self._weights_by_model.append((model, weights))
            self._loaded = weights

    def _find_earlier_model(self, path: Any) -> Any:
        return self._earlier_checkpoints.get(Path(str(path)).resolve())

    def find_model_weights(self, model: Any) -> KerasWeights | None:
        assignments = reversed(self._weights_by_model)
        return next((weights for owner, weights in assignments if owner is model), None)

    def _find_checkpoint_weights(self, path: Any) -> KerasWeights | None:
        """Return the weights of checkpoint `path`, or `None`. `{epoch}` patterns match any path."""
        file = Path(str(path)).resolve()
        for name, weights in self._checkpoints.items():
            if Path(name).resolve() == file:
                return weights
        if get_stem(path) in self._saved:
            return None
        return next((weights for name, weights in self._checkpoints.items() if "{" in name), None)


def _classify_checkpoint(checkpoint: Any, best_only_count: int) -> KerasWeights:
    if checkpoint.save_freq != "epoch":
        return "unknown"
    if checkpoint.save_best_only:
        return "best" if best_only_count == 1 else "unknown"
    return "unknown" if "{" in str(checkpoint.filepath) else "last"


def _create_placeholder_file(checkpoint: Any, logs: Logs) -> Path | None:
    """Create an empty checkpoint file, since scripts test that it exists before loading it."""
    with suppress(KeyError, OSError):
        file = Path(str(checkpoint.filepath).format(epoch=1, batch=1, **logs))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        return file
    return None
