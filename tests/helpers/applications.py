"""Correct ports of full-size models. Each builder returns the arguments of `parity.check_port`.

The last fifth of the `sample_count` samples is the validation set.
"""

import math

import keras
import numpy as np
import torch
from keras import layers
from torch import nn
from torch.nn import functional

import torch_side
from torch_side import BatchNormalization

LOSS = "sparse_categorical_crossentropy"
TRUNCATED_STD = 0.87962566103423978
"""The std of a standard normal truncated at 2. Keras divides its std by this value."""


def build_resnet50(size=224, class_count=10, sample_count=80, batch_size=32, epochs=0):
    seed_everything()
    shape = (size, size, 3)
    keras_model = keras.applications.ResNet50(weights=None, input_shape=shape, classes=class_count)
    keras_model.compile(keras.optimizers.SGD(0.001, momentum=0.9), LOSS)
    model = torch_side.init_like_keras(ResNet50(class_count))
    optimizer = torch_side.SGD(model.parameters(), 0.001, momentum=0.9)
    x = generate_images(sample_count, size, -1, 1)
    data = label_and_split(x, class_count) | {"batch_size": batch_size, "epochs": epochs}
    return {"keras_model": keras_model, **build_training_code(model, optimizer), **data}


def build_mobilenet_v2(size=224, class_count=10, sample_count=80, batch_size=32, epochs=0):
    seed_everything()
    shape = (size, size, 3)
    keras_model = keras.applications.MobileNetV2(
        weights=None, input_shape=shape, classes=class_count
    )
    keras_model.compile("rmsprop", LOSS)
    model = torch_side.init_like_keras(MobileNetV2(class_count))
    optimizer = torch_side.RMSprop(model.parameters())
    x = generate_images(sample_count, size, -1, 1)
    data = label_and_split(x, class_count) | {"batch_size": batch_size, "epochs": epochs}
    return {"keras_model": keras_model, **build_training_code(model, optimizer), **data}


def build_efficientnet_b0(size=224, class_count=10, sample_count=80, batch_size=32, epochs=0):
    seed_everything()
    keras_model = keras.applications.EfficientNetB0(
        weights=None, input_shape=(size, size, 3), classes=class_count
    )
    keras_model.compile("adam", LOSS)
    model = init_like_efficientnet(EfficientNetB0(class_count))
    optimizer = torch_side.Adam(model.parameters())
    x = generate_images(sample_count, size, 0, 255)
    data = label_and_split(x, class_count) | {"batch_size": batch_size, "epochs": epochs}
    return {"keras_model": keras_model, **build_training_code(model, optimizer), **data}


def build_transformer(
    depth=12,
    width=768,
    heads=12,
    hidden=3072,
    vocabulary=30522,
    length=128,
    class_count=10,
    sample_count=80,
    batch_size=32,
    epochs=0,
):
    seed_everything()
    sizes = depth, width, heads, hidden, vocabulary, length, class_count
    keras_model = build_keras_encoder(*sizes)
    keras_model.compile(keras.optimizers.AdamW(2e-5), LOSS)
    model = torch_side.init_like_keras(Encoder(*sizes))
    optimizer = torch_side.AdamW(model.parameters(), 2e-5)
    x = np.random.default_rng(0).integers(vocabulary, size=(sample_count, length))
    data = label_and_split(x, class_count) | {"batch_size": batch_size, "epochs": epochs}
    return {"keras_model": keras_model, **build_training_code(model, optimizer), **data}


def seed_everything():
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)


def generate_images(sample_count, size, low, high):
    return (
        np.random.default_rng(0).uniform(low, high, (sample_count, size, size, 3)).astype("float32")
    )


def label_and_split(x, class_count):
    y = np.random.default_rng(1).integers(class_count, size=len(x))
    split_index = len(x) - len(x) // 5
    return {
        "train": (x[:split_index], y[:split_index]),
        "validation": (x[split_index:], y[split_index:]),
    }


def build_training_code(model, optimizer):
    def train_step(x, y):
        model.train()
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    @torch.no_grad()
    def validate(batches):
        model.eval()
        mean = torch_side.Mean()
        for x, y in batches:
            mean.update(functional.cross_entropy(model(x), y), weight=len(x))
        return {"val_loss": mean.result()}

    return {
        "torch_model": model,
        "optimizer": optimizer,
        "train_step": train_step,
        "validate": validate,
    }


def build_resnet_conv(in_channels, out_channels, kernel_size, stride=1):
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2),
        BatchNormalization(out_channels, epsilon=1.001e-5),
    )


class Bottleneck(nn.Module):
    def __init__(self, in_channels, width, stride):
        super().__init__()
        # Keras applies the stride in the first convolution.
        self.reduce = build_resnet_conv(in_channels, width, 1, stride)
        self.conv = build_resnet_conv(width, width, 3)
        self.expand = build_resnet_conv(width, 4 * width, 1)
        self.shortcut = nn.Identity()
        if in_channels != 4 * width:
            self.shortcut = build_resnet_conv(in_channels, 4 * width, 1, stride)

    def forward(self, x):
        branch = functional.relu(self.reduce(x))
        branch = functional.relu(self.conv(branch))
        return functional.relu(self.expand(branch) + self.shortcut(x))


class ResNet50(nn.Module):
    STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))  # width, block_count, stride

    def __init__(self, class_count):
        super().__init__()
        self.stem = nn.Sequential(build_resnet_conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential()
        in_channels = 64
        for width, block_count, stride in self.STAGES:
            for index in range(block_count):
                self.blocks.append(Bottleneck(in_channels, width, stride if index == 0 else 1))
                in_channels = 4 * width
        self.head = nn.Linear(in_channels, class_count)

    def forward(self, x):
        x = self.blocks(self.stem(x.permute(0, 3, 1, 2)))
        return self.head(x.mean((2, 3)))


class PadForStride2(nn.Module):
    """Applies Keras's "same" padding for stride 2: an even dimension gets one less leading zero."""

    def __init__(self, kernel_size):
        super().__init__()
        self.padding = kernel_size // 2

    def forward(self, x):
        top, left = (self.padding - 1 + side % 2 for side in x.shape[2:])
        return functional.pad(x, (left, self.padding, top, self.padding))


def build_mobile_conv(in_channels, out_channels, kernel_size, stride=1, groups=1, momentum=0.99):
    stack = nn.Sequential()
    padding = kernel_size // 2
    if stride == 2:
        stack.append(PadForStride2(kernel_size))
        padding = 0
    stack.append(
        nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False
        )
    )
    return stack.append(BatchNormalization(out_channels, momentum))


class InvertedResidual(nn.Module):
    def __init__(self, in_channels, out_channels, expansion, stride):
        super().__init__()
        width = in_channels * expansion
        self.has_skip = stride == 1 and in_channels == out_channels
        self.branch = nn.Sequential()
        if expansion > 1:
            self.branch.extend(
                [build_mobile_conv(in_channels, width, 1, momentum=0.999), nn.ReLU6()]
            )
        self.branch.append(build_mobile_conv(width, width, 3, stride, groups=width, momentum=0.999))
        self.branch.extend([nn.ReLU6(), build_mobile_conv(width, out_channels, 1, momentum=0.999)])

    def forward(self, x):
        return x + self.branch(x) if self.has_skip else self.branch(x)


class MobileNetV2(nn.Module):
    STAGES = (  # out_channels, block_count, expansion, stride
        (16, 1, 1, 1),
        (24, 2, 6, 2),
        (32, 3, 6, 2),
        (64, 4, 6, 2),
        (96, 3, 6, 1),
        (160, 3, 6, 2),
        (320, 1, 6, 1),
    )

    def __init__(self, class_count):
        super().__init__()
        self.features = nn.Sequential(build_mobile_conv(3, 32, 3, 2, momentum=0.999), nn.ReLU6())
        in_channels = 32
        for out_channels, block_count, expansion, stride in self.STAGES:
            for index in range(block_count):
                block = InvertedResidual(
                    in_channels, out_channels, expansion, stride if index == 0 else 1
                )
                self.features.append(block)
                in_channels = out_channels
        self.features.extend([build_mobile_conv(in_channels, 1280, 1, momentum=0.999), nn.ReLU6()])
        self.head = nn.Linear(1280, class_count)

    def forward(self, x):
        x = self.features(x.permute(0, 3, 1, 2))
        return self.head(x.mean((2, 3)))


class DropPath(nn.Module):
    """Stochastic depth: drops a residual branch for whole samples."""

    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        if not self.training:
            return x
        keep_probability = 1 - self.rate
        mask = x.new_empty(len(x), 1, 1, 1).bernoulli_(keep_probability)
        return x * mask / keep_probability


class SqueezeExcite(nn.Module):
    def __init__(self, width, squeezed):
        super().__init__()
        self.reduce = nn.Conv2d(width, squeezed, 1)
        self.expand = nn.Conv2d(squeezed, width, 1)

    def forward(self, x):
        gate = functional.silu(self.reduce(x.mean((2, 3), keepdim=True)))
        return x * torch.sigmoid(self.expand(gate))


class MobileBlock(nn.Module):
    def __init__(self, in_channels, out_channels, expansion, kernel_size, stride, drop_rate):
        super().__init__()
        width = in_channels * expansion
        self.has_skip = stride == 1 and in_channels == out_channels
        self.branch = nn.Sequential()
        if expansion > 1:
            self.branch.extend([build_mobile_conv(in_channels, width, 1), nn.SiLU()])
        self.branch.extend(
            [build_mobile_conv(width, width, kernel_size, stride, groups=width), nn.SiLU()]
        )
        self.branch.extend(
            [SqueezeExcite(width, in_channels // 4), build_mobile_conv(width, out_channels, 1)]
        )
        if self.has_skip:
            self.branch.append(DropPath(drop_rate))

    def forward(self, x):
        return x + self.branch(x) if self.has_skip else self.branch(x)


class EfficientNetB0(nn.Module):
    STAGES = (  # out_channels, block_count, expansion, kernel_size, stride
        (16, 1, 1, 3, 1),
        (24, 2, 6, 3, 2),
        (40, 2, 6, 5, 2),
        (80, 3, 6, 3, 2),
        (112, 3, 6, 5, 1),
        (192, 4, 6, 5, 2),
        (320, 1, 6, 3, 1),
    )

    def __init__(self, class_count):
        super().__init__()
        # The statistics of Keras's Normalization until it is adapted or loaded.
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("variance", torch.ones(3))
        self.stem = nn.Sequential(build_mobile_conv(3, 32, 3, 2), nn.SiLU())
        self.blocks = nn.Sequential()
        depth = sum(stage[1] for stage in self.STAGES)
        in_channels = 32
        for out_channels, block_count, expansion, kernel_size, first_stride in self.STAGES:
            for index in range(block_count):
                stride = first_stride if index == 0 else 1
                rate = 0.2 * len(self.blocks) / depth
                self.blocks.append(
                    MobileBlock(in_channels, out_channels, expansion, kernel_size, stride, rate)
                )
                in_channels = out_channels
        self.top = nn.Sequential(build_mobile_conv(in_channels, 1280, 1), nn.SiLU())
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(1280, class_count)

    def forward(self, x):
        x = (x / 255 - self.mean) / self.variance.sqrt()
        x = self.top(self.blocks(self.stem(x.permute(0, 3, 1, 2))))
        return self.head(self.dropout(x.mean((2, 3))))


def init_like_efficientnet(model):
    torch_side.init_like_keras(model)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            # Keras's fan_out counts one output per channel of a depthwise kernel.
            fan_out = math.prod(module.kernel_size) * module.out_channels // module.groups
            std = math.sqrt(2 / fan_out) / TRUNCATED_STD
            nn.init.trunc_normal_(module.weight, std=std, a=-2 * std, b=2 * std)
    limit = 1 / math.sqrt(model.head.out_features)
    nn.init.uniform_(model.head.weight, -limit, limit)
    return model


class TokensAndPositions(layers.Layer):
    def __init__(self, vocabulary, length, width):
        super().__init__()
        self.tokens = layers.Embedding(vocabulary, width)
        self.positions = layers.Embedding(length, width)

    def call(self, tokens):
        return self.tokens(tokens) + self.positions(keras.ops.arange(tokens.shape[1]))


def build_keras_encoder(depth, width, heads, hidden, vocabulary, length, class_count):
    tokens = keras.Input((length,), dtype="int64")
    x = TokensAndPositions(vocabulary, length, width)(tokens)
    x = layers.Dropout(0.1)(layers.LayerNormalization(epsilon=1e-12)(x))
    for _ in range(depth):
        branch = layers.MultiHeadAttention(heads, width // heads, dropout=0.1)(x, x)
        x = layers.LayerNormalization(epsilon=1e-12)(x + layers.Dropout(0.1)(branch))
        branch = layers.Dense(width)(layers.Dense(hidden, "gelu")(x))
        x = layers.LayerNormalization(epsilon=1e-12)(x + layers.Dropout(0.1)(branch))
    pooled = layers.Dense(width, "tanh")(x[:, 0])
    return keras.Model(tokens, layers.Dense(class_count, "softmax")(pooled))


class EncoderLayer(nn.Module):
    def __init__(self, width, heads, hidden):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, dropout=0.1, batch_first=True)
        self.attention_norm = nn.LayerNorm(width, eps=1e-12)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
        self.mlp_norm = nn.LayerNorm(width, eps=1e-12)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        attended, _ = self.attention(x, x, x, need_weights=False)
        x = self.attention_norm(x + self.dropout(attended))
        return self.mlp_norm(x + self.dropout(self.mlp(x)))


class Encoder(nn.Module):
    def __init__(self, depth, width, heads, hidden, vocabulary, length, class_count):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width, sparse=True)
        self.positions = nn.Embedding(length, width)
        self.norm = nn.LayerNorm(width, eps=1e-12)
        self.dropout = nn.Dropout(0.1)
        self.layers = nn.Sequential(*(EncoderLayer(width, heads, hidden) for _ in range(depth)))
        self.pooler = nn.Linear(width, width)
        self.head = nn.Linear(width, class_count)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        x = self.layers(self.dropout(self.norm(x)))
        return self.head(torch.tanh(self.pooler(x[:, 0])))
