"""Compare the recurrent modules with Keras's layers, at equal weights and dropout masks."""

import copy
from unittest import mock

import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch import nn

import parity
import torch_side
from keras_side.library import tf
from keras_side.probes.layers import list_leaves
from keras_side.probes.tracing import Trace
from parity.checks.matching.random_ops import find_keras_rate
from parity.equivalents.activations import ACTIVATIONS
from parity.equivalents.descriptions import TorchModule
from parity.equivalents.layers import find_keras_rule
from parity.equivalents.layers.recurrent import get_module_arguments, uses_keras_2_fused_kernel

# Keras's recurrent layers consume their mask, and warn that they do not propagate it.
pytestmark = pytest.mark.filterwarnings("ignore:Layer .* mask")

KINDS = ["LSTM", "GRU", "SimpleRNN"]
UNIT_COUNT = 3
# No padding, right padding, left padding, interior gaps, and no unmasked step.
MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]], bool)
X = np.random.RandomState(0).randn(*MASK.shape, 2).astype("float32")


def run_keras(kind, options, bidirectional, mask, states):
    """Return the traced step, the weights, and the outputs followed by all gradients."""
    keras.utils.set_random_seed(0)
    layer = getattr(layers, kind)(UNIT_COUNT, return_sequences=True, return_state=True, **options)
    layer = layers.Bidirectional(layer) if bidirectional else layer
    inputs = keras.Input(X.shape[1:])
    model = keras.Model(inputs, layer(inputs))
    random = np.random.RandomState(1)
    weights = [random.uniform(-1, 1, weight.shape).astype("float32") for weight in model.weights]
    model.set_weights(weights)
    x = tf.constant(X)
    arguments = {"training": True, "mask": None if mask is None else tf.constant(mask)}
    if states is not None:  # Keras lists each direction's h and c.
        arguments["initial_state"] = list(map(tf.constant, np.concatenate(states.swapaxes(0, 1))))
    trace = Trace(model, list_leaves(model))
    with tf.GradientTape() as tape, trace.install_hooks():
        tape.watch(x)
        outputs = layer(x, **arguments)
        loss = sum(tf.reduce_sum(tf.sin(output)) for output in outputs)
    x_gradient, *gradients = tape.gradient(loss, [x, *model.weights])
    return trace.to_step(np.empty(0), trace.tensors), weights, [*outputs, x_gradient], gradients


def convert_weights(call, arrays):
    rule = find_keras_rule(call.kind)
    by_role = {role: np.asarray(arrays[index]) for role, index in call.weights.items()}
    return rule.arrange(rule, TorchModule("", rule.name, "", {}, {}), [by_role])


def assert_matches_keras(kind, bidirectional=False, mask=None, has_state=False, **options):
    state_shape = 2 if kind == "LSTM" else 1, 1 + bidirectional, len(X), UNIT_COUNT
    states = np.random.RandomState(2).randn(*state_shape).astype("float32") if has_state else None
    step, weights, expected, gradients = run_keras(kind, options, bidirectional, mask, states)
    [call] = step.calls
    arguments = get_module_arguments(call)
    if not uses_keras_2_fused_kernel(call):  # The other layers sample per step only in a graph.
        arguments.pop("dropout_per_step", None)
    module = getattr(torch_side, kind)(X.shape[-1], UNIT_COUNT, **arguments)
    tensors = convert_weights(call, weights)
    module.load_state_dict({name: torch.tensor(array) for name, array in tensors.items()}, False)
    samples = [op.values for op in step.draws if find_keras_rate(step, op)]

    def apply_keras_mask(ones, rate):
        return ones * torch.tensor(samples.pop(0) >= rate).view(ones.shape) / (1 - rate)

    x = torch.tensor(X, requires_grad=True)
    hx = None if states is None else torch.tensor(states).unbind()
    with mock.patch.object(nn.functional, "dropout", apply_keras_mask):
        output, state = module(
            x, hx[0] if hx and kind != "LSTM" else hx, None if mask is None else torch.tensor(mask)
        )
    assert not samples
    outputs = [output, *torch.stack(state if kind == "LSTM" else [state], 1).flatten(0, 1)]
    sum(output.sin().sum() for output in outputs).backward()
    for actual, keras_value in zip([*outputs, x.grad], expected, strict=True):
        np.testing.assert_allclose(actual.detach(), keras_value, rtol=1e-4, atol=1e-5)
    expected_gradients = convert_weights(call, gradients)
    trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    assert trained.keys() == expected_gradients.keys()
    for name, weight in trained.items():
        np.testing.assert_allclose(weight.grad, expected_gradients[name], rtol=1e-4, atol=1e-5)


OPTIONS = {
    "kernel": {},
    "kernel with dropout": {"dropout": 0.3},
    "kernel without bias": {"use_bias": False},
    "relu with dropout": {"activation": "relu", "dropout": 0.3},
    "loop without bias": {"activation": "elu", "use_bias": False, "dropout": 0.3},
    "recurrent dropout": {"recurrent_dropout": 0.4},
    "both dropouts": {"dropout": 0.3, "recurrent_dropout": 0.4},
}
CALLS = {"masked": {"mask": MASK, "has_state": True}, "bidirectional": {"bidirectional": True}}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients_match_keras(kind, options, call):
    assert_matches_keras(kind, **CALLS[call], **OPTIONS[options])


@pytest.mark.parametrize("options", ["kernel with dropout", "both dropouts"])
@pytest.mark.parametrize("kind", KINDS)
def test_masked_bidirectional_module_matches_keras(kind, options):
    assert_matches_keras(kind, bidirectional=True, mask=MASK, has_state=True, **OPTIONS[options])


@pytest.mark.parametrize("name", [None, *(name for name in ACTIVATIONS if "softmax" not in name)])
def test_activation_matches_keras(name):
    assert_matches_keras("SimpleRNN", activation=name)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_gate_activation_matches_keras(kind):
    assert_matches_keras(kind, activation=None, recurrent_activation="hard_sigmoid")


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_mode_equals_the_torch_class(kind):
    module = getattr(torch_side, kind)(2, 3, dropout=0.5, recurrent_dropout=0.5, bidirectional=True)
    builtin = getattr(nn, kind.removeprefix("Simple"))(2, 3, batch_first=True, bidirectional=True)
    builtin.load_state_dict(module.state_dict())
    assert isinstance(module, type(builtin))
    x = torch.tensor(X)
    torch.testing.assert_close(copy.deepcopy(module).eval()(x), builtin(x))


@pytest.mark.parametrize("kind", KINDS)
def test_masked_input_with_dropout_runs_no_python_loop(kind):
    module = getattr(torch_side, kind)(2, 3, dropout=0.5, bidirectional=True)
    with mock.patch.object(module, "_run_loop", side_effect=AssertionError):
        module(torch.tensor(X), mask=torch.tensor(MASK))


@pytest.mark.parametrize("kind", ["LSTM", "SimpleRNN"])
@pytest.mark.parametrize("activation", ["tanh", "elu"])
def test_second_bias_stays_zero_and_untrained(kind, activation):
    module = getattr(torch_side, kind)(2, 3, activation=activation, bidirectional=True)
    biases = module.bias_hh_l0, module.bias_hh_l0_reverse
    assert not any(bias.requires_grad or bias.any() for bias in biases)
    module.reset_parameters()
    module.requires_grad_()(torch.tensor(X))[0].sum().backward()
    assert all(bias.grad is None and not bias.any() for bias in biases)


def test_init_like_keras_sets_the_forget_bias_and_an_orthogonal_kernel():
    lstm = torch_side.init_like_keras(torch_side.LSTM(2, 3, activation="relu"))
    assert lstm.bias_ih_l0.view(4, 3).mean(1).tolist() == [0, 1, 0, 0]
    torch.testing.assert_close(lstm.weight_hh_l0.T @ lstm.weight_hh_l0, torch.eye(3))


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_per_step_equals_a_call_for_each_step(kind):
    torch.manual_seed(0)
    rates = {"dropout": 0.3, "recurrent_dropout": 0.4}
    module = getattr(torch_side, kind)(2, 3, **rates, dropout_per_step=True)
    x, masks = torch.tensor(X), []

    def record_mask(ones, rate):
        masks.append(torch.dropout(ones, rate, True))
        return masks[-1]

    with mock.patch.object(nn.functional, "dropout", record_mask):
        output, _ = module(x)
    state, outputs = None, []
    step_masks = [mask[time, None] for time in range(x.shape[1]) for mask in masks]
    with mock.patch.object(nn.functional, "dropout", side_effect=step_masks):
        for step_input in x.split(1, 1):
            step_output, state = module(step_input, state)
            outputs.append(step_output)
    results = [
        (value, torch.autograd.grad(value.sum(), (module.weight_ih_l0, module.weight_hh_l0)))
        for value in (output, torch.cat(outputs, 1))
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", KINDS)
def test_loop_under_autocast_is_close_to_float32(kind):
    torch.manual_seed(0)
    module = getattr(torch_side, kind)(2, 3, activation="elu")
    gradients = []
    for is_enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, is_enabled):
            output, _ = module(torch.tensor(X), mask=torch.tensor(MASK))
        gradients.append(torch.autograd.grad(output.sum(), module.weight_hh_l0))
    torch.testing.assert_close(*gradients, rtol=0.05, atol=0.05)


def test_long_padding_does_not_overflow_a_relu():
    module = torch_side.SimpleRNN(1, 1, activation="relu")
    for weight in (module.weight_ih_l0, module.weight_hh_l0, module.bias_ih_l0):
        nn.init.constant_(weight, 2)
    module(torch.ones(1, 300, 1), mask=torch.arange(300)[None] < 2)[1].sum().backward()
    assert module.weight_hh_l0.grad.item() == 4


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: torch_side.LSTM(2, 3, activation="Relu"), "activation must be None or one of"),
        (lambda: torch_side.GRU(2, 3, recurrent_dropout=1), "recurrent_dropout must be at least"),
        (lambda: torch_side.GRU(2, 3)(torch.ones(4, 2)), r"x must .* has shape \(4, 2\)"),
        (lambda: torch_side.GRU(2, 3)(torch.tensor(X), mask=torch.ones(5, 4)), "mask must have"),
        (lambda: torch_side.LSTM(2, 3)(torch.tensor(X), torch.ones(1, 5, 3)), "hx must be a pair"),
    ],
)
def test_invalid_argument_is_named_in_the_error(run, message):
    with pytest.raises(parity.InputError, match=message):
        run()
