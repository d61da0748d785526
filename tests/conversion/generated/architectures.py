"""Draw the data and the hidden layers of a model. `{name}` stands for a setting of the script."""

from typing import NamedTuple


class Block(NamedTuple):
    """Layers under a `for` or an `if`."""

    header: str
    layers: list[str]


class Architecture(NamedTuple):
    data: str
    """The expression for the inputs."""
    shape: str
    layers: list[str | Block]
    """The last layer outputs vectors."""


def draw_optional(rng, *choices, probability=0.5):
    return [rng.choice(choices)] if rng.random() < probability else []


def draw_activation(rng):
    name = rng.choice(["relu", "relu", "tanh", "elu", "selu", "gelu", "swish", "sigmoid"])
    return f'activation="{name}"'


def draw_dense(rng, units):
    extras = draw_optional(
        rng,
        'kernel_initializer="he_normal"',
        'kernel_initializer="he_uniform"',
        "kernel_regularizer=keras.regularizers.l2(1e-3)",
        "kernel_regularizer=keras.regularizers.L1L2(l1=1e-4, l2=1e-3)",
        "use_bias=False",
        probability=0.3,
    )
    if rng.random() < 0.7:
        return [f"Dense({', '.join([units, draw_activation(rng), *extras])})"]
    activation = rng.choice(['Activation("relu")', "LeakyReLU(0.1)", "ReLU()", "PReLU()", "ELU()"])
    normalization = draw_optional(rng, "BatchNormalization()", "LayerNormalization()")
    return [f"Dense({', '.join([units, *extras])})", *normalization, activation]


def draw_dropout(rng, *others):
    layers = draw_optional(rng, "Dropout({dropout})", "Dropout(0.25)", *others)
    return [Block("if {use_dropout}:", layers)] if layers and rng.random() < 0.4 else layers


def draw_mlp(rng):
    layers = draw_dense(rng, "{units}") + draw_dropout(rng, "GaussianNoise(0.1)")
    layers += rng.choice(
        [
            draw_dense(rng, "{units} // 2"),
            [Block("for width in [12, 6]:", draw_dense(rng, "width"))],
            [Block("for index in range({depth}):", draw_dense(rng, "{units} // (index + 1)"))],
        ]
    )
    return Architecture("rng.normal(size=(ROWS, 6))", rng.choice(["(6,)", "x.shape[1:]"]), layers)


def draw_cnn(rng):
    is_image = rng.random() < 0.7
    rank = "2D" if is_image else "1D"

    def draw_convolution(filters, paddings):
        kind = rng.choice(["Conv", "Conv", "Conv", "SeparableConv"])
        options = [filters, rng.choice(["2", "3"]), f'padding="{rng.choice(paddings)}"']
        options += [*draw_optional(rng, "strides=2", probability=0.2), draw_activation(rng)]
        normalization = draw_optional(rng, "BatchNormalization()", probability=0.3)
        return [f"{kind}{rank}({', '.join(options)})", *normalization]

    layers = draw_optional(rng, "Rescaling(1 / 2)", f"ZeroPadding{rank}(1)", probability=0.3)
    layers += draw_convolution("4", ["same", "valid"])
    layers += draw_optional(rng, f"MaxPooling{rank}(2)", f"AveragePooling{rank}(pool_size=2)")
    layers += draw_dropout(rng, f"SpatialDropout{rank}(0.2)")
    repeated = Block("for filters in (4, 6):", draw_convolution("filters", ["same"]))
    layers += rng.choice([[repeated], draw_convolution("{units} // 2", ["same"])])
    layers += [rng.choice(["Flatten()", f"GlobalAveragePooling{rank}()", f"GlobalMaxPool{rank}()"])]
    layers += draw_dense(rng, "{units}") * rng.randrange(2)
    shape = rng.choice(["(9, 8, 1)", "(8, 8, 3)"]) if is_image else "(12, 3)"
    return Architecture(f"rng.normal(size=(ROWS, *{shape}))", shape, layers)


def draw_recurrent_layer(rng, *options):
    extras = draw_optional(
        rng, "dropout=0.2", "recurrent_dropout=0.2", 'activation="relu"', probability=0.3
    )
    kind = rng.choice(["LSTM", "LSTM", "GRU", "SimpleRNN"])
    layer = f"{kind}({', '.join([rng.choice(['{units}', '5']), *options, *extras])})"
    return f"Bidirectional({layer})" if rng.random() < 0.25 else layer


def draw_recurrent_stack(rng, allows_loop=True):
    sequence = draw_recurrent_layer(rng, "return_sequences=True")
    repeated = draw_recurrent_layer(rng, "return_sequences=index < {depth} - 1")
    stacks = [
        [draw_recurrent_layer(rng)],
        [sequence, *draw_dropout(rng), draw_recurrent_layer(rng)],
        [sequence, "TimeDistributed(Dense(4))", "GlobalAveragePooling1D()"],
    ]
    return rng.choice(stacks + [[Block("for index in range({depth}):", [repeated])]] * allows_loop)


def draw_recurrent(rng):
    layers = draw_optional(rng, 'Conv1D(4, 2, padding="causal")', probability=0.2)
    layers += draw_recurrent_stack(rng) + draw_dropout(rng)
    shape = rng.choice(["(6, 3)", "(x.shape[1], x.shape[2])", "(None, 3)"])
    return Architecture("rng.normal(size=(ROWS, 6, 3))", shape, layers)


def draw_embedding(rng):
    has_mask = rng.random() < 0.4
    layers = [f"Embedding(20, {{units}}{', mask_zero=True' * has_mask})"]
    layers += draw_dropout(rng, "SpatialDropout1D(0.2)")
    layers += rng.choice(
        [
            draw_recurrent_stack(rng, allows_loop=not has_mask),
            draw_recurrent_stack(rng, allows_loop=not has_mask),
            ["GlobalAveragePooling1D()", *draw_dense(rng, "6")],
            ['Conv1D(6, 3, activation="relu")', "GlobalMaxPooling1D()"],
            ["Flatten()"],
        ]
    )
    data = "rng.integers(1, 20, (ROWS, 7)) * (np.arange(7) < rng.integers(3, 8, (ROWS, 1)))"
    return Architecture(data, "(7,)", layers)


FAMILIES = (draw_mlp, draw_cnn, draw_recurrent, draw_embedding)
