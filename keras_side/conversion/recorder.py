"""Run the script with one step for each `fit`, and record a `ScriptTrace`."""

import importlib
import inspect
import os
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_side.conversion.values import (
    ValueDescriber,
    describe_api,
    find_kind,
    find_namespace,
    resolve_dotted_name,
)
from keras_side.scripts.backend import select_tensorflow
from parity.core.errors import InputError
from parity.core.import_hooks import call_on_import
from parity.core.patching import intercept_calls
from parity.equivalents.observed import Site, Value
from parity.protocol.channel import Channel
from parity.protocol.messages import ProgressUpdate
from parity.protocol.script_trace import Binding, Compilation, ModelUse, ScriptTrace
from parity.protocol.scripts import Request
from parity.runner.observing import ExpressionObserver
from parity.runner.runner import ScriptRunner
from parity.runner.script import create_script_error, iterate_user_frames
from parity.runner.short_fit import fit_one_step
from parity.runner.worker import describe_failure

_METHODS = (
    "compile", "fit", "evaluate", "predict", "predict_on_batch", "save", "save_weights",
    "load_weights", "summary", "build",
)  # fmt: skip
_PREDICTED_ROW_COUNT = 32


def run_worker(request: Request, runner: ScriptRunner, supervisor: Channel, peer: Channel) -> None:
    """Send the `ScriptTrace` to `supervisor`, or a `Failure` if no `fit` succeeds."""
    select_tensorflow()
    recorder = _Recorder(runner, supervisor)
    for package in ("keras", "tf_keras"):
        call_on_import(package, recorder.intercept_keras)
    error = runner.run(recorder.observer.transform)
    failure = create_script_error(runner.script, error) if error else None
    if recorder.fit_count:
        supervisor.send(recorder.finish(failure.summary if failure else None))
    else:
        cause = f"{Path(runner.script.path).name} ended without calling fit on a Keras model."
        remedy = "Pass the script that trains, and its arguments with --keras-args."
        supervisor.send(describe_failure(failure or InputError(f"{cause} {remedy}")))
    threading.Event().wait()


class _VisibleModel(NamedTuple):
    """A model that `variable` holds when an object is created, with its state at that time."""

    variable: str
    model: Any
    optimizer: Any
    layer_count: int


class _Compiled(NamedTuple):
    arguments: dict[str, Any]
    site: Site | None


class _Recorder:
    def __init__(self, runner: ScriptRunner, supervisor: Channel) -> None:
        self.observer = ExpressionObserver(self._record_value)
        self.fit_count = 0
        self._runner = runner
        self._supervisor = supervisor
        self._trace = ScriptTrace()
        self._describer = ValueDescriber()
        self._is_in_keras = False
        self._is_foreign_load = False
        self._visible: dict[int, list[_VisibleModel]] = {}
        """The models that were in scope when each optimizer or callback was created."""
        self._owners: dict[int, list[tuple[Any, Any]]] = defaultdict(list)
        """The model and the optimizer of each use of an optimizer or a callback."""
        self._compiled: dict[int, tuple[Any, _Compiled]] = {}
        self._latest_compiled: dict[Site, Any] = {}
        self._target_shapes: dict[int, list[Any]] = {}
        self._pending: tuple[str, Any] | None = None
        """The method that has just returned, with its model, until its site is known."""

    def intercept_keras(self, keras: Any) -> None:
        self._trace.methods = {name: describe_api(getattr(keras.Model, name)) for name in _METHODS}
        for name in ("compile", "fit", "evaluate", "predict"):
            # Keras does not restore the `compile` of a model whose class overrides that.
            base = next(cls for cls in keras.Model.__mro__ if name in vars(cls))
            intercept_calls(base, name, self._create_interceptor(name))
        for owner, names, interceptor in (
            (keras.Model, ("save", "save_weights"), self._save_file),
            (keras.Model, ("load_weights",), self._load_file),
            (keras.models, ("save_model",), self._save_file),
            (keras.models, ("load_model",), self._load_file),
            (keras.saving, ("save_model",), self._save_file),
            (keras.saving, ("load_model",), self._load_file),
        ):
            for name in names:
                intercept_calls(owner, name, interceptor)

    def finish(self, error: str | None) -> ScriptTrace:
        trace, models = self._trace, _import_models()
        trace.error = error
        trace.release = importlib.import_module("keras_side.library").get_release()
        trace.files = list(dict.fromkeys(self.observer.files))
        trace.mask_dropping_layers = models.list_mask_dropping_layers()
        self._resolve_unobserved_names()
        for key, (value, origin) in self._describer.objects.items():
            kind = find_kind(type(value))
            if kind == "model":
                trace.models.append(models.describe_model(value, origin))
            elif kind == "layer" and (shapes := models.get_layer_shapes(value)):
                trace.layer_shapes.setdefault(origin, shapes)
            if key in self._owners:
                trace.bindings.setdefault(origin, []).append(self._find_binding(key))
        for model, _ in self._compiled.values():
            trace.compilations.append(self._describe_compilation(model))
        return trace

    def _record_value(self, site: Site, value: Any, is_call: bool) -> None:
        if is_call and self._is_foreign_load:
            self._is_foreign_load = False
            self._trace.foreign_loads.append(site)
        if is_call and self._pending:
            self._record_method_call(site, *self._pending)
        if is_call and self._describer.record_origin(value, site):
            self._record_creation(value, site)
        try:
            described = self._describer.describe(value)
        except Exception:  # An object may raise on any attribute.
            described = Value("other")
        values = self._trace.values.setdefault(site, [])
        if described in values:
            values.remove(described)
        values.append(described)

    def _record_creation(self, value: Any, site: Site) -> None:
        kind = find_kind(type(value))
        if kind in ("optimizer", "callback"):
            self._visible[id(value)] = _list_visible_models()
        elif kind == "model":
            shapes = _list_weight_shapes(value)
            equal = (v for v in _list_visible_models() if _list_weight_shapes(v.model) == shapes)
            self._trace.loaded_models[site] = next((item.variable for item in equal), None)

    def _record_method_call(self, site: Site, name: str, model: Any) -> None:
        self._pending = None
        _, compiled = self._compiled.get(id(model), (None, None))
        if name == "compile" and compiled:
            self._compiled[id(model)] = model, compiled._replace(site=site)
            self._latest_compiled[site] = model
            return
        record = _import_models().describe_model(model, self._describer.get_origin(model))
        compilation = compiled and self._describe_compilation(model)
        is_latest = bool(
            compiled and compiled.site and self._latest_compiled[compiled.site] is model
        )
        use = ModelUse(record, compilation, is_latest)
        self._trace.uses.setdefault(site, []).append(use)

    def _describe_compilation(self, model: Any) -> Compilation:
        models, get_origin = _import_models(), self._describer.get_origin
        record = models.describe_model(model, get_origin(model))
        arguments, site = self._compiled[id(model)][1]
        shapes = self._target_shapes.get(id(model), [])
        outputs = models.describe_supervision(record, arguments, shapes, get_origin)
        return Compilation(site, record, outputs)

    def _create_interceptor(self, name: str) -> Any:
        def call_method(original: Any, model: Any, /, *args: Any, **options: Any) -> Any:
            if self._is_in_keras or not _is_called_by_user():
                return original(model, *args, **options)
            call = inspect.signature(original).bind(model, *args, **options)
            self._trace.passes_dicts |= _has_dict(call.arguments)
            self._is_in_keras = True
            try:
                result = getattr(self, f"_run_{name}")(original, model, call)
            finally:
                self._is_in_keras = False
            self._pending = name, model
            return result

        return call_method

    def _save_file(self, original: Any, /, *args: Any, **options: Any) -> Any:
        self._trace.saved_paths.append(_get_path(original, args, options))
        return original(*args, **options)

    def _load_file(self, original: Any, /, *args: Any, **options: Any) -> Any:
        result = original(*args, **options)
        saved = map(os.path.realpath, self._trace.saved_paths)
        self._is_foreign_load = os.path.realpath(_get_path(original, args, options)) not in saved
        return result

    def _run_compile(self, original: Any, model: Any, call: inspect.BoundArguments) -> None:
        self._compiled[id(model)] = model, _Compiled(dict(call.arguments), None)
        self._owners[id(call.arguments.get("optimizer"))].append((model, None))
        # Tracing a graph costs more than one step, and would hide the user's functions.
        call.arguments.update(run_eagerly=True, jit_compile=False)
        original(*call.args, **call.kwargs)

    def _run_fit(self, original: Any, model: Any, call: inspect.BoundArguments) -> Any:
        self._runner.begin_training()
        self._supervisor.send(ProgressUpdate(f"one step of training {self.fit_count + 1}"))
        arguments = call.arguments
        history = fit_one_step(original, call)
        self.fit_count += 1
        self._runner.ignore_dependencies()
        if arguments.get("y") is not None:
            self._target_shapes[id(model)] = _list_target_shapes(arguments["y"], model)
        elif hasattr(arguments.get("x"), "image_data_generator"):
            self._target_shapes[id(model)] = _list_target_shapes(arguments["x"][0][1], model)
        elif hasattr(arguments.get("x"), "element_spec"):
            self._target_shapes[id(model)] = _list_shapes(_flatten(arguments["x"].element_spec)[-1])
        for callback in _flatten(arguments.get("callbacks") or []):
            self._owners[id(callback)].append((model, model.optimizer))
            if hasattr(callback, "monitor_op") and (site := self._describer.get_origin(callback)):
                self._trace.directions[site] = _find_direction(callback, history)
        return history

    def _run_evaluate(self, original: Any, model: Any, call: inspect.BoundArguments) -> Any:
        call.arguments.update(steps=1, verbose=0)
        if (y := call.arguments.get("y")) is not None:
            self._target_shapes.setdefault(id(model), _list_target_shapes(y, model))
        return original(*call.args, **call.kwargs)

    def _run_predict(self, original: Any, model: Any, call: inspect.BoundArguments) -> Any:
        """After a shortened training, predict the first rows of an array, and repeat the result."""
        x = call.arguments["x"]
        if not self.fit_count or not isinstance(x, np.ndarray) or len(x) <= _PREDICTED_ROW_COUNT:
            return original(*call.args, **call.kwargs)
        outputs = original(model, x[:_PREDICTED_ROW_COUNT], verbose=0)
        nest = importlib.import_module("tensorflow").nest
        return nest.map_structure(lambda rows: np.resize(rows, (len(x), *rows.shape[1:])), outputs)

    def _find_binding(self, key: int) -> Binding:
        owners = self._owners[key]
        for variable, model, optimizer, layer_count in self._visible.get(key, ()):
            if all(owner is model for owner, _ in owners) and layer_count == len(model.layers):
                is_compiled = all(used is optimizer for _, used in owners)
                return Binding(variable, is_compiled, len(owners))
        return Binding(None)

    def _resolve_unobserved_names(self) -> None:
        main_file = self._runner.script.path
        namespaces = {file: find_namespace(file, main_file) for file in self._trace.files}
        for site, parts in self.observer.dotted_names.items():
            if site not in self._trace.values:
                value = resolve_dotted_name(parts, namespaces[site.file])
                if (described := self._describer.describe(value)).kind in ("module", "api"):
                    self._trace.values[site] = [described]


def _import_models() -> Any:
    return importlib.import_module("keras_side.conversion.models")


def _is_called_by_user() -> bool:
    """Return whether the intercepted method was called by user code, and not by a library."""
    frame = inspect.currentframe()
    for _ in range(3):  # The interceptor, its wrapper and the caller.
        frame = frame and frame.f_back
    return frame is next(iterate_user_frames(), None)


def _get_path(function: Any, args: Any, options: Any) -> str:
    return str(inspect.signature(function).bind(*args, **options).arguments["filepath"])


def _has_dict(arguments: dict[str, Any]) -> bool:
    """Return whether a method got its inputs or targets by name."""
    validation = arguments.get("validation_data")
    items = validation if isinstance(validation, list | tuple) else ()
    return any(isinstance(item, dict) for item in (arguments.get("x"), arguments.get("y"), *items))


def _flatten(structure: Any) -> list[Any]:
    return list(importlib.import_module("tensorflow").nest.flatten(structure))


def _list_shapes(arrays: Any) -> list[tuple[int, ...]]:
    """Return the shapes, without the batch axis, of an array or of a list or dict of arrays."""
    items = list(arrays.values()) if isinstance(arrays, dict) else arrays
    items = items if isinstance(items, list | tuple) else [items]
    return [tuple(item.shape[1:]) for item in items[:100] if hasattr(item, "shape")]


def _list_target_shapes(y: Any, model: Any) -> list[tuple[int, ...]]:
    if isinstance(y, dict):
        outputs = _import_models().describe_model(model, None).outputs
        y = [y.get(output.name) for output in outputs]
    return _list_shapes(y)


def _list_weight_shapes(model: Any) -> list[tuple[int, ...]]:
    return [tuple(weight.shape) for weight in model.weights] if model.built else []


def _list_visible_models() -> list[_VisibleModel]:
    frame = next(iterate_user_frames())
    local_names = dict(frame.f_locals)
    attributes = getattr(local_names.get("self"), "__dict__", {})
    variables = local_names | {f"self.{name}": value for name, value in attributes.items()}
    unshadowed = frame.f_globals.keys() - {*variables, *frame.f_code.co_varnames}
    variables |= {name: value for name, value in frame.f_globals.items() if name in unshadowed}
    return [
        _VisibleModel(name, value, getattr(value, "optimizer", None), len(value.layers))
        for name, value in variables.items()
        if find_kind(type(value)) == "model"
    ]


def _find_direction(callback: Any, history: Any) -> str | None:
    if callback.monitor not in history.history or callback.monitor_op is None:
        return None
    return "min" if callback.monitor_op(-1e9, 1e9) else "max"
