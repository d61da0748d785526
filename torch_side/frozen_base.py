"""Exclude a PEFT model's frozen base weights from a saved state, as PEFT's checkpoints do."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from parity.core.errors import InputError
from torch_side.weights import StateDict, Weights, make_state_dict, sample_tensor


def drop_frozen(saved: StateDict, weights: Weights) -> tuple[StateDict, dict[str, list[float]]]:
    """Remove from `saved` the frozen parameters that are unchanged in `weights`.

    Return the remaining state, and sampled entries that identify each dropped weight.
    """
    samples = {
        name: sample_tensor(current)
        for name, current in _find_frozen(weights).items()
        if _is_equal(saved.get(name), current)
    }
    remaining = {name: value for name, value in saved.items() if name not in samples}
    return make_state_dict(saved, remaining), samples


def restore_frozen(
    remaining: Mapping[str, Any], samples: Mapping[str, list[float]], weights: Weights
) -> dict[str, Any]:
    """Return `remaining` plus the parameters that `drop_frozen` removed, copied from `weights`."""
    parameters = dict(weights.named_parameters())
    state = dict(remaining)
    for name, sample in samples.items():
        current = parameters.get(name)
        if current is None or sample_tensor(current) != sample:
            raise InputError(
                f"The state excludes the frozen base model, and parameter {name} differs from its "
                "value at save time. Load the same base model first, in the same dtype."
            )
        state[name] = current.detach().to("cpu", copy=True)
    return state


def _find_frozen(weights: Weights) -> dict[str, Tensor]:
    if weights.is_sharded or not any(hasattr(mod, "peft_config") for mod in weights.modules()):
        return {}
    return {name: param for name, param in weights.named_parameters() if not param.requires_grad}


def _is_equal(saved: Any, current: Tensor) -> bool:
    if not isinstance(saved, Tensor) or current.is_meta or current.layout is not torch.strided:
        return False
    return saved.dtype == current.dtype and torch.equal(saved, current.detach().to(saved.device))
