"""Find the modules of a model that have weights, and describe each as a `TorchModule`."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from parity.equivalents.descriptions import TorchModule, get_qualified_name
from parity.equivalents.layers import find_torch_rule
from parity.equivalents.layers.normalization import BATCH_NORMALIZATION
from parity.equivalents.layers.rule import LayerRule


def get_kind(module: nn.Module) -> str | None:
    """Return the name of the `LayerRule` that pairs `module` with a Keras layer, if any."""
    is_reparametrized = hasattr(module, "weight_g") or hasattr(module, "weight_orig")
    if is_reparametrized or parametrize.is_parametrized(module):
        return None
    rule = find_rule_by_class(module)
    if rule:
        return rule.name
    return BATCH_NORMALIZATION.name if _is_duck_typed(module) else None


def find_rule_by_class(module: nn.Module) -> LayerRule | None:
    """Return the rule for the class of `module`, even if its weights are reparametrized."""
    registered = find_torch_rule([get_qualified_name(cls) for cls in type(module).__mro__])
    if registered:
        return registered
    builtin_classes = _get_builtin_class_names(module)
    # `torch_side.BatchNormalization` derives from the private base class.
    if builtin_classes == ["Module"] and isinstance(module, _BatchNorm):
        return BATCH_NORMALIZATION if _has_running_statistics(module) else None
    return find_torch_rule(builtin_classes)


def find_weighted_modules(model: nn.Module) -> dict[nn.Module, str]:
    """Map each module of `model` that has weights to its name, the first if it has several."""
    names: dict[nn.Module, str] = {}
    for name, module in _walk_modules(model, ""):
        names.setdefault(module, name)
    return names


def get_module_tensors(module: nn.Module) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = dict(module.named_parameters(recurse=_owns_child_weights(module)))
    if get_kind(module):
        tensors |= dict(module.named_buffers())
    return {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.is_floating_point() and not is_lazy(tensor)
    }


def describe_modules(model: nn.Module) -> dict[nn.Module, TorchModule]:
    """Describe `model`'s weighted modules. A tied weight belongs to its embedding or first user."""
    names = find_weighted_modules(model)
    owners: dict[Tensor, nn.Module] = {}
    for module in sorted(names, key=lambda module: not isinstance(module, nn.Embedding)):
        for tensor in get_module_tensors(module).values():
            owners.setdefault(tensor, module)
    descriptions = {}
    for module, name in names.items():
        tensors = get_module_tensors(module)
        owned = {role: tensor for role, tensor in tensors.items() if owners[tensor] is module}
        descriptions[module] = TorchModule(
            name=name,
            kind=get_kind(module) if len(owned) == len(tensors) else None,
            text=f"{type(module).__name__}({module.extra_repr()})",
            shapes={role: tuple(tensor.shape) for role, tensor in owned.items()},
            options=get_module_options(module),
            frozen=frozenset(role for role, tensor in owned.items() if not tensor.requires_grad),
            is_duck_typed=_is_duck_typed(module),
        )
    return descriptions


def get_module_options(module: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(module).items() if _is_option(key, value)}


def _get_builtin_class_names(module: nn.Module) -> list[str]:
    """Return the public `torch.nn` classes of `module`, in method resolution order."""
    return [cls.__name__ for cls in type(module).__mro__ if getattr(nn, cls.__name__, None) is cls]


def _has_running_statistics(module: nn.Module) -> bool:
    statistics = (getattr(module, name, None) for name in ("running_mean", "running_var"))
    return all(isinstance(statistic, Tensor) for statistic in statistics)


def _is_duck_typed(module: nn.Module) -> bool:
    """Return whether `module` is a custom batch normalization, judging by its statistics."""
    return (
        _has_running_statistics(module)
        and _get_builtin_class_names(module) == ["Module"]
        and find_rule_by_class(module) is None
    )


def _owns_child_weights(module: nn.Module) -> bool:
    """Return whether the weights of the children of `module` are attributed to `module`."""
    is_registered = "." in (get_kind(module) or "")  # `register_layer` uses qualified names.
    return (
        is_registered
        or isinstance(module, nn.MultiheadAttention)
        or parametrize.is_parametrized(module)
    )


def _walk_modules(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if get_module_tensors(module):
        yield path, module
    if _owns_child_weights(module):
        return
    for name, child in module.named_children():
        is_compiled = name == "_orig_mod"
        yield from _walk_modules(child, path if is_compiled else f"{path}.{name}".lstrip("."))


def _is_option(name: str, value: Any) -> bool:
    return not name.startswith("_") and isinstance(value, int | float | str | tuple | None)
