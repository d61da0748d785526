"""Report the port's forward pass to a `ForwardObserver`, and apply its overrides."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from parity.core.arrays import Array, Shape
from parity.core.patching import patched
from parity.equivalents.activations import (
    ACTIVATIONS,
    KERAS_2_HARD_SIGMOID,
    TORCH_FUNCTIONS,
    Activation,
)
from parity.equivalents.descriptions import TorchModule
from parity.protocol.keras_records import Distribution
from parity.protocol.torch_records import (
    ForwardObserver,
    Operation,
    SharedRandomSample,
    SourceLocation,
    TorchRandomOp,
)
from parity.runner.script import get_current_location
from torch_side import modules
from torch_side._checks.port import random_ops
from torch_side._checks.port.arrays import assign_values, create_like, list_arrays, to_array
from torch_side._checks.port.calls import Args, FunctionCall, Kwargs, ModuleCall
from torch_side._checks.port.random_ops import run_random_op

_PROBABILITIES = ("sigmoid", "softmax")
_MASKING = ("masked_fill", "where", "_pack_padded_sequence")
_MASK_ARGUMENTS = ("attn_mask", "key_padding_mask")

Locator = Callable[[list[nn.Module]], SourceLocation]
"""Maps the stack of running modules to a line of the user's code."""


class ForwardTracer(TorchFunctionMode):
    """Traces `model`'s calls without module hooks, so the user's code can copy or save modules."""

    def __init__(
        self, model: nn.Module, locate: Locator = lambda _: get_current_location()
    ) -> None:
        super().__init__()
        self._locate_modules = locate
        self._model = model
        self._names = {
            module: name.replace("_orig_mod.", "") for name, module in model.named_modules()
        }
        self.descriptions = modules.describe_modules(model)
        self._thread_id = threading.get_ident()
        self._observer: ForwardObserver | None = None
        self._running_modules: list[nn.Module] = []
        self._activation_count = 0
        self._generator: torch.Generator | None = None
        self.ran_during_backward = False

    def install_hook(self) -> AbstractContextManager[Any]:
        original_call = nn.Module.__call__

        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            observer = self._observer
            if observer is None or module not in self._names:
                return original_call(module, *args, **kwargs)
            is_in_backward = torch._C._current_graph_task_id() != -1
            self.ran_during_backward |= is_in_backward
            if is_in_backward or threading.get_ident() != self._thread_id:
                return original_call(module, *args, **kwargs)
            self._running_modules.append(module)
            try:
                return self._run_module(observer, ModuleCall(module, args, kwargs, original_call))
            finally:
                self._running_modules.pop()

        return mock.patch.object(nn.Module, "__call__", call_module)

    @contextmanager
    def attach_observer(self, observer: ForwardObserver) -> Iterator[None]:
        self._observer = observer
        self._thread_id = threading.get_ident()
        self._activation_count = 0
        needs_functions = observer.needs_details or observer.needs_random_ops or observer.last_bit
        try:
            # The function mode slows down every operation.
            with (
                self if needs_functions or observer.repairs.replaced_activations else nullcontext()
            ):
                yield
        finally:
            self._observer = None

    def __torch_function__(
        self, function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        observer = self._observer
        name = getattr(function, "__name__", "").rstrip("_")
        if observer is None:
            return function(*args, **kwargs)
        if observer.needs_details and self._running_modules:
            self._report_masks_and_scores(observer, FunctionCall(name, function, args, kwargs))
        if name in random_ops.RANDOM_FUNCTIONS:
            self._generator = kwargs.get("generator")
            return run_random_op(self._request_sample, FunctionCall(name, function, args, kwargs))
        if name in TORCH_FUNCTIONS and args:
            return self._run_activation(observer, FunctionCall(name, function, args, kwargs))
        output = function(*args, **kwargs)
        resizes = name in ("pad", "interpolate", "pixel_shuffle") or "pool" in name
        if observer.needs_details and self._running_modules and args and resizes:
            before, after = to_array(args[0]), list_arrays(output)[0]
            observer.on_operation(Operation(name, self._locate_op(), before, None, after))
        return output

    def _report_masks_and_scores(self, observer: ForwardObserver, call: FunctionCall) -> None:
        has_mask = any(call.kwargs.get(name) is not None for name in _MASK_ARGUMENTS)
        if call.name in _MASKING or has_mask:
            observer.on_mask()
        if call.name == "scaled_dot_product_attention":
            scores = random_ops.compute_attention_scores(random_ops.bind_attention_arguments(call))
            observer.on_operation(Operation("softmax", self._locate_op(), to_array(scores)))

    def _run_activation(self, observer: ForwardObserver, call: FunctionCall) -> Any:
        repairs, x = observer.repairs, call.args[0]
        # The activations of a recurrent module are its options, and are compared as such.
        if self._running_modules and not isinstance(self._running_modules[-1], nn.RNNBase):
            index = self._activation_count
            if repairs.activation_count:  # The count restarts with each forward pass.
                index %= repairs.activation_count
            self._activation_count += 1
            if observer.needs_details:
                name = "relu6" if isinstance(self._running_modules[-1], nn.ReLU6) else call.name
                observer.on_operation(Operation(name, self._locate_op(), to_array(x), index))
            if index in repairs.replaced_activations:
                return _apply_activation(repairs.replaced_activations[index], x)
        output = call.run()
        if observer.last_bit and call.name in _PROBABILITIES:
            _move_last_bit(output.data, observer.last_bit)
        return output

    def _run_module(self, observer: ForwardObserver, call: ModuleCall) -> Any:
        module = call.module
        description = self.descriptions.get(module)
        if description is None:
            output = call.run()
        else:
            if observer.needs_details:  # The options may have changed since `__init__`.
                description = replace(description, options=modules.get_module_options(module))
                call = self._report_input(observer, description, call)
            with ExitStack() as stack:
                if attributes := observer.repairs.attributes.get(description.name):
                    stack.enter_context(patched(module, **attributes))
                if observer.needs_random_ops and random_ops.has_inner_dropout(module):
                    stack.enter_context(self._expose_inner_dropout(module, call.args))
                output = call.run()
            output = self._report_output(observer, description, output)
        if module is self._model and observer.needs_details:
            with DisableTorchFunction():
                observer.on_model_output(_index_outputs(output))
        return output

    def _report_input(
        self, observer: ForwardObserver, module: TorchModule, call: ModuleCall
    ) -> ModuleCall:
        with DisableTorchFunction():
            x = next(iter(list_arrays((*call.args, *call.kwargs.values())[:1])), None)
            replacement = observer.on_module_input(module, x, self._locate_line())
            if replacement is None or not call.args or not isinstance(call.args[0], Tensor):
                return call
            return call._replace(args=(create_like(call.args[0], replacement), *call.args[1:]))

    def _report_output(self, observer: ForwardObserver, module: TorchModule, output: Any) -> Any:
        with DisableTorchFunction():
            replacement = observer.on_module_output(module, list_arrays(output))
            if replacement is not None:
                assign_values(output[0] if isinstance(output, tuple) else output, replacement)
            if observer.needs_output_gradients and getattr(output, "requires_grad", False):
                output.register_hook(
                    lambda grad: observer.on_output_gradient(module, to_array(grad))
                )
            appended = observer.repairs.appended_activations.get(module.name)
            if appended and isinstance(output, Tensor):
                return _apply_activation(appended, output)
        return output

    def _expose_inner_dropout(self, module: Any, args: Args) -> Any:
        is_builtin = type(module).forward.__module__.startswith("torch.")
        if is_builtin and args and isinstance(args[0], Tensor):
            return patched(module, forward=partial(random_ops.run_layers_separately, module))
        self._request_sample("dropout", "other", (), None, None)
        return patched(module)

    def _request_sample(
        self,
        function: str,
        distribution: Distribution,
        shape: Shape,
        rate: float | None,
        input: Tensor | None,
    ) -> SharedRandomSample | None:
        assert self._observer
        values = None if input is None or not self._observer.needs_details else to_array(input)
        random_op = TorchRandomOp(function, distribution, shape, self._locate_op(), rate, values)
        if self._observer.needs_details:
            random_op = random_op._replace(generator_state=self._hash_generator_state())
        return self._observer.on_random_op(random_op)

    def _hash_generator_state(self) -> int:
        defaults = [torch.default_generator, *torch.cuda.default_generators]
        generators = [self._generator] if self._generator else defaults
        return hash(tuple(generator.get_state().numpy().tobytes() for generator in generators))

    def _locate_op(self) -> SourceLocation:
        module = self._running_modules[-1] if self._running_modules else self._model
        is_builtin = type(module).__module__.startswith("torch.")
        if not is_builtin or isinstance(module, nn.Sequential):
            return self._locate_line()
        text = f"{type(module).__name__}({module.extra_repr()})"
        return self._locate_line()._replace(module=f"{self._names[module] or 'model'} = {text}")

    def _locate_line(self) -> SourceLocation:
        return self._locate_modules(self._running_modules)


def _apply_activation(activation: Activation, x: Tensor) -> Tensor:
    if activation.name not in ACTIVATIONS:
        return x
    if activation == KERAS_2_HARD_SIGMOID:
        return (activation.slope * x + 0.5).clamp(0, 1)
    function = getattr(functional, ACTIVATIONS[activation.name].function)
    options: dict[str, float] = {}
    if activation.name.endswith("softmax"):
        options["dim"] = activation.axis
    elif activation.slope:
        options["negative_slope"] = activation.slope
    output: Tensor = function(x, **options)
    return output


def _move_last_bit(probabilities: Tensor, direction: int) -> None:
    """Shift `probabilities` by one ULP, but not to or from 0 or 1, where a log amplifies errors."""
    towards = 1.0 if direction > 0 else 0.0
    moved = probabilities.nextafter(torch.full_like(probabilities, towards))
    inside = (moved > 0) & (moved < 1) & (probabilities > 0) & (probabilities < 1)
    probabilities.copy_(moved.where(inside, probabilities))


def _index_outputs(output: Any) -> dict[str | int, Array]:
    if not isinstance(output, Mapping):
        return dict(enumerate(list_arrays(output)))
    views = {key: list_arrays(value) for key, value in output.items()}
    return {key: arrays[0] for key, arrays in views.items() if arrays}
