"""The loop over time steps, for the recurrent options that torch's kernels lack.

The loop is one autograd node. Its backward pass computes the cell's derivatives and the weight's
gradient for all time steps at once, which leaves few operations for each step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

Activation = Callable[[Tensor], Tensor]
"""An elementwise function."""
State = tuple[Tensor, ...]
"""`(h, c)` for an LSTM, otherwise `(h,)`."""
_BackwardStep = Callable[[int, State], tuple[Tensor, State]]
"""Maps a time index and the gradients of the state after that step to the gradients of the step's
`gates` and of the state before it. The latter exclude the path through `weight_hh`."""


@dataclass(frozen=True)
class Cell:
    """The elementwise part of a time step."""

    activate: Activation
    activate_gate: Activation

    def run_step(self, gates: Sequence[Tensor], state: State) -> State:
        """Return the state that follows `state`, given the pre-activations `gates`."""
        raise NotImplementedError

    def create_backward_step(self, gates: State, before: State, after: State) -> _BackwardStep:
        """Differentiate all steps. Each tensor has the shape `(time, batch, hidden_size)`."""
        with torch.enable_grad():
            *gates_leaves, previous_h = leaves = _create_leaves(*gates, before[0])
            [h] = self.run_step(gates_leaves, (previous_h,))
        *slopes, h_slope = torch.autograd.grad(
            h, leaves, torch.ones_like(h), materialize_grads=True
        )
        gate_slopes, h_slopes = torch.stack(slopes, 1).unbind(), h_slope.unbind()
        return lambda time, gradients: (
            gate_slopes[time] * gradients[0],
            (h_slopes[time] * gradients[0],),
        )


class SimpleCell(Cell):
    def run_step(self, gates: Sequence[Tensor], state: State) -> State:
        return (self.activate(gates[0]),)


class GRUCell(Cell):
    def run_step(self, gates: Sequence[Tensor], state: State) -> State:
        reset, update, state_candidate, input_candidate = gates
        candidate = self.activate(
            input_candidate.addcmul(self.activate_gate(reset), state_candidate)
        )
        return (candidate.lerp(state[0], self.activate_gate(update)),)


class LSTMCell(Cell):
    def run_step(self, gates: Sequence[Tensor], state: State) -> State:
        input_gate, forget_gate, candidate, output_gate = self._activate_gates(gates)
        c = (forget_gate * state[1]).addcmul_(input_gate, candidate)
        return output_gate * self.activate(c), c

    def create_backward_step(self, gates: State, before: State, after: State) -> _BackwardStep:
        with torch.enable_grad():
            leaves = _create_leaves(*gates, after[1])
            activated = *self._activate_gates(leaves[:4]), self.activate(leaves[4])
        input_gate, forget_gate, candidate, output_gate, activated_c = activated
        # Each activated value is multiplied by this factor in `run_step`.
        factors = candidate, before[1], input_gate, activated_c, output_gate
        *slopes, c_slope = torch.autograd.grad(activated, leaves, factors)
        gate_slopes, c_slopes = torch.stack(slopes, 1).unbind(), c_slope.unbind()
        forget_gates = forget_gate.unbind()
        zeros = torch.zeros_like(c_slopes[0])

        def run_backward_step(time: int, gradients: State) -> tuple[Tensor, State]:
            h_gradient = gradients[0]
            c_gradient = gradients[1].addcmul(h_gradient, c_slopes[time])
            by_gate = torch.stack([c_gradient, c_gradient, c_gradient, h_gradient])
            return by_gate.mul_(gate_slopes[time]), (zeros, c_gradient * forget_gates[time])

        return run_backward_step

    def _activate_gates(self, gates: Sequence[Tensor]) -> State:
        gate = self.activate_gate
        return gate(gates[0]), gate(gates[1]), self.activate(gates[2]), gate(gates[3])


def run_loop(
    cell: Cell,
    inputs: Tensor,
    weight_hh: Tensor,
    state: State,
    state_masks: Tensor | None,
    step_mask: Tensor | None,
) -> tuple[Tensor, State]:
    """Return `h` after each step, of shape `(time, batch, hidden_size)`, and the last state.

    The loop computes in the dtype of `weight_hh`, also under autocast.

    Args:
        cell: the equations of a step.
        inputs: the part of the pre-activations that is independent of the state, of shape
            `(gates, time, batch, hidden_size)`.
        weight_hh: a `(hidden_size, hidden_size)` matrix for each of the first gates, by which `h`
            is multiplied on the right. The remaining gates are independent of the state.
        state: the initial state, whose tensors have the shape `(batch, hidden_size)`.
        state_masks: the dropout masks of `h`, for each matrix of `weight_hh` and each time step.
        step_mask: a boolean `(time, batch, 1)` tensor that is `False` where the state is kept.
    """
    inputs, *parts = (tensor.to(weight_hh.dtype) for tensor in (inputs, *state))
    function: Any = _Loop
    with torch.autocast(inputs.device.type, enabled=False):
        output, *last_state = function.apply(
            cell, state_masks, step_mask, inputs, weight_hh, *parts
        )
    return output, tuple(last_state)


class _Loop(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        cell: Cell,
        state_masks: Tensor | None,
        step_mask: Tensor | None,
        inputs: Tensor,
        weight_hh: Tensor,
        *state: Tensor,
    ) -> State:
        matrix_count = len(weight_hh)
        gates = inputs.transpose(0, 1).clone(memory_format=torch.contiguous_format)
        state_gates = gates[:, :matrix_count].unbind()
        step_gates = zip(*(gate.unbind() for gate in gates.unbind(1)), strict=True)
        matrices = weight_hh.contiguous()
        states = [state]
        for time, current_gates in enumerate(step_gates):
            h = state[0]
            h = h.expand(matrix_count, -1, -1) if state_masks is None else h * state_masks[:, time]
            state_gates[time].baddbmm_(h, matrices)
            next_state = cell.run_step(current_gates, state)
            state = next_state if step_mask is None else _select(step_mask[time], next_state, state)
            states.append(state)
        histories = [torch.stack(parts) for parts in zip(*states, strict=True)]
        ctx.cell = cell
        ctx.save_for_backward(state_masks, step_mask, gates, weight_hh, *histories)
        # The copies let the caller modify the results in place.
        return histories[0][1:].clone(), *(part.clone() for part in state)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor, *gradients: Tensor) -> Any:
        state_masks, step_mask, gates, weight_hh, *histories = ctx.saved_tensors
        matrix_count = len(weight_hh)
        before = tuple(history[:-1] for history in histories)
        after = tuple(history[1:] for history in histories)
        run_backward_step = ctx.cell.create_backward_step(gates.unbind(1), before, after)
        matrices = weight_hh.mT.contiguous()
        step_gradients = []
        for time, step_output_gradient in reversed(list(enumerate(output_gradient.unbind()))):
            gradients = gradients[0] + step_output_gradient, *gradients[1:]
            gate_gradients, earlier = run_backward_step(time, gradients)
            if step_mask is not None:
                gate_gradients = gate_gradients.where(step_mask[time], 0)
                earlier = _select(step_mask[time], earlier, gradients)
            h_gradients = gate_gradients[:matrix_count].bmm(matrices)
            if state_masks is not None:
                h_gradients *= state_masks[:, time]
            gradients = h_gradients.sum(0).add_(earlier[0]), *earlier[1:]
            step_gradients.append(gate_gradients)
        input_gradients = torch.stack(step_gradients[::-1], 1)
        h = before[0][None] if state_masks is None else before[0] * state_masks
        weight_gradient = h.flatten(1, 2).mT @ input_gradients[:matrix_count].flatten(1, 2)
        return None, None, None, input_gradients, weight_gradient, *gradients


def _create_leaves(*tensors: Tensor) -> list[Tensor]:
    return [tensor.detach().requires_grad_() for tensor in tensors]


def _select(condition: Tensor, if_true: State, if_false: State) -> State:
    return tuple(torch.where(condition, *parts) for parts in zip(if_true, if_false, strict=True))
