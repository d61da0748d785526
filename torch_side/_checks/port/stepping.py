"""Intercept `backward()` and `optimizer.step()`, and override their gradients or rates."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from parity.core.arrays import Array
from parity.core.patching import patched
from parity.protocol.keras_records import SparseRows
from parity.protocol.torch_records import Interrupt, StepOverrides, TorchStep
from parity.runner.script import get_current_location
from torch_side._checks.port.arrays import create_like, create_sparse_like, to_array, to_rows
from torch_side._checks.port.optimizers import get_learning_rates


class StepRecorder:
    """Records one `train_step` call in `self.step`, and applies `overrides` during the call."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        optimizer: Optimizer | None,
        overrides: StepOverrides,
        forward_only: bool,
        defers_hooks: bool,
    ) -> None:
        self.step = TorchStep()
        self._tensors = tensors
        self._optimizer = optimizer
        self._overrides = overrides
        self._forward_only = forward_only
        self._hooks: dict[str, dict[int, Any]] = {}  # Deferred until after the backward pass.
        for name, tensor in tensors.items():
            if defers_hooks and tensor._backward_hooks:
                self._hooks[name] = tensor._backward_hooks
        self._original_backward = torch.autograd.backward
        self._stale: dict[str, Tensor] = {}  # Gradients left over from the previous step.
        self._sparse: dict[str, Tensor] = {}  # The computed gradients that are sparse, as scaled.
        self._loss_scale = 1.0
        self._in_backward = False
        self._update_depth = 0
        self._during_update = ExitStack()

    @contextmanager
    def record_step(self) -> Iterator[None]:
        with self._during_update, ExitStack() as stack:
            stack.enter_context(patched(torch.autograd, backward=self._run_backward))
            stack.enter_context(self._intercept_scaler())
            if self._optimizer:
                stack.enter_context(self._optimizer.register_step_pre_hook(self._on_update_begin))
                stack.enter_context(self._optimizer.register_step_post_hook(self._on_update_end))
            yield

    def _intercept_scaler(self) -> AbstractContextManager[Any]:
        """Patch `GradScaler.scale` to record the loss scale, as gradients are compared unscaled."""
        original_scale = GradScaler.scale

        def scale(scaler: GradScaler, outputs: Any) -> Any:
            self._loss_scale = scaler.get_scale()
            return original_scale(scaler, outputs)

        return mock.patch.object(GradScaler, "scale", scale)

    def _run_backward(self, root: Any, *args: Any, **kwargs: Any) -> None:
        if self._forward_only:
            raise Interrupt
        if self._in_backward:
            self._original_backward(root, *args, **kwargs)
            return
        step = self.step
        if isinstance(root, Tensor) and root.numel() == 1:
            step.backward_value = (step.backward_value or 0.0) + root.item() / self._loss_scale
        for name, tensor in self._tensors.items():
            if tensor.grad is not None and not step.backward_calls:
                self._stale[name] = tensor.grad
            tensor.grad = None
        step.backward_calls += 1
        step.locations["backward"] = get_current_location()
        with patched(self, _in_backward=True), ExitStack() as stack:
            for hooks in self._hooks.values():
                stack.enter_context(mock.patch.dict(hooks, clear=True))
            self._original_backward(root, *args, **kwargs)
        with DisableTorchFunction():
            self._collect_gradients()

    def _collect_gradients(self) -> None:
        """Record the gradients, and set each `.grad` to its override plus any stale gradient."""
        step = self.step
        for name, tensor in self._tensors.items():
            if tensor.grad is not None:
                earlier = step.gradients.get(name)
                computed = to_array(tensor.grad)
                if self._loss_scale != 1:
                    computed = computed / self._loss_scale
                step.gradients[name] = computed if earlier is None else earlier + computed
                rows = self._sparse.pop(name, None)
                if tensor.grad.is_sparse and (earlier is None or rows is not None):
                    self._sparse[name] = tensor.grad if rows is None else rows + tensor.grad
        replaced = self._overrides.gradients(step.gradients) if self._overrides.gradients else {}
        for name, computed in step.gradients.items():
            if name in self._sparse and name not in replaced:
                gradient = self._sparse[name].detach().clone()
            else:
                gradient = self._create_gradient(name, replaced.get(name, computed))
            for hook in self._hooks.get(name, {}).values():
                changed = hook(gradient)
                gradient = gradient if changed is None else changed
            self._tensors[name].grad = gradient
        for name, stale in self._stale.items():
            tensor = self._tensors[name]
            if tensor.grad is None:
                tensor.grad = stale
            else:  # torch cannot add a dense tensor to a sparse one.
                tensor.grad = stale + tensor.grad if tensor.grad.is_sparse else tensor.grad + stale
            if norm := float(stale.to_dense().norm()):
                step.stale_gradient_norms[name] = norm

    def _create_gradient(self, name: str, values: Array) -> Tensor:
        """Return `values`, times the loss scale, in the layout of the computed gradient."""
        tensor = self._tensors[name]
        scale = self._loss_scale
        sparse = self._sparse.get(name)
        if sparse is not None and sparse.sparse_dim() == 1 and self._overrides.rows:
            rows = to_rows(sparse)
            unscaled = SparseRows(rows.indices, rows.values / scale)
            rows = self._overrides.rows(name, unscaled, values.reshape(len(values), -1))
            return create_sparse_like(tensor, SparseRows(rows.indices, rows.values * scale))
        gradient = create_like(tensor, values)
        if scale != 1:
            gradient *= scale
        return gradient if sparse is None else gradient.to_sparse(sparse.sparse_dim())

    def _on_update_begin(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._update_depth += 1
        if self._update_depth > 1:  # A subclass calls its parent's `step`.
            return
        step = self.step
        step.update_count += 1
        step.locations["step"] = get_current_location()
        has_closure = any(callable(argument) for argument in (*args[1:], *kwargs.values()))
        if not has_closure:
            if self._forward_only:
                raise Interrupt
            self._during_update.enter_context(DisableTorchFunction())
            if not step.backward_calls:  # The port computed them with `torch.autograd.grad`.
                self._collect_gradients()
            self._record_applied_gradients()
        groups = optimizer.param_groups
        port_rates = get_learning_rates(optimizer)
        step.rates = self._overrides.rates(port_rates) if self._overrides.rates else port_rates
        for group, port_rate, rate in zip(groups, port_rates, step.rates, strict=True):
            if rate != port_rate:
                self._during_update.callback(group.update, lr=group["lr"])
                group["lr"] = rate

    def _on_update_end(self, *_: Any) -> None:
        self._update_depth -= 1
        if not self._update_depth:
            self._during_update.close()
            if not self.step.applied_gradients:
                self._record_applied_gradients()

    def _record_applied_gradients(self) -> None:
        for name in self._sparse:
            grad = self._tensors[name].grad
            if grad is not None and grad.is_sparse and not grad.is_coalesced():
                self.step.uncoalesced.add(name)
        if not self._overrides.records_applied:
            return
        for name, tensor in self._tensors.items():
            if tensor.grad is not None:
                self.step.applied_gradients[name] = to_array(tensor.grad).copy()
