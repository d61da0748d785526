"""After `copy_weights`, both models give equal outputs on new inputs, for every layer type."""

import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch import nn
from torch.nn import functional as fn

import parity


class Port(nn.Module):
    def __init__(self, forward, **modules):
        super().__init__()
        self.run = forward
        for name, module in reversed(modules.items()):
            self.add_module(name, module)

    def forward(self, *x):
        return self.run(self, *x)


def build_sequential(shape, *stack):
    return keras.Sequential([keras.Input(shape), *stack])


def to_channels_first(x):
    return x.movedim(-1, 1)


def to_channels_last(x):
    return x.movedim(1, -1)


def build_two_tower_model():
    x = keras.Input((4,))
    left, right = (
        layers.Dense(3, name=f"{side}_2")(layers.Dense(3, "tanh", name=side)(x))
        for side in ("left", "right")
    )
    return keras.Model(x, layers.Dense(2)(layers.Concatenate()([left, right])))


def build_branched_model(branch_count):
    x = keras.Input((4,))
    merged = layers.Concatenate()([layers.Dense(2)(x) for _ in range(branch_count)])
    return keras.Model(x, layers.Dense(1)(merged))


def build_two_input_model():
    a, b, shared = keras.Input((4,)), keras.Input((4,)), layers.Dense(3, "relu")
    return keras.Model([a, b], build_sequential((3,), layers.Dense(2))(shared(a) - shared(b)))


def build_attention_model(heads, size):
    x = keras.Input((5, 6))
    return keras.Model(x, layers.MultiHeadAttention(heads, size)(x, x))


def compute_manual_attention(m, x):
    v, q, k = (
        projection(x).unflatten(-1, (2, 4)).transpose(1, 2) for projection in (m.v, m.q, m.k)
    )
    return m.out(fn.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def build_two_tower_port():
    modules = {
        name: nn.Linear(*size)
        for name, size in {
            "a": (4, 3),
            "a2": (3, 3),
            "b": (4, 3),
            "b2": (3, 3),
            "head": (6, 2),
        }.items()
    }
    return Port(
        lambda m, x: m.head(torch.cat([m.b2(m.b(x).tanh()), m.a2(m.a(x).tanh())][::-1], 1)),
        **modules,
    )


CASES = {
    "flatten, channels first": lambda: (
        build_sequential(
            (6, 5, 2),
            layers.Conv2D(3, 2),
            layers.Flatten(),
            layers.BatchNormalization(),
            layers.Dense(2),
        ),
        Port(
            lambda m, x: m.d(m.n(m.c(to_channels_first(x)).flatten(1))),
            c=nn.Conv2d(2, 3, 2),
            n=nn.BatchNorm1d(60, 1e-3),
            d=nn.Linear(60, 2),
        ),
    ),
    "flatten, permuted first": lambda: (
        build_sequential((5, 5, 2), layers.Conv2D(4, 2), layers.Flatten(), layers.Dense(2)),
        Port(
            lambda m, x: m.d(to_channels_last(m.c(to_channels_first(x))).flatten(1)),
            c=nn.Conv2d(2, 4, 2),
            d=nn.Linear(64, 2),
        ),
    ),
    "conv 3d, groups": lambda: (
        build_sequential(
            (4, 4, 4, 2),
            layers.Conv3D(4, (2, 3, 1)),
            layers.Reshape((6, 4, 4)),
            layers.Conv2D(2, 2, groups=2),
        ),
        Port(
            lambda m, x: to_channels_last(m.b(m.a(to_channels_first(x)).flatten(2, 3))),
            a=nn.Conv3d(2, 4, (2, 3, 1)),
            b=nn.Conv2d(4, 2, 2, groups=2),
        ),
    ),
    "causal conv 1d": lambda: (
        build_sequential(
            (7, 2), layers.Conv1D(3, 2, padding="causal", dilation_rate=2), layers.Dense(2)
        ),
        Port(
            lambda m, x: m.d(to_channels_last(m.c(to_channels_first(x))[..., :-2])),
            c=nn.Conv1d(2, 3, 2, padding=2, dilation=2),
            d=nn.Linear(3, 2),
        ),
    ),
    "depthwise and transposed": lambda: (
        build_sequential(
            (5, 6, 3),
            layers.DepthwiseConv2D((2, 3), depth_multiplier=2),
            layers.Conv2DTranspose(2, (3, 2), 2),
        ),
        Port(
            lambda m, x: to_channels_last(m.t(m.w(to_channels_first(x)))),
            w=nn.Conv2d(3, 6, (2, 3), groups=3),
            t=nn.ConvTranspose2d(6, 2, (3, 2), 2),
        ),
    ),
    "layer norm, time distributed": lambda: (
        build_sequential(
            (4, 3),
            layers.LayerNormalization(axis=(1, 2)),
            layers.TimeDistributed(layers.Dense(2, "tanh")),
        ),
        Port(lambda m, x: m.d(m.n(x)).tanh(), n=nn.LayerNorm((4, 3), 1e-3), d=nn.Linear(3, 2)),
    ),
    "stacked gru, time first": lambda: (
        build_sequential(
            (5, 3), layers.GRU(4, return_sequences=True), layers.GRU(4), layers.Dense(2)
        ),
        Port(lambda m, x: m.d(m.g(x.transpose(0, 1))[0][-1]), g=nn.GRU(3, 4, 2), d=nn.Linear(4, 2)),
    ),
    "bidirectional gru, then rnn": lambda: (
        build_sequential(
            (5, 3), layers.Bidirectional(layers.GRU(2, return_sequences=True)), layers.SimpleRNN(3)
        ),
        Port(
            lambda m, x: m.r(m.g(x)[0])[1][0],
            g=nn.GRU(3, 2, batch_first=True, bidirectional=True),
            r=nn.RNN(4, 3, batch_first=True),
        ),
    ),
    "attention": lambda: (
        build_attention_model(2, 3),
        Port(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(6, 2, batch_first=True)),
    ),
    "attention by hand": lambda: (
        build_attention_model(2, 4),
        Port(
            compute_manual_attention,
            **{name: nn.Linear(6, 8) for name in "qkv"},
            out=nn.Linear(8, 6),
        ),
    ),
    "group normalization": lambda: (
        build_sequential((5, 6), layers.GroupNormalization(3), layers.Dense(2)),
        Port(
            lambda m, x: m.d(to_channels_last(m.n(to_channels_first(x)))),
            n=nn.GroupNorm(3, 6, 1e-3),
            d=nn.Linear(6, 2),
        ),
    ),
    "seven branches in reverse": lambda: (
        build_branched_model(7),
        Port(
            lambda m, x: m.d(torch.cat([branch(x) for branch in m.all[::-1]][::-1], 1)),
            all=nn.ModuleList(nn.Linear(4, 2) for _ in range(7)),
            d=nn.Linear(14, 1),
        ),
    ),
    "two towers": lambda: (build_two_tower_model(), build_two_tower_port()),
    "two inputs, shared, nested": lambda: (
        build_two_input_model(),
        Port(
            lambda m, a, b: m.d(m.s(a).relu() - m.s(b).relu()),
            s=nn.Linear(4, 3),
            d=nn.LazyLinear(2),
        ),
    ),
}


def randomize_weights(model, rng):
    model.set_weights(
        [
            rng.uniform(0.1, 1, weight.shape)
            * rng.choice([1] if "variance" in weight.path else [-1, 1], weight.shape)
            for weight in model.weights
        ]
    )


def generate_inputs(model, rng):
    arrays = tuple(
        rng.normal(size=(7, *tensor.shape[1:])).astype("float32") for tensor in model.inputs
    )
    return arrays if len(arrays) > 1 else arrays[0]


def assert_same_outputs(keras_model, port, x):
    actual = port.eval()(*map(torch.tensor, x if isinstance(x, tuple) else [x]))
    np.testing.assert_allclose(
        actual.detach(), keras_model(list(x) if isinstance(x, tuple) else x), atol=2e-5, rtol=1e-4
    )


@pytest.mark.parametrize("case", CASES)
def test_outputs_match_after_the_copy(case):
    (keras_model, port), rng = CASES[case](), np.random.default_rng(0)
    randomize_weights(keras_model, rng)
    assert (
        parity.copy_weights(keras_model, port, generate_inputs(keras_model, rng)).verdict == "same"
    )
    assert_same_outputs(keras_model, port, generate_inputs(keras_model, rng))


def test_explicit_mapping_is_applied():
    keras_model, x = build_two_tower_model(), np.ones((2, 4), "float32")
    assert (
        parity.copy_weights(keras_model, build_two_tower_port(), x, mapping={"left": "a"}).pairs[
            "right_2"
        ]
        == "b2"
    )
    swapped = build_two_tower_port()
    assert parity.copy_weights(keras_model, swapped, x, mapping={"left": "b"}).pairs["right"] == "a"
    assert_same_outputs(keras_model, swapped, x)  # The next layer's inputs are permuted.
    with pytest.raises(parity.InputError, match="mapping names 'middle'"):
        parity.copy_weights(keras_model, build_two_tower_port(), x, mapping={"middle": "b"})


@pytest.mark.parametrize(
    ("stack", "port", "message"),
    [
        (
            lambda: [layers.Dense(2), layers.PReLU(name="slope")],
            lambda: nn.Linear(3, 2),
            r"slope \(PReLU\)",
        ),
        (
            lambda: [layers.Dense(2)],
            lambda: nn.Sequential(nn.Linear(3, 2), nn.PReLU()),
            "1 = PReLU",
        ),
        (lambda: [layers.Dense(2)], lambda: nn.Linear(3, 5), "different shapes"),
        (lambda: [layers.Dense(2)], lambda: nn.Linear(3, 2, bias=False), "missing-bias"),
        (
            lambda: [layers.GRU(2, reset_after=False)],
            lambda: nn.GRU(3, 2, batch_first=True),
            "reset_after",
        ),
    ],
)
def test_unpairable_layer_raises_and_leaves_the_weights_unchanged(stack, port, message):
    port = port()
    initial_state = {name: tensor.clone() for name, tensor in port.state_dict().items()}
    with pytest.raises(parity.InputError, match=message):
        parity.copy_weights(build_sequential((4, 3), *stack()), port, np.ones((2, 4, 3), "float32"))
    torch.testing.assert_close(port.state_dict(), initial_state)


def build_two_head_model(activation=None):
    x = keras.Input((4,))
    return keras.Model(x, [layers.Dense(1, activation, name="a")(x), layers.Dense(1, name="b")(x)])


def build_two_head_port(forward):
    return Port(forward, p=nn.Linear(4, 1), q=nn.Linear(4, 1))


@pytest.mark.parametrize(
    ("activation", "forward"),
    [
        (None, lambda m, x: (m.p(x), m.q(x))),
        (None, lambda m, x: (m.q(x), m.p(x))[::-1]),
        (None, lambda m, x: {"b": m.q(x), "a": m.p(x)}),
        ("sigmoid", lambda m, x: (m.p(x), m.q(x))),
        ("sigmoid", lambda m, x: (m.q(x), m.p(x).sigmoid())),
    ],
)
def test_heads_of_equal_shape_are_paired_by_their_outputs(activation, forward):
    x = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
    assert parity.copy_weights(
        build_two_head_model(activation), build_two_head_port(forward), x
    ).pairs == {
        "a": "p",
        "b": "q",
    }


def test_ambiguous_pairing_warns():
    port = build_two_head_port(lambda m, x: {"first": m.p(x), "second": m.q(x)})
    x = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
    with pytest.warns(UserWarning, match="by a guess"):
        parity.copy_weights(build_two_head_model(), port, x)
    assert (
        parity.copy_weights(build_two_head_model(), port, x, mapping={"a": "q"}).pairs["b"] == "p"
    )


@pytest.mark.parametrize("name", ["mask", "position_bias", "bias_mask", "weight_mask"])
@pytest.mark.parametrize(
    ("make_layer", "make_module"),
    [
        (lambda: layers.Dense(3), lambda: nn.Linear(4, 3)),
        (layers.LayerNormalization, lambda: nn.LayerNorm(4, 1e-3)),
    ],
    ids=["Linear", "LayerNorm"],
)
def test_buffer_without_a_keras_counterpart_is_preserved(make_layer, make_module, name):
    rng = np.random.default_rng(0)
    keras_model = build_sequential((4,), make_layer())
    randomize_weights(keras_model, rng)
    module = make_module()
    module.register_buffer(name, torch.full((4,), 0.5))
    assert (
        parity.copy_weights(keras_model, module, generate_inputs(keras_model, rng)).verdict
        == "same"
    )
    assert getattr(module, name).tolist() == [0.5] * 4
    assert_same_outputs(keras_model, module, generate_inputs(keras_model, rng))


def test_parameter_without_a_keras_counterpart_is_not_paired_as_a_bias():
    module = nn.Linear(4, 3)
    module.position_bias = nn.Parameter(torch.ones(7))
    with pytest.raises(parity.InputError, match="No weights were copied"):
        parity.copy_weights(
            build_sequential((4,), layers.Dense(3)), module, np.ones((2, 4), "float32")
        )
    assert module.position_bias.tolist() == [1] * 7
