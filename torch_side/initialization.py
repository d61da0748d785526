"""Initialize the weights of a torch model with Keras's default initializers."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from parity.core.errors import InputError
from parity.core.patching import find_imported
from parity.equivalents.initializers import Initializer
from torch_side import modules

Model = TypeVar("Model", bound=nn.Module)


@torch.no_grad()
def init_like_keras(model: Model) -> Model:
    """Reinitialize `model` in place with Keras's default initializers, and return it.

    Kernels are Glorot uniform, recurrent kernels orthogonal, and embeddings uniform within 0.05.
    Biases are zero, except for an LSTM's forget gate, where they are 1.

    Only the standard tensors of torch's layers are written. All other tensors keep their values:
    tensors of custom modules, tensors that a subclass adds, PEFT adapters, and the underlying
    tensors of a parametrized, weight-normalized or pruned weight.

    Args:
        model: a module, or any submodule. Exclude submodules whose weights you have loaded.
    """
    if any(is_lazy(parameter) for parameter in model.parameters()):
        raise InputError("model has uninitialized lazy modules. Call it on a batch first.")
    adapter_modules = _find_adapter_modules(model)
    for module, description in modules.describe_modules(model).items():
        rule = modules.find_rule_by_class(module)
        if rule is None or rule.initializers is None or module in adapter_modules:
            continue
        initializers = rule.initializers(replace(description, kind=rule.name))
        tensors = modules.get_module_tensors(module)
        for role in description.shapes:  # A tied tensor is listed only for its owner.
            if role in initializers:
                _initialize(tensors[role], initializers[role])
    return model


def _find_adapter_modules(model: nn.Module) -> set[nn.Module]:
    """Return the modules that PEFT added to `model`, such as LoRA's zero-initialized `Linear`."""
    tuner_class = find_imported("peft.tuners.tuners_utils", "BaseTunerLayer")
    peft_model_class = find_imported("peft", "PeftModel")
    adapter_modules: set[nn.Module] = set()
    for module in model.modules():
        is_tuner = tuner_class is not None and isinstance(module, tuner_class)
        is_peft_model = peft_model_class is not None and isinstance(module, peft_model_class)
        for name, child in module.named_children():
            if (is_tuner and name != "base_layer") or (is_peft_model and name == "prompt_encoder"):
                adapter_modules.update(child.modules())
    return adapter_modules


def _initialize(tensor: Tensor, initializer: Initializer) -> None:
    if initializer.kind == "constant":
        blocks = tensor.chunk(len(initializer.blocks))
        for block, value in zip(blocks, initializer.blocks, strict=True):
            block.fill_(value)
    else:
        function, arguments = initializer.get_torch_call(tuple(tensor.shape))
        getattr(nn.init, function)(tensor, **arguments)
