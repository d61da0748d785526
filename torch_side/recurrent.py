"""Recurrent modules with Keras's activations, dropouts and masking.

torch's kernel runs whenever it implements the options. Otherwise `recurrent_loop` runs over the
time steps, on inputs that one matrix product has projected beforehand.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from parity.core.errors import InputError
from parity.equivalents.activations import ACTIVATIONS, KERAS_2_HARD_SIGMOID
from parity.equivalents.layers.recurrent import (
    CELL_ACTIVATIONS,
    KERAS_2_HARD_SIGMOID_NAME,
    format_arguments,
)
from torch_side.recurrent_loop import (
    Activation,
    Cell,
    GRUCell,
    LSTMCell,
    SimpleCell,
    State,
    run_loop,
)

_SATURATION = 1e4
"""A pre-activation at which a sigmoid is exactly 1, and which float16 can represent."""


class _Weights(NamedTuple):
    """The parameters of one direction, in the order of torch's kernels."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None


class _Recurrent(nn.RNNBase):
    activation: str
    recurrent_dropout: float
    _cell_class: type[Cell]
    _keras_gate_indices: tuple[int, ...]
    """For each of torch's gates, its index among Keras's gates."""
    _padding_signs: tuple[int, ...]
    """For each gate, the direction in which `_run_masked_kernel` saturates it at padded steps."""
    _state_count = 1
    _has_second_bias = False

    def _set_options(
        self,
        activations: dict[str, str | None],
        rates: dict[str, float],
        dropout_per_step: bool,
    ) -> None:
        for option, name in activations.items():
            if name not in (None, *CELL_ACTIVATIONS):
                names = ", ".join(CELL_ACTIVATIONS)
                raise InputError(f"{option} must be None or one of {names}. It is {name!r}.")
            setattr(self, option, CELL_ACTIVATIONS[name or "linear"])
        for option, rate in rates.items():
            if not 0 <= rate < 1:
                raise InputError(f"{option} must be at least 0 and below 1. It is {rate!r}.")
            setattr(self, option, float(rate))
        self.dropout_per_step = dropout_per_step
        for bias in self._list_unused_biases():
            bias.requires_grad_(False)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for bias in self._list_unused_biases():
            nn.init.zeros_(bias)

    def extra_repr(self) -> str:
        return format_arguments(self.input_size, self.hidden_size, vars(self))

    def forward(self, x: Tensor, hx: Any = None, mask: Tensor | None = None) -> tuple[Tensor, Any]:
        """Return the output at each time step and the last state, in the layouts of torch's class.

        Args:
            x: the inputs, of shape `(batch, time, input_size)`.
            hx: the initial state, in the layout of the last state. Defaults to zeros.
            mask: a boolean tensor of shape `(batch, time)`. A step where it is `False` keeps the
                state. Its output is zero if the module is bidirectional. Otherwise it repeats the
                previous output, which is zero before the first step.
        """
        self._check_arguments(x, mask)
        state = self._get_initial_state(x, hx)
        has_dropout = self.training and self.dropout > 0
        if mask is None and self._has_kernel() and not (has_dropout and self.bidirectional):
            if has_dropout:
                x = x * self._sample_input_mask(x)
            weights = [self._get_weights(index) for index in range(len(state[0]))]
            output, state = self._run_kernel(x, state, weights)
        else:
            output, state = self._run_directions(x, state, mask)
        return output, state if self._state_count > 1 else state[0]

    def _check_arguments(self, x: Tensor, mask: Tensor | None) -> None:
        if not isinstance(x, Tensor) or x.ndim != 3:
            actual = f"has shape {tuple(x.shape)}" if isinstance(x, Tensor) else "is not a tensor"
            raise InputError(
                f"x must be a tensor of shape (batch, time, input_size), and it {actual}. "
                "For padded sequences, pass mask=."
            )
        self.check_input(x, None)
        if mask is not None and (mask.dtype != torch.bool or mask.shape != x.shape[:2]):
            raise InputError(
                f"mask must have dtype torch.bool and shape {tuple(x.shape[:2])}. "
                f"It has dtype {mask.dtype} and shape {tuple(mask.shape)}."
            )

    def _get_initial_state(self, x: Tensor, hx: Any) -> State:
        shape = self.get_expected_hidden_size(x, None)
        if hx is None:
            return (x.new_zeros(shape),) * self._state_count
        state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
        shapes = [tuple(part.shape) for part in state]
        if shapes != [shape] * self._state_count:
            expected = "a pair (h, c) of tensors" if self._state_count > 1 else "a tensor"
            raise InputError(f"hx must be {expected} of shape {shape}. Its shapes are {shapes}.")
        return state

    def _list_unused_biases(self) -> list[Tensor]:
        if self._has_second_bias:
            return []
        return [bias for name, bias in self.named_parameters() if name.startswith("bias_hh")]

    def _get_weights(self, direction: int) -> _Weights:
        weights = _Weights(*(getattr(self, name) for name in self._all_weights[direction]))
        if weights.bias_hh is None or self._has_second_bias:
            return weights
        # `model.requires_grad_()` also unfreezes the second bias, which must stay untrained.
        return weights._replace(bias_hh=weights.bias_hh.detach())

    def _run_directions(self, x: Tensor, state: State, mask: Tensor | None) -> tuple[Tensor, State]:
        """Run each direction separately, with its own dropout masks."""
        if mask is not None:
            x = torch.where(mask[..., None], x, 0)
        outputs, states = [], []
        for direction in range(len(state[0])):
            initial_state = tuple(part[direction : direction + 1] for part in state)
            output, last_state = self._run_direction(x, initial_state, mask, direction)
            outputs.append(output)
            states.append(last_state)
        output = torch.cat(outputs, -1) if self.bidirectional else outputs[0]
        if mask is not None:
            has_output = mask if self.bidirectional else mask.cumsum(1) > 0
            output = torch.where(has_output[..., None], output, 0)
        return output, tuple(torch.cat(parts) for parts in zip(*states, strict=True))

    def _sample_input_mask(self, x: Tensor) -> Tensor:
        shape = x.shape if self.dropout_per_step else (x.shape[0], 1, x.shape[2])
        return functional.dropout(x.new_ones(shape), self.dropout)

    def _sample_gate_masks(self, x: Tensor, feature_count: int, rate: float) -> Tensor:
        """Return `(gates, time or 1, batch, feature_count)` masks for the time-first `x`."""
        ones = x.new_ones(len(x) if self.dropout_per_step else 1, x.shape[1], feature_count)
        masks = [functional.dropout(ones, rate) for _ in self._keras_gate_indices]
        return torch.stack([masks[index] for index in self._keras_gate_indices])

    def _has_kernel(self) -> bool:
        return self._get_kernel() is not None and not (self.training and self.recurrent_dropout)

    def _run_kernel(
        self, x: Tensor, state: State, directions: Sequence[_Weights]
    ) -> tuple[Tensor, State]:
        kernel = self._get_kernel()
        assert kernel
        weights = [weight for part in directions for weight in part if weight is not None]
        hx = state if self._state_count > 1 else state[0]
        is_bidirectional = len(directions) == 2
        # The constants are `num_layers`, the dropout between layers, and `batch_first`.
        output, *last_state = kernel(
            x, hx, weights, self.bias, 1, 0.0, self.training, is_bidirectional, True
        )
        return output, tuple(last_state)

    def _run_direction(
        self, x: Tensor, state: State, mask: Tensor | None, direction: int
    ) -> tuple[Tensor, State]:
        if self.training and self.dropout and not self.recurrent_dropout:
            x = x * self._sample_input_mask(x)
        if direction:
            x, mask = x.flip(1), None if mask is None else mask.flip(1)
        weights = self._get_weights(direction)
        if not self._has_kernel():
            output, state = self._run_loop(x, state, weights, mask)
        elif mask is None:
            output, state = self._run_kernel(x, state, [weights])
        else:
            output, state = self._run_masked_kernel(x, state, weights, mask)
        return output.flip(1) if direction else output, state

    def _run_masked_kernel(
        self, x: Tensor, state: State, weights: _Weights, mask: Tensor
    ) -> tuple[Tensor, State]:
        """Move the masked steps to the end, run the kernel, and select each step's output.

        An additional input feature marks those steps and saturates the gates there, so that an
        LSTM keeps `c` and a ReLU cannot overflow. On a CPU, this is faster than a `PackedSequence`.
        """
        is_padding, order = (~mask).sort(dim=1, stable=True)
        x = torch.cat([_select_steps(x, order), is_padding[..., None].to(x.dtype)], -1)
        signs = weights.weight_ih.new_tensor(self._padding_signs)
        column = _SATURATION * signs.repeat_interleave(self.hidden_size)[:, None]
        weights = weights._replace(weight_ih=torch.cat([weights.weight_ih, column], 1))
        output, last_state = self._run_kernel(x, state, [weights])
        step_counts = mask.cumsum(1)
        output = _select_steps(output, (step_counts - 1).clamp(min=0))
        h = torch.where(step_counts[:, -1:] > 0, output[:, -1], state[0])
        return output, (h, *last_state[1:])

    def _run_loop(
        self, x: Tensor, state: State, weights: _Weights, mask: Tensor | None
    ) -> tuple[Tensor, State]:
        x = x.transpose(0, 1)
        gate_inputs = x[None]
        state_masks = None
        if self.training and self.recurrent_dropout:  # Only then does each gate have its own masks.
            if self.dropout:
                gate_inputs = x * self._sample_gate_masks(x, self.input_size, self.dropout)
            state_masks = self._sample_gate_masks(x, self.hidden_size, self.recurrent_dropout)
            state_masks = state_masks.to(weights.weight_hh.dtype).expand(-1, len(x), -1, -1)
        inputs = self._project_inputs(gate_inputs.flatten(1, 2), weights)
        output, state = run_loop(
            self._create_cell(),
            torch.unflatten(inputs, 1, x.shape[:2]),
            self._split_gates(weights.weight_hh),
            tuple(part[0] for part in state),
            state_masks,
            None if mask is None else mask.T[..., None],
        )
        return output.transpose(0, 1), tuple(part[None] for part in state)

    def _project_inputs(self, x: Tensor, weights: _Weights) -> Tensor:
        """Map `x` to the terms of the pre-activations that are independent of the state."""
        if weights.bias_ih is None or weights.bias_hh is None:
            return self._project_gates(x, weights.weight_ih, None)
        return self._project_gates(x, weights.weight_ih, weights.bias_ih + weights.bias_hh)

    def _project_gates(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Map `x`, of shape `(1 or gates, rows, features)`, to `(gates, rows, hidden_size)`."""
        matrices = self._split_gates(weight)
        x = x.expand(len(matrices), -1, -1)
        if bias is None:
            return x.bmm(matrices)
        return self._split_gates(bias[:, None]).baddbmm(x, matrices)

    def _split_gates(self, weight: Tensor) -> Tensor:
        """Return `weight` as one `(features, hidden_size)` matrix for each gate."""
        return torch.unflatten(weight, 0, (-1, self.hidden_size)).mT

    def _get_kernel(self) -> Callable[..., Any] | None:
        """Return torch's function for this cell, or `None` if it lacks the activations."""
        raise NotImplementedError

    def _create_cell(self) -> Cell:
        gate_activation = getattr(self, "recurrent_activation", "linear")
        return self._cell_class(_get_activation(self.activation), _get_activation(gate_activation))


class _Gated(_Recurrent):
    recurrent_activation: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        activation: str | None = "tanh",
        recurrent_activation: str | None = "sigmoid",
        bias: bool = True,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        bidirectional: bool = False,
        dropout_per_step: bool = False,
    ) -> None:
        torch_class: Any = super()  # `nn.LSTM` or `nn.GRU`, by the subclass's resolution order.
        torch_class.__init__(
            input_size, hidden_size, bias=bias, batch_first=True, bidirectional=bidirectional
        )
        activations = {"activation": activation, "recurrent_activation": recurrent_activation}
        rates = {"dropout": dropout, "recurrent_dropout": recurrent_dropout}
        self._set_options(activations, rates, dropout_per_step)

    def _has_default_activations(self) -> bool:
        return (self.activation, self.recurrent_activation) == ("tanh", "sigmoid")


class LSTM(_Gated, nn.LSTM):  # type: ignore[misc]
    """A port of `keras.layers.LSTM`: a batch-first `nn.LSTM` of one layer, with Keras's options.

    Keras has one bias, so `bias_hh_l0` is zero and frozen. `forward` also takes a `mask`.

    Args:
        input_size: the number of input features.
        hidden_size: Keras's `units`.
        activation: Keras's name for the activation of the candidate and of the output.
        recurrent_activation: Keras's name for the activation of the gates.
        bias: Keras's `use_bias`.
        dropout: the dropout rate of the inputs, with one mask for all time steps. In `nn.LSTM`,
            this argument is the rate between layers.
        recurrent_dropout: the dropout rate of the state, with one mask for all time steps. If it
            is positive, each gate has its own mask of the state and of the inputs.
        bidirectional: whether the module corresponds to `Bidirectional(LSTM(...))`.
        dropout_per_step: whether both dropouts sample new masks at each time step, as Keras 2 does
            in `fit` unless the layer has `unroll=True`.
    """

    _cell_class = LSTMCell
    _keras_gate_indices = (0, 1, 2, 3)
    _padding_signs = (-1, 1, 0, 0)  # The input gate closes, and the forget gate opens.
    _state_count = 2

    def _get_kernel(self) -> Callable[..., Any] | None:
        return torch.lstm if self._has_default_activations() else None


class GRU(_Gated, nn.GRU):  # type: ignore[misc]
    """A port of `keras.layers.GRU` with `reset_after=True`, as a batch-first `nn.GRU` of one layer.

    It takes the arguments of `torch_side.LSTM`, and trains both biases, as Keras does.
    """

    _cell_class = GRUCell
    _keras_gate_indices = (1, 0, 2)
    _padding_signs = (0, 0, 0)
    _has_second_bias = True

    def _get_kernel(self) -> Callable[..., Any] | None:
        return torch.gru if self._has_default_activations() else None

    def _project_inputs(self, x: Tensor, weights: _Weights) -> Tensor:
        # The reset gate scales only the state's term of the candidate, so the terms stay separate.
        reset, update, candidate = self._project_gates(x, weights.weight_ih, weights.bias_ih)
        if weights.bias_hh is None:
            return torch.stack([reset, update, torch.zeros_like(candidate), candidate])
        reset_bias, update_bias, candidate_bias = weights.bias_hh.chunk(3)
        state_terms = reset + reset_bias, update + update_bias, candidate_bias.expand_as(candidate)
        return torch.stack([*state_terms, candidate])


class SimpleRNN(_Recurrent, nn.RNN):  # type: ignore[misc]
    """A port of `keras.layers.SimpleRNN`, as a batch-first `nn.RNN` of one layer.

    It takes the arguments of `torch_side.LSTM`, except `recurrent_activation`. Keras has one bias,
    so `bias_hh_l0` is zero and frozen.
    """

    _cell_class = SimpleCell
    _keras_gate_indices = (0,)
    _padding_signs = (-1,)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        activation: str | None = "tanh",
        bias: bool = True,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        bidirectional: bool = False,
        dropout_per_step: bool = False,
    ) -> None:
        nn.RNN.__init__(
            self,
            input_size,
            hidden_size,
            nonlinearity="relu" if activation == "relu" else "tanh",
            bias=bias,
            batch_first=True,
            bidirectional=bidirectional,
        )
        rates = {"dropout": dropout, "recurrent_dropout": recurrent_dropout}
        self._set_options({"activation": activation}, rates, dropout_per_step)

    def _get_kernel(self) -> Callable[..., Any] | None:
        return {"tanh": torch.rnn_tanh, "relu": torch.rnn_relu}.get(self.activation)


def _select_steps(x: Tensor, indices: Tensor) -> Tensor:
    """Return `x[b, indices[b, t]]` for each sample `b` and time step `t`."""
    offsets = x.shape[1] * torch.arange(x.shape[0], device=x.device)[:, None]
    return x.flatten(0, 1).index_select(0, (indices + offsets).flatten()).view(x.shape)


def _get_activation(name: str) -> Activation:
    if name == "linear":
        return lambda x: x
    if name == KERAS_2_HARD_SIGMOID_NAME:
        return lambda x: (KERAS_2_HARD_SIGMOID.slope * x + 0.5).clamp(0, 1)
    if name == "leaky_relu":
        return partial(functional.leaky_relu, negative_slope=0.2)
    function: Activation = getattr(functional, ACTIVATIONS[name].function)
    return function
