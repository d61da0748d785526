"""The base class of Keras's optimizers: clip the gradients, decay the weights, then update."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from parity.core.errors import InputError
from parity.stopping.rule import float32
from torch_side import clipping, sparse
from torch_side.clipping import Clipping, Group
from torch_side.cuda_graphs import raise_if_capturing
from torch_side.weight_batch import WeightBatch

STEP_STATE_KEYS = ("iterations", "momentum_product")
"""The parameter group keys that `step` changes. They are state, unlike the group's options."""
_BETAS = ("beta_1", "beta_2")
_RENAMED = {"learning_rate": "lr", "eps": "epsilon", "alpha": "rho", "betas": "beta_1 and beta_2"}
_KNOWN_OPTIONS = frozenset({
    *_BETAS, *_RENAMED, "amsgrad", "centered", "dampening", "decay", "ema_momentum", "epsilon",
    "gradient_accumulation_steps", "initial_accumulator_value", "loss_scale_factor", "lr_decay",
    "maximize", "momentum", "momentum_decay", "nesterov", "rho", "use_ema",
})  # fmt: skip
"""The option names of all Keras and torch optimizers. Other parameter group keys are custom."""


class KerasOptimizer(Optimizer):
    """The base class that implements weight decay and gradient clipping as Keras does.

    `weight_decay` is decoupled, as in `torch.optim.AdamW`; torch's other optimizers add an L2 term
    to the gradient. `clipnorm` limits the norm of each gradient, and `global_clipnorm` limits the
    combined norm of all gradients. Clipping does not modify `.grad`.

    The gradient of `nn.Embedding(sparse=True)` has a row for each occurrence of a token. As Keras 3
    does on TensorFlow, the optimizer clips and squares these rows before it sums them. With
    `coalesce=True` it sums them after clipping and before squaring, as Keras 2 does.
    """

    _slots: tuple[str, ...] = ()
    """The names of the state tensors that the optimizer may keep for each weight."""
    _known_shards: tuple[int, clipping.Shards] = (0, {})
    """The parameter group count at the last `find_shards` call, and the result of that call."""

    def __init__(self, params: ParamsT, options: Group, **shared: float | None) -> None:
        defaults = options | dict.fromkeys(("weight_decay", *clipping.OPTIONS))
        for name in shared:
            # `coalesce` has no default, so that a state_dict without it still loads.
            if name in options or name not in (*defaults, "coalesce"):
                raise self._make_option_error(name, defaults)
        super().__init__(params, defaults | shared)

    def add_param_group(self, param_group: Group) -> None:
        for name, value in self.defaults.items():
            param_group.setdefault(name, value)
        self._normalize_options(param_group)
        _check_values(param_group, self.defaults)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        options = self.defaults.keys() - {"differentiable"}
        lacks_options = any(options - group.keys() for group in state_dict["param_groups"])
        # Options alone do not identify the class: Adam has all of Adamax's.
        has_other_slots = any(slots.keys() - self._slots for slots in state_dict["state"].values())
        if lacks_options or has_other_slots:
            name = type(self).__name__
            raise InputError(f"state_dict is not from torch_side.{name}. Create a new optimizer.")
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            for name in self._find_unsupported_options(group):  # Version 0.1 ignored them.
                del group[name]

    @_disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise_if_capturing(f"{type(self).__name__}.step()", "the step count or the learning rate")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            self._normalize_options(group)
        clipper = self._create_clipper()
        for group in self.param_groups:
            self._begin_step(group)
            lr = float(group["lr"])
            decay = float32(group["weight_decay"] or 0.0) * lr
            for batch in self._iter_batches(group, clipper):
                self._decay_and_update(batch, lr, decay, group)
        return loss

    def _begin_step(self, group: Group) -> None:
        # Keras counts steps for the optimizer, also those in which a weight had no gradient.
        group["iterations"] = group.get("iterations", 0) + 1

    def _decay_and_update(self, batch: WeightBatch, lr: float, decay: float, group: Group) -> None:
        batch.apply_decay(decay)
        self._update(batch, lr, group)

    def _update(self, batch: WeightBatch, lr: float, group: Group) -> None:
        raise NotImplementedError

    def _iter_batches(self, group: Group, clipper: Clipping | None) -> Iterator[WeightBatch]:
        """Split `group` into batches whose gradients one `_foreach` call can process."""
        batches: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for parameter in group["params"]:
            grad = parameter.grad
            if grad is not None:
                device = "cpu" if grad.is_cpu else grad.device  # `.device` is slow.
                parameters, grads = batches[type(grad), grad.dtype, device, grad.layout]
                parameters.append(parameter)
                grads.append(grad)
        for (_, dtype, _, layout), (parameters, grads) in batches.items():
            originals = grads
            if layout is not torch.strided:
                grads = list(map(sparse.get_values, grads))
            if dtype.is_complex:
                grads = [torch.view_as_real(grad.resolve_conj()) for grad in grads]
            if clipper:
                grads = clipper.clip_gradients(parameters, grads, group)
            if sparse.has_rows(originals[0]):
                grads = list(map(sparse.replace_values, originals, grads))
                # Keras 3 multiplies by the global clipping factor with a dense operation.
                if group.get("coalesce") or group["global_clipnorm"]:
                    grads = [grad.to_dense() for grad in grads]
            yield WeightBatch(self.state, parameters, grads)

    def _create_clipper(self) -> Clipping | None:
        groups = self.param_groups
        if not any(group[name] for group in groups for name in clipping.OPTIONS):
            return None
        return Clipping(groups, self._get_shards())

    def _get_shards(self) -> clipping.Shards:
        """Return the FSDP shards. The slow search is repeated only if the group count changes."""
        group_count, shards = self._known_shards
        if group_count != len(self.param_groups):
            shards = clipping.find_shards(self.param_groups)
            self._known_shards = len(self.param_groups), shards
        return shards

    def _find_unsupported_options(self, group: Group) -> frozenset[str]:
        return _KNOWN_OPTIONS.intersection(group).difference(self.defaults)

    def _normalize_options(self, group: Group) -> None:
        """Reject other optimizers' options in `group`, and move `beta_1` and `beta_2` to `betas`.

        Schedulers such as `OneCycleLR` read `group["betas"]`.
        """
        for name in sorted(self._find_unsupported_options(group)):
            if name not in _BETAS or "betas" not in group:
                raise self._make_option_error(name, self.defaults)
            betas = list(group["betas"])
            betas[_BETAS.index(name)] = group.pop(name)
            group["betas"] = tuple(betas)

    def _make_option_error(self, name: str, defaults: Group) -> InputError:
        names = [_RENAMED.get(key, key) for key in defaults if key != "differentiable"]
        remedy = f"It has {', '.join(names)}."
        if _RENAMED.get(name) in names:
            remedy = f"Use {_RENAMED[name]}."
        return InputError(f"torch_side.{type(self).__name__} has no option {name!r}. {remedy}")


def _check_values(group: Group, defaults: Group) -> None:
    clip_options = [name for name in clipping.OPTIONS if group[name] is not None]
    if len(clip_options) > 1:
        raise InputError(f"{' and '.join(clip_options)} are mutually exclusive. Set only one.")
    values = {name: group[name] for name in defaults}
    values |= zip(_BETAS, values.pop("betas", ()), strict=False)
    for name, value in values.items():
        if value is None:
            continue
        if name in (*_BETAS, "rho") and not 0 <= value < 1:
            raise InputError(f"{name} must be at least 0 and below 1, not {value}.")
        if not 0 <= value < math.inf:
            raise InputError(f"{name} must be 0 or more, not {value}.")
