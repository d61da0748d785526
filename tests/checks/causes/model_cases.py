"""Cases for the stages from `initialization` to `forward`."""

from unittest import mock

import keras
import numpy as np
import torch
from keras import layers
from torch import nn
from torch.nn import functional as fn

import torch_side
from parity.checks import causes
from parity.checks.matching import search
from tests.checks.causes.fault_injection import (
    evaluate_fix,
    get_fix_arguments,
    register_case,
    run_snippet,
)
from tests.helpers.small import (
    Apply,
    Port,
    SelfAttention,
    X,
    apply_to_channels,
    apply_to_sequence,
    build_custom_layer,
    build_keras_model,
    run_check,
    wrap_as_sequence,
    wrap_attention,
    wrap_recurrent,
)


def check_copied_weights(fix, keras_model, port):
    if fix:
        evaluate_fix(fix, r"(parity\..*)\.$", keras_model=keras_model, model=port.model, x=X)
    return run_check(keras_model, port, epochs=0)


@register_case(causes.INITIALIZER)
def inject_torch_defaults(fix):
    port = Port()
    port.model[0].reset_parameters()
    if fix:
        run_snippet(fix, model=port.model)
    return run_check(build_keras_model(), port, epochs=0)


@register_case(causes.INITIALIZER)
def inject_other_initializers(fix):
    lstm = layers.LSTM(4, return_sequences=True, kernel_initializer="ones")
    dense = layers.Dense(16, kernel_initializer=keras.initializers.TruncatedNormal(0, 2))
    keras_model = build_keras_model(
        *wrap_as_sequence(lstm, SelfAttention(kernel_initializer="zeros")), dense
    )
    rnn = nn.LSTM(4, 4, batch_first=True)
    heads = nn.MultiheadAttention(4, 2, batch_first=True)
    port = Port(wrap_recurrent(rnn), wrap_attention(heads), nn.Linear(16, 16))
    rnn.reset_parameters()
    rnn.bias_hh_l0.requires_grad_(False)
    if fix:
        run_snippet(fix, model=port.model)
    return run_check(keras_model, port, epochs=0)


@register_case(causes.LOADED_WEIGHTS)
def inject_loaded_weights(fix):
    keras_model = build_keras_model()
    keras_model.set_weights([weight + 0.1 for weight in keras_model.get_weights()])
    return check_copied_weights(fix, keras_model, Port())


@register_case(causes.CUSTOM_INITIALIZER)
def inject_frozen_with_own_initializer(fix):
    head = layers.Dense(
        1, kernel_initializer=lambda shape, dtype: keras.ops.ones(shape), trainable=False
    )
    return check_copied_weights(
        fix, build_keras_model(head=head), Port(head=nn.Linear(16, 1).requires_grad_(False))
    )


@register_case(causes.CUSTOM_DISTRIBUTION)
def inject_own_initializer(fix):
    head = layers.Dense(1, kernel_initializer=lambda shape, dtype: keras.ops.ones(shape) / 7)
    return check_copied_weights(fix, build_keras_model(head=head), Port())


@register_case(causes.TRAINED_PORT)
def inject_trained_port(fix):
    port = Port(optimizer=torch_side.Adam)
    if not fix:
        port.train_step(torch.tensor(X), torch.ones(len(X), 1))
    return run_check(build_keras_model(optimizer="adam"), port, epochs=0)


@register_case(causes.LAYER_MISSING)
def inject_layer_missing(fix):
    ported = [nn.LayerNorm(16, 1e-3)] if fix else []
    return run_check(build_keras_model(layers.LayerNormalization()), Port(*ported), epochs=0)


@register_case(causes.LAYER_EXTRA)
def inject_layer_extra(fix):
    return run_check(build_keras_model(), Port(*([] if fix else [nn.LayerNorm(16)])), epochs=0)


@register_case(causes.SHAPE)
def inject_shape(fix):
    width = 8 if fix else 12
    port = Port(nn.Linear(16, width), head=nn.Linear(width, 1))
    return run_check(build_keras_model(layers.Dense(8)), port, epochs=0)


@register_case(causes.MISSING_BIAS)
def inject_missing_bias(fix):
    return run_check(build_keras_model(), Port(head=nn.Linear(16, 1, bias=bool(fix))), epochs=0)


@register_case(causes.EXTRA_BIAS)
def inject_extra_bias(fix):
    keras_model = build_keras_model(head=layers.Dense(1, use_bias=False))
    return run_check(keras_model, Port(head=nn.Linear(16, 1, bias=not fix)))


@register_case(causes.RESET_AFTER)
def inject_reset_after(fix):
    gru = layers.GRU(4, return_sequences=True, **get_fix_arguments(fix, {"reset_after": False}))
    port = Port(wrap_recurrent(nn.GRU(4, 4, batch_first=True)))
    return run_check(build_keras_model(*wrap_as_sequence(gru)), port, epochs=0)


@register_case(causes.UNSUPPORTED_LAYER)
def inject_weight_normalization(fix):
    linear = nn.Linear(16, 16)
    port = Port(linear)
    if not fix:
        nn.utils.parametrizations.weight_norm(linear)
    return run_check(build_keras_model(layers.Dense(16)), port, epochs=0)


def check_gate_activation(activation, fix=None):
    rnn = evaluate_fix(fix, r"Use (.*)\.$") if fix else nn.LSTM(4, 4, batch_first=True)
    rnn.bias_hh_l0.requires_grad_(False)
    layer = layers.LSTM(4, return_sequences=True, recurrent_activation=activation)
    return run_check(
        build_keras_model(*wrap_as_sequence(layer)), Port(wrap_recurrent(rnn)), epochs=0
    )


@register_case(causes.HARD_SIGMOID)
def inject_hard_sigmoid(fix):
    return check_gate_activation("hard_sigmoid", fix)


@register_case(causes.RECURRENT_ACTIVATION)
def inject_recurrent_activation(fix):
    return check_gate_activation("softsign", fix)


@register_case(causes.CUSTOM_CELL_ACTIVATION)
def inject_custom_cell_activation(fix):
    return check_gate_activation(evaluate_fix(fix, r"=('.*')") if fix else lambda x: x / 2)


@register_case(causes.PAIRED_BY_SHAPE)
def inject_spectral_normalization(fix):
    linear = nn.Linear(16, 16)
    port = Port(linear)
    if not fix:
        nn.utils.parametrizations.spectral_norm(linear)
    return run_check(build_keras_model(layers.Dense(16)), port, epochs=0)


@register_case(causes.ACTIVATION)
def inject_activation(fix):
    module = evaluate_fix(fix, r"Use (.*)\.$") if fix else nn.LeakyReLU()
    return run_check(build_keras_model(layers.LeakyReLU()), Port(module))


@register_case(causes.ACTIVATION_MISSING)
def inject_activation_missing(fix):
    added = [evaluate_fix(fix, r"Add (.*) after")] if fix else []
    return run_check(build_keras_model(layers.Dense(16, "gelu")), Port(nn.Linear(16, 16), *added))


@register_case(causes.ACTIVATION_EXTRA)
def inject_activation_extra(fix):
    extra = [] if fix else [nn.GELU()]
    return run_check(build_keras_model(layers.Dense(16)), Port(nn.Linear(16, 16), *extra))


def check_convolution(keras_options, torch_options, preprocess=lambda x: x):
    pooled = [layers.Reshape((4, 4)), layers.Conv1D(16, 2, **keras_options)]
    module = nn.Conv1d(4, 16, 2, **torch_options)
    port = Port(
        apply_to_sequence(lambda self, x: self.inner(preprocess(x.mT)).mean(2), inner=module)
    )
    return run_check(build_keras_model(*pooled, layers.GlobalAveragePooling1D()), port, epochs=0)


@register_case(causes.PADDING)
def inject_padding(fix):
    if not fix:
        return check_convolution({"padding": "causal"}, {"padding": "same"})
    options = evaluate_fix(fix, r"with padding=(\d)")
    return check_convolution(
        {"padding": "causal"}, {"padding": options}, build_padding_from_fix(fix)
    )


def build_padding_from_fix(fix):
    return lambda x: evaluate_fix(fix, r"call (.*) before", x=x)


@register_case(causes.STRIDE)
def inject_stride(fix):
    return check_convolution({"strides": 2}, get_fix_arguments(fix, {}))


@register_case(causes.DILATION)
def inject_dilation(fix):
    return check_convolution({"dilation_rate": 2}, get_fix_arguments(fix, {}))


@register_case(causes.HEADS)
def inject_heads(fix):
    module = nn.MultiheadAttention(4, **get_fix_arguments(fix, {"num_heads": 1}), batch_first=True)
    return run_check(
        build_keras_model(*wrap_as_sequence(SelfAttention())), Port(wrap_attention(module))
    )


@register_case(causes.LAYER_OPTION)
def inject_layer_option(fix):
    module = nn.GroupNorm(**get_fix_arguments(fix, {"num_groups": 4}), num_channels=16, eps=1e-3)
    return run_check(build_keras_model(layers.GroupNormalization(2)), Port(module))


@register_case(causes.NORMALIZATION_EPSILON)
def inject_normalization_epsilon(fix):
    module = nn.LayerNorm(16, **get_fix_arguments(fix, {}))
    return run_check(build_keras_model(layers.LayerNormalization()), Port(module))


def check_normalization_mode(keras_model, norm, norm_trains):
    port = Port(norm).override(
        before_step=lambda self: (self.model.train(), norm.train(norm_trains))
    )
    return run_check(keras_model, port)


@register_case(causes.FROZEN_NORMALIZATION)
def inject_frozen_normalization(fix):
    keras_model = build_keras_model(layers.BatchNormalization(trainable=False))
    return check_normalization_mode(
        keras_model, torch_side.BatchNormalization(16).requires_grad_(False), not fix
    )


@register_case(causes.EVALUATION_MODE)
def inject_evaluation_mode(fix):
    keras_model = build_keras_model(layers.BatchNormalization())
    return check_normalization_mode(keras_model, torch_side.BatchNormalization(16), bool(fix))


@register_case(causes.BATCH_FIRST)
def inject_batch_first(fix):
    keras_model = build_keras_model(*wrap_as_sequence(layers.GRU(4, return_sequences=True)))
    return run_check(
        keras_model, Port(wrap_recurrent(nn.GRU(4, 4, **get_fix_arguments(fix, {})))), epochs=0
    )


@register_case(causes.DROPOUT_RATE)
def inject_dropout_rate(fix):
    rate = evaluate_fix(fix, r"to (.*)\.$") if fix else 0.5
    return run_check(build_keras_model(layers.Dropout(0.2)), Port(nn.Dropout(rate)))


def build_dropout_from_fix(fix, pattern):
    """Return a module for the code in `fix`: a constructor, or an expression in `x` and `self`."""
    if "nn." in fix.fix:
        return evaluate_fix(fix, pattern)
    return Apply(lambda self, x: evaluate_fix(fix, pattern, self=self, x=x))


def check_dropout_kind(fix, layer):
    module = build_dropout_from_fix(fix, r"Use (.*)\.$") if fix else nn.Dropout(0.3)
    return run_check(build_keras_model(layer), Port(module))


@register_case(causes.DROPOUT_KIND)
def inject_gaussian_dropout(fix):
    return check_dropout_kind(fix, layers.GaussianDropout(0.3))


@register_case(causes.DROPOUT_KIND)
def inject_alpha_dropout(fix):
    return check_dropout_kind(fix, layers.AlphaDropout(0.3))


@register_case(causes.DROPOUT_KIND)
def inject_stochastic_depth(fix):
    return check_dropout_kind(fix, layers.Dropout(0.3, noise_shape=(None, 1)))


@register_case(causes.DROPOUT_KIND)
def inject_spatial_dropout(fix):
    module = build_dropout_from_fix(fix, r"Use (.*)\.$") if fix else nn.Dropout(0.3)
    return run_check(
        build_keras_model(*wrap_as_sequence(layers.SpatialDropout1D(0.3))),
        Port(apply_to_channels(module)),
    )


@register_case(causes.DROPOUT_KIND)
def inject_dropout_of_a_recurrent_layer(fix):
    drop = build_dropout_from_fix(fix, r"Use (.*)\.$") if fix else nn.Dropout(0.3)
    gru = nn.GRU(4, 4, batch_first=True)
    port = Port(apply_to_sequence(lambda self, x: self.gru(self.drop(x))[0], gru=gru, drop=drop))
    layer = layers.GRU(4, return_sequences=True, dropout=0.3)
    return run_check(build_keras_model(*wrap_as_sequence(layer)), port, epochs=1)


@register_case(causes.DROPOUT_PLACEMENT)
def inject_dropout_too_early(fix):
    modules = [nn.Dropout(0.2), nn.Linear(16, 16)]
    keras_model = build_keras_model(layers.Dense(16), layers.Dropout(0.2))
    return run_check(keras_model, Port(*(modules[::-1] if fix else modules)))


@register_case(causes.DROPOUT_PLACEMENT)
def inject_dropout_too_late(fix):
    modules = [nn.Linear(16, 16), nn.Dropout(0.2)]
    keras_model = build_keras_model(layers.Dropout(0.2), layers.Dense(16))
    return run_check(keras_model, Port(*(modules[::-1] if fix else modules)))


@register_case(causes.DROPOUT_MISSING)
def inject_dropout_missing(fix):
    added = [build_dropout_from_fix(fix, r"Put (.*) where")] if fix else []
    return run_check(build_keras_model(layers.Dropout(0.2)), Port(*added))


@register_case(causes.DROPOUT_MISSING)
def inject_gaussian_noise_missing(fix):
    added = [build_dropout_from_fix(fix, r"Put (.*) where")] if fix else []
    return run_check(build_keras_model(layers.GaussianNoise(0.2)), Port(*added))


def check_recurrent_dropout(port):
    layer = layers.GRU(4, return_sequences=True, dropout=0.1, recurrent_dropout=0.2)
    return run_check(build_keras_model(*wrap_as_sequence(layer)), port, epochs=0)


@register_case(causes.RECURRENT_DROPOUT)
def inject_recurrent_dropout(fix):
    gru = evaluate_fix(fix, r"Use (.*)\.$") if fix else nn.GRU(4, 4, batch_first=True)
    return check_recurrent_dropout(Port(wrap_recurrent(gru)))


@register_case(causes.RECURRENT_RATE)
def inject_recurrent_rate(fix):
    rates = get_fix_arguments(fix, {"dropout": 0.1, "recurrent_dropout": 0.21})
    return check_recurrent_dropout(Port(wrap_recurrent(torch_side.GRU(4, 4, **rates))))


@register_case(causes.RECURRENT_EVALUATION_MODE)
def inject_recurrent_evaluation_mode(fix):
    port = Port(wrap_recurrent(torch_side.GRU(4, 4, dropout=0.1, recurrent_dropout=0.2)))
    if not fix:
        port.override(before_step=lambda self: self.model.train()[2].eval())
    return check_recurrent_dropout(port)


@register_case(causes.DROPOUT_EXTRA)
def inject_dropout_extra(fix):
    return run_check(build_keras_model(), Port(*([] if fix else [nn.Dropout(0.2)])))


def build_keras_noise():
    return build_custom_layer(
        lambda x, _, seed: x + keras.random.normal(keras.ops.shape(x), seed=seed)
    )


def build_torch_noise():
    return Apply(lambda self, x: x + torch.randn_like(x))


@register_case(causes.NOISE_MISSING)
def inject_noise_missing(fix):
    return run_check(
        build_keras_model(build_keras_noise()), Port(*([build_torch_noise()] if fix else []))
    )


@register_case(causes.NOISE_EXTRA)
def inject_noise_extra(fix):
    in_training = Apply(lambda self, x: x + self.training * torch.randn_like(x))
    return run_check(build_keras_model(), Port(*([] if fix else [in_training])))


@register_case(causes.RANDOMNESS)
def inject_randomness(fix):
    def add_numpy_noise(self, x):
        return x + self.training * 0.2 * torch.tensor(np.random.randn(*x.shape), dtype=x.dtype)

    def add_torch_noise(self, x):
        return x + self.training * 0.2 * torch.randn_like(x)

    return run_check(
        build_keras_model(layers.GaussianNoise(0.2)),
        Port(Apply(add_torch_noise if fix else add_numpy_noise)),
    )


def check_random_flip(probability):
    """Check a port that flips 2x2 images with `probability`, where Keras uses 0.5."""
    keras.utils.set_random_seed(0)
    stack = [layers.Reshape((2, 2, 1)), layers.RandomFlip("horizontal"), layers.Flatten()]
    keras_model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(1)])
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")

    def compute_loss(self, x, y):
        if self.model.training and probability:
            flipped = torch.tensor(np.random.rand(len(x), 1) < probability)
            x = torch.where(flipped, x.view(-1, 2, 2).flip(2).flatten(1), x)
        return fn.mse_loss(self.model(x), y)

    return run_check(keras_model, Port(model=nn.Linear(4, 1)).override(compute_loss=compute_loss))


@register_case(causes.AUGMENTATION)
def inject_augmentation(fix):
    return check_random_flip(0.5 if fix else 0.3)


@register_case(causes.AUGMENTATION_UNSEEN)
def inject_augmentation_unseen(fix):
    return check_random_flip(0.5 if fix else 0)


@register_case(causes.LAYER_UNKNOWN)
def inject_layer_unknown(fix):
    class Doubled(nn.Linear):
        def forward(self, x):
            return super().forward(x if fix else 2 * x)

    return run_check(build_keras_model(layers.Dense(16)), Port(Doubled(16, 16)), epochs=0)


@register_case(causes.LAYER_OPTION)
def inject_nonlinearity(fix):
    rnn = nn.RNN(4, 4, batch_first=True, **get_fix_arguments(fix, {}))
    rnn.bias_hh_l0.requires_grad_(False)
    layer = layers.SimpleRNN(4, activation="relu", return_sequences=True)
    return run_check(
        build_keras_model(*wrap_as_sequence(layer)), Port(wrap_recurrent(rnn)), epochs=0
    )


@register_case(causes.FORWARD_UNKNOWN)
def inject_forward_unknown(fix):
    order = [1, 0, 2, 3] if fix else [0, 1, 2, 3]
    keras_model = build_keras_model(
        layers.Lambda(lambda x: keras.ops.take(x, [1, 0, 2, 3] * 4, axis=1))
    )
    return run_check(keras_model, Port(Apply(lambda self, x: x[:, order * 4])))


@register_case(causes.SEVERAL_PASSES)
def inject_several_passes(fix):
    def train_on_half_batches(self, x, y):
        self.model.train()
        losses = []
        for part, targets in zip(x.chunk(2), y.chunk(2), strict=True):
            losses.append(self.compute_loss(part, targets) / 2)
            losses[-1].backward()
        self.update()
        return sum(losses)

    port = Port(nn.Dropout(0.2))
    return run_check(
        build_keras_model(layers.Dropout(0.2)),
        port if fix else port.override(train_step=train_on_half_batches),
    )


@register_case(causes.AMBIGUOUS_PAIRING)
def inject_ambiguous_pairing(fix):
    """The port runs five identical branches in reverse, and the search is limited to 2 failures."""
    keras.utils.set_random_seed(0)
    x = keras.Input((4,))
    branches = [layers.Dense(2, name=f"branch_{n}")(x) for n in range(5)]
    keras_model = keras.Model(x, layers.Dense(1)(layers.Concatenate()(branches)))
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")

    def forward(self, x):
        return self.head(torch.cat([branch(x) for branch in self.branches[::-1]][::-1], 1))

    modules = nn.ModuleList(nn.Linear(4, 2) for _ in range(5))
    port = Port(model=Apply(forward, branches=modules, head=nn.Linear(10, 1)))
    mapping = {f"branch_{n}": f"branches.{n}" for n in range(5)} if fix else None
    with mock.patch.object(search, "_MAX_FAILED_TRIALS", 2):
        return run_check(keras_model, port, mapping=mapping, epochs=0)


@register_case(causes.NOT_COMPARED)
def inject_not_compared(fix):
    port = Port(Apply(lambda self, x: x * 1.5))
    accept = ["forward", "gradients", "validation"] if fix else ["forward", "validation"]
    return run_check(build_keras_model(), port, accept=accept)
