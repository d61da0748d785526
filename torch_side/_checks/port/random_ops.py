"""Compute torch's random ops from Keras's uniform or standard normal samples.

Each op transforms the samples with its arguments, so equal results imply equal distributions.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from parity.core.arrays import Shape
from parity.core.patching import patched
from parity.protocol.keras_records import Distribution
from parity.protocol.torch_records import SharedRandomSample
from torch_side._checks.port.calls import FunctionCall, Kwargs

SampleProvider = Callable[
    [str, Distribution, Shape, float | None, Tensor | None], SharedRandomSample | None
]
"""Maps an op's name, distribution, shape, rate and input to the sample to use."""

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_SAMPLERS: dict[str, Distribution] = {
    **dict.fromkeys(("rand", "rand_like", "uniform", "bernoulli"), "uniform"),
    **dict.fromkeys(("randn", "randn_like", "normal"), "normal"),
}
_UNSHARED = (
    "randint", "randint_like", "randperm", "random", "multinomial", "poisson", "binomial",
    "exponential", "geometric", "cauchy", "log_normal", "gumbel_softmax", "rrelu",
    "feature_dropout", "feature_alpha_dropout", "_standard_gamma", "_sample_dirichlet",
)  # fmt: skip
_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
RANDOM_FUNCTIONS = frozenset((*_DROPOUTS, *_SAMPLERS, *_UNSHARED, *_ATTENTION))

_SELU_LOWER_BOUND = -1.7580993408473766  # Alpha dropout uses it instead of 0.


def run_random_op(provider: SampleProvider, call: FunctionCall) -> Any:
    if call.name in _DROPOUTS:
        return _run_dropout(provider, call)
    if call.name in _SAMPLERS:
        return _run_sampler(provider, call)
    if call.name == "scaled_dot_product_attention":
        return _run_attention(provider, call)
    if call.name == "multi_head_attention_forward":
        # `__torch_function__` is not called for the functions inside this one.
        inner = ("dropout", "scaled_dot_product_attention")
        with patched(functional, **{name: _create_interceptor(provider, name) for name in inner}):
            return call.run()
    if call.kwargs.get("training", True):
        provider(call.name, "other", (), None, None)
    return call.run()


def _create_interceptor(provider: SampleProvider, name: str) -> Callable[..., Any]:
    function = getattr(functional, name)
    return lambda *args, **kw: run_random_op(provider, FunctionCall(name, function, args, kw))


def _run_dropout(provider: SampleProvider, call: FunctionCall) -> Any:
    name = call.name
    arguments = call.bind_arguments("input", "p", "training", "inplace")
    x = arguments["input"]
    rate = float(arguments.get("p", 0.5))
    if not rate or not arguments.get("training", arguments.get("train", True)):
        return call.run()
    shared = provider(name, "uniform", _get_mask_shape(name, x), rate, x)
    if shared is None:
        return call.run()
    if shared.values is None:
        return x
    rate = shared.rate or rate
    mask = torch.from_numpy(shared.values >= rate).to(x)
    if name == "alpha_dropout":
        scale = ((1 - rate) * (1 + rate * _SELU_LOWER_BOUND**2)) ** -0.5
        output = scale * (x * mask + _SELU_LOWER_BOUND * (1 - mask - rate))
    else:
        output = x * mask.mul_(1 / (1 - rate) if rate < 1 else 0)
    is_in_place = arguments.get("inplace") or call.function.__name__.endswith("_")
    return x.copy_(output) if is_in_place else output


def _get_mask_shape(name: str, x: Tensor) -> Shape:
    if name in ("dropout", "alpha_dropout"):
        return tuple(x.shape)
    lacks_batch = (name, x.ndim) in (("dropout1d", 2), ("dropout3d", 4))
    masked_axis_count = 1 if lacks_batch else 2
    return (*x.shape[:masked_axis_count], *[1] * (x.ndim - masked_axis_count))


def _run_sampler(provider: SampleProvider, call: FunctionCall) -> Any:
    name = call.name
    output = call.run()
    shared = provider(name, _SAMPLERS[name], tuple(output.shape), None, None)
    if shared is None or shared.values is None:
        return output
    values = torch.tensor(shared.values, device=output.device)
    is_in_place = call.function.__name__.endswith("_")
    if name == "uniform":
        arguments = call.bind_arguments("input", "from", "to")
        low = arguments.get("from", 0)
        values = low + values * (arguments.get("to", 1) - low)
    elif name == "bernoulli":
        arguments = call.bind_arguments("input", "p")
        probability: Any = arguments.get("p", 0.5 if is_in_place else arguments["input"])
        values = values >= 1 - probability
    elif name == "normal":
        names = ("input", "mean", "std") if is_in_place else ("mean", "std")
        arguments = call.bind_arguments(*names)
        values = arguments.get("mean", 0) + values * arguments.get("std", 1)
    output.detach().copy_(values.detach())
    return output


def _run_attention(provider: SampleProvider, call: FunctionCall) -> Any:
    """Compute the attention `call` unfused, so that `provider` can supply the dropout mask."""
    arguments = bind_attention_arguments(call)
    if not arguments.get("dropout_p"):
        return call.run()
    # As in the kernel, a row that is all masked gives 0.
    weights = compute_attention_scores(arguments).softmax(-1).nan_to_num()
    dropout = FunctionCall("dropout", torch.dropout, (weights, arguments["dropout_p"], True), {})
    return _run_dropout(provider, dropout) @ _repeat_per_head(arguments, "value")


def bind_attention_arguments(call: FunctionCall) -> Kwargs:
    return call.bind_arguments("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def compute_attention_scores(arguments: Kwargs) -> Tensor:
    query = arguments["query"]
    scale = arguments.get("scale") or 1 / math.sqrt(query.shape[-1])
    scores: Tensor = query @ _repeat_per_head(arguments, "key").mT * scale
    mask: Tensor | None = arguments.get("attn_mask")
    if arguments.get("is_causal"):
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is None:
        return scores
    return scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask


def _repeat_per_head(arguments: Kwargs, name: str) -> Tensor:
    shared: Tensor = arguments[name]
    if not arguments.get("enable_gqa"):
        return shared
    return shared.repeat_interleave(arguments["query"].shape[-3] // shared.shape[-3], -3)


def has_inner_dropout(module: nn.Module) -> bool:
    if not isinstance(module, nn.RNNBase):
        return False
    return module.training and module.num_layers > 1 and module.dropout > 0


def run_layers_separately(module: nn.RNNBase, input: Tensor, hx: Any = None) -> Any:
    """Run the RNN `module` one layer at a time, to expose the dropout between its layers."""
    directions = 2 if module.bidirectional else 1
    is_lstm = isinstance(module, nn.LSTM)
    states = []
    for depth in range(module.num_layers):
        if depth:
            input = functional.dropout(input, module.dropout)
        rows = slice(depth * directions, (depth + 1) * directions)
        initial_state = hx
        if hx is not None:
            initial_state = tuple(part[rows] for part in hx) if is_lstm else hx[rows]
        weights: dict[str, Tensor] = {
            name.replace(f"_l{depth}", "_l0"): weight
            for name, weight in module.named_parameters()
            if name.removesuffix("_reverse").endswith(f"_l{depth}")
        }
        layer = _create_single_layer(module, input.shape[-1])
        input, state = torch.func.functional_call(layer, weights, (input, initial_state))
        states.append(state)
    if is_lstm:
        return input, tuple(torch.cat(parts) for parts in zip(*states, strict=True))
    return input, torch.cat(states)


def _create_single_layer(module: nn.RNNBase, features: int) -> nn.Module:
    cls: Any = next(base for base in (nn.LSTM, nn.GRU, nn.RNN) if isinstance(module, base))
    names = ["bias", "batch_first", "bidirectional"]
    names += {nn.LSTM: ["proj_size"], nn.GRU: [], nn.RNN: ["nonlinearity"]}[cls]
    options = {name: getattr(module, name) for name in names}
    with torch._C.DisableTorchFunction():  # Its initial weights must not count as a random op.
        layer: nn.Module = cls(features, module.hidden_size, **options, device="meta")
    return layer
