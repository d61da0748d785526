"""Test that `init_like_keras` writes only the standard tensors of torch's layers."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import torch_side

LAYERS = {
    "Linear": lambda: nn.Linear(4, 4),
    "Conv2d": lambda: nn.Conv2d(2, 4, 3),
    "ConvTranspose1d": lambda: nn.ConvTranspose1d(2, 4, 3),
    "Embedding": lambda: nn.Embedding(9, 4),
    "EmbeddingBag": lambda: nn.EmbeddingBag(9, 4),
    "PReLU": lambda: nn.PReLU(4),
    "BatchNorm1d": lambda: nn.BatchNorm1d(4),
    "BatchNormalization": lambda: torch_side.BatchNormalization(4),
    "LayerNorm": lambda: nn.LayerNorm(4),
    "GroupNorm": lambda: nn.GroupNorm(2, 4),
    "RMSNorm": lambda: nn.RMSNorm(4),
    "LSTM": lambda: nn.LSTM(4, 4, 2, bidirectional=True),
    "GRU": lambda: nn.GRU(4, 4),
    "RNN": lambda: nn.RNN(4, 4),
    "LSTMCell": lambda: nn.LSTMCell(4, 4),
    "GRUCell": lambda: nn.GRUCell(4, 4),
    "RNNCell": lambda: nn.RNNCell(4, 4),
    "MultiheadAttention": lambda: nn.MultiheadAttention(4, 2),
    "MultiheadAttention, kdim": lambda: nn.MultiheadAttention(4, 2, kdim=3),
}
EXTRA_NAMES = ["mask", "gate_weight", "position_bias", "weight_ih_mask", "bias_ih_l0_scale"]

REPARAMETRIZATIONS = {
    "parametrize": lambda module, name: parametrize.register_parametrization(
        module, name, nn.PReLU()
    ),
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "legacy weight_norm": nn.utils.weight_norm,
    "legacy spectral_norm": nn.utils.spectral_norm,
    "prune": prune.identity,
}


def get_float_tensors(model):
    state = model.state_dict()
    return {name: tensor for name, tensor in state.items() if tensor.is_floating_point()}


def find_written_tensors(model):
    for tensor in get_float_tensors(model).values():
        tensor.uniform_(2, 3)
    before = copy.deepcopy(get_float_tensors(model))
    after = get_float_tensors(torch_side.init_like_keras(model))
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("as_parameter", [True, False])
def test_tensors_that_a_subclass_adds_are_kept(layer, as_parameter):
    module = LAYERS[layer]()
    module.__class__ = type("Subclass", (type(module),), {})
    standard_names = set(get_float_tensors(module))
    for name in [*EXTRA_NAMES, "bias", "running_mean"]:
        if not hasattr(module, name):
            wrap = nn.Parameter if as_parameter else nn.Buffer
            setattr(module, name, wrap(torch.empty(4)))
    assert find_written_tensors(module) == standard_names


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize("method", REPARAMETRIZATIONS)
@pytest.mark.parametrize(
    ("layer", "name"),
    [
        ("Linear", "weight"),
        ("Linear", "bias"),
        ("Conv2d", "weight"),
        ("Conv2d", "bias"),
        ("Embedding", "weight"),
        ("LayerNorm", "bias"),
        ("LSTM", "weight_hh_l0"),
        ("GRUCell", "weight_ih"),
        ("MultiheadAttention", "in_proj_weight"),
    ],
)
def test_a_reparametrized_tensor_is_kept_and_the_others_are_written(layer, name, method):
    module = LAYERS[layer]()
    expected = set(get_float_tensors(module)) - {name}
    REPARAMETRIZATIONS[method](module, name)
    assert find_written_tensors(module) == expected


@pytest.mark.parametrize(
    ("module", "kept_names"),
    [
        (nn.LSTM(4, 8, proj_size=2), {"weight_hr_l0"}),
        (nn.MultiheadAttention(4, 2, add_bias_kv=True), {"bias_k", "bias_v"}),
    ],
)
def test_tensors_that_only_torch_has_are_kept(module, kept_names):
    assert find_written_tensors(module) == set(get_float_tensors(module)) - kept_names


@pytest.mark.parametrize("names", [("gamma", "beta"), ("weight", "bias")])
def test_a_custom_batch_normalization_is_kept(names):
    module = type("CustomBatchNorm", (nn.Module,), {})()
    for name in names:
        module.register_parameter(name, nn.Parameter(torch.empty(4)))
    for name in ("running_mean", "running_var"):
        module.register_buffer(name, torch.empty(4))
    assert find_written_tensors(module) == set()


def test_a_tied_weight_is_initialized_as_its_embedding():
    model = nn.ModuleDict({"head": nn.Linear(4, 9), "embedding": nn.Embedding(9, 4)})
    model.head.weight = model.embedding.weight
    assert find_written_tensors(model) == {"head.weight", "head.bias", "embedding.weight"}
    assert model.head.weight.abs().max() <= 0.05


def test_the_bias_beside_a_tied_kernel_is_written():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ConvTranspose1d(4, 2, 3))
    model[1].weight = model[0].weight
    assert find_written_tensors(model) == set(get_float_tensors(model))


def test_a_materialized_lazy_module_is_written():
    module = nn.LazyConv1d(4, 3)
    module.register_buffer("mask", torch.empty(3))
    module(torch.zeros(1, 2, 5))
    assert find_written_tensors(module) == {"weight", "bias"}


@pytest.mark.third_party_warnings
@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_adapters_are_kept(use_dora):
    base = nn.Sequential(nn.Embedding(9, 4), nn.Conv2d(4, 4, 1), nn.Linear(4, 4), nn.Linear(4, 1))
    config = peft.LoraConfig(r=2, target_modules=["0", "1", "2"], use_dora=use_dora)
    model = peft.get_peft_model(base, config)
    expected = {name for name in get_float_tensors(model) if "lora_" not in name}
    assert len(expected) == 7
    assert find_written_tensors(model) == expected


@pytest.mark.third_party_warnings
def test_a_tuned_prompt_is_kept():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    base = transformers.BertModel(
        transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    )
    config = peft.PromptTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=2)
    model = peft.get_peft_model(base, config)
    kept_names = set(get_float_tensors(model)) - find_written_tensors(model)
    assert kept_names == {"prompt_encoder.default.embedding.weight"}
