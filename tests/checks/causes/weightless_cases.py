"""Cases for the operations between the layers with weights."""

import keras
import numpy as np
import tensorflow as tf
import torch
from keras import layers
from torch import nn
from torch.nn import functional as fn

from parity.checks import causes
from tests.checks.causes.fault_injection import evaluate_fix, register_case
from tests.helpers.small import (
    Apply,
    Port,
    SelfAttention,
    X,
    apply_to_sequence,
    build_keras_model,
    run_check,
    wrap_as_sequence,
)


def check_image_layer(layer, faulty_module, fix, feature_count):
    def forward(self, x):
        x = x.view(-1, 4, 4, 1).permute(0, 3, 1, 2)
        return (evaluate_fix(fix, r"Use (.*)\.$", x=x) if fix else faulty_module(x)).flatten(1)

    keras_model = build_keras_model(layers.Reshape((4, 4, 1)), layer, layers.Flatten())
    return run_check(keras_model, Port(Apply(forward), head=nn.Linear(feature_count, 1)))


@register_case(causes.POOLING_KIND)
def inject_max_for_average(fix):
    return check_image_layer(layers.AveragePooling2D(2), nn.MaxPool2d(2), fix, 4)


@register_case(causes.POOLING_PADDING)
def inject_even_padding_for_max_pooling(fix):
    return check_image_layer(layers.MaxPooling2D(3, 2, "same"), nn.MaxPool2d(3, 2, 1), fix, 4)


@register_case(causes.POOLING_PADDING)
def inject_padding_in_the_average(fix):
    return check_image_layer(layers.AveragePooling2D(3, 2, "same"), nn.AvgPool2d(3, 2, 1), fix, 4)


@register_case(causes.UPSAMPLING)
def inject_nearest_for_bilinear(fix):
    layer = layers.UpSampling2D(interpolation="bilinear")
    return check_image_layer(layer, nn.Upsample(scale_factor=2), fix, 64)


@register_case(causes.UPSAMPLING)
def inject_bicubic_kernel_of_torch(fix):
    layer = layers.UpSampling2D(interpolation="bicubic")
    return check_image_layer(layer, nn.Upsample(scale_factor=2, mode="bicubic"), fix, 64)


@register_case(causes.INTERPOLATION)
def inject_lanczos(fix):
    layer = layers.UpSampling2D(interpolation="bilinear" if fix else "lanczos5")
    return check_image_layer(layer, nn.Upsample(scale_factor=2, mode="bilinear"), None, 64)


@register_case(causes.SOFTMAX_AXIS)
def inject_softmax_over_the_features(fix):
    softmax = nn.Softmax(evaluate_fix(fix, r"dim=(.*)\.$") if fix else -1)
    keras_model = build_keras_model(layers.Reshape((2, 8)), layers.Softmax(1), layers.Flatten())
    return run_check(keras_model, Port(nn.Unflatten(1, (2, 8)), softmax, nn.Flatten()), epochs=0)


@register_case(causes.SOFTMAX_AXIS)
def inject_softmax_over_the_attention_heads(fix):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((4,))
    query, key, value = (layers.Reshape((2, 3, 4))(layers.Dense(24)(inputs)) for _ in range(3))
    scores = layers.Softmax()(query @ keras.ops.swapaxes(key, 2, 3))
    keras_model = keras.Model(inputs, layers.Dense(1)(layers.Flatten()(scores @ value)))
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")
    dim = evaluate_fix(fix, r"dim=(.*)\.$") if fix else 1

    def forward(self, x):
        query, key, value = (linear(x).view(-1, 2, 3, 4) for linear in (self.q, self.k, self.v))
        return self.head(((query @ key.mT).softmax(dim) @ value).flatten(1))

    model = Apply(forward, head=nn.Linear(24, 1), **{name: nn.Linear(4, 24) for name in "qkv"})
    return run_check(keras_model, Port(model=model), epochs=0)


@register_case(causes.TIME_STEP)
def inject_last_step_of_both_directions(fix):
    def forward(self, x):
        sequence, h = self.rnn(x)
        return evaluate_fix(fix, r"pass on (.*)\.$", h=h) if fix else sequence[:, -1]

    rnn = nn.GRU(4, 8, batch_first=True, bidirectional=True)
    keras_model = build_keras_model(*wrap_as_sequence(layers.Bidirectional(layers.GRU(8))))
    return run_check(keras_model, Port(apply_to_sequence(forward, rnn=rnn)), epochs=0)


@register_case(causes.ATTENTION_SCALE)
def inject_attention_scale(fix):
    scale = 0.5 / (evaluate_fix(fix, r"by (\S+)\. ") if fix else 1)

    def forward(self, x):
        heads = (linear(x).view(-1, 4, 2, 2).transpose(1, 2) for linear in (self.q, self.k, self.v))
        mixed = fn.scaled_dot_product_attention(*heads, scale=scale)
        return self.out(mixed.transpose(1, 2).flatten(2))

    port = Port(
        apply_to_sequence(forward, **{name: nn.Linear(4, 4) for name in ("q", "k", "v", "out")})
    )
    return run_check(build_keras_model(*wrap_as_sequence(SelfAttention())), port, epochs=0)


@register_case(causes.LOST_MASK)
def inject_padding_in_the_mean(fix):
    def forward(self, ids):
        kept = (ids != 0 if fix else ids >= 0)[..., None]
        return self.head((self.table(ids) * kept).sum(1) / kept.sum(1))

    keras.utils.set_random_seed(0)
    table = layers.Embedding(9, 4, mask_zero=True)
    keras_model = keras.Sequential(
        [keras.Input((4,), dtype="int32"), table, layers.GlobalAveragePooling1D(), layers.Dense(1)]
    )
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")
    ids = (abs(X) * 2).astype(int).clip(0, 7) + np.array([1, 1, 0, 0])
    port = Port(model=Apply(forward, table=nn.Embedding(9, 4), head=nn.Linear(4, 1)))
    return run_check(keras_model, port, x=ids)


def check_rescaling(scale, **options):
    keras.utils.set_random_seed(0)
    keras_model = keras.Sequential([keras.Input((4,)), layers.Rescaling(0.5, -1), layers.Dense(1)])
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")
    model = Apply(lambda self, x: self.head(scale(x)), head=nn.Linear(4, 1))
    return run_check(keras_model, Port(model=model), **options)


@register_case(causes.INPUT_SCALING)
def inject_input_scaling(fix):
    return check_rescaling(
        lambda x: evaluate_fix(fix, r"must be (.*)\.$", x=x / 4) if fix else x / 4
    )


@register_case(causes.PREPROCESSING)
def inject_scaling_in_the_data(fix):
    return check_rescaling(lambda x: x, accept=[fix.name] if fix else [])


@register_case(causes.SCALE)
def inject_scale(fix):
    factor = 4 / (evaluate_fix(fix, r"by (.*)\.$") if fix else 1)
    return run_check(build_keras_model(), Port(Apply(lambda self, x: x * factor)))


@register_case(causes.FIXED_SEED)
def inject_seeded_in_each_step(fix):
    def prepare_step(self):
        self.model.train()
        if not fix:
            torch.manual_seed(0)

    return run_check(
        build_keras_model(layers.Dropout(0.5)),
        Port(nn.Dropout()).override(before_step=prepare_step),
    )


@register_case(causes.PIXEL_SHUFFLE)
def inject_depth_to_space(fix):
    def forward(self, x):
        x = x.view(-1, 1, 2, 8).permute(0, 3, 1, 2)
        x = evaluate_fix(fix, r": (.*) before", x=x, r=2) if fix else x
        return self.conv(fn.pixel_shuffle(x, 2)).flatten(1)

    shuffle = layers.Lambda(lambda x: tf.nn.depth_to_space(x, 2))
    keras_model = build_keras_model(
        layers.Reshape((1, 2, 8)), shuffle, layers.Conv2D(2, 1), layers.Flatten()
    )
    return run_check(keras_model, Port(Apply(forward, conv=nn.Conv2d(2, 2, 1))))
