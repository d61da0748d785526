import math

import keras
import torch
from keras import layers, ops
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import torch_side
from tests.checks.examples.common import (
    build_port_arguments,
    compute_accuracy,
    move_channels_first,
    seed_frameworks,
)


def generate_images(seed, size=8):
    """Return 60 random RGB images with values in [0, 1), and labels in four classes."""
    rng = seed_frameworks(seed)
    return rng.random((60, size, size, 3), dtype="float32"), rng.integers(0, 4, 60)


def build_logs_function(model):
    def compute_logs(x, y):
        logits = model(move_channels_first(x))
        return {
            "loss": functional.cross_entropy(logits, y),
            "accuracy": compute_accuracy(logits, y),
        }

    return compute_logs


def compile_for_logits(original, optimizer):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    original.compile(optimizer, loss, metrics=["accuracy"])


def build_augmented_convnet(faulty):
    """Build a convnet on uint8 images, with RandomFlip, Rescaling, one-hot targets and Adadelta.

    Fault: the label smoothing is left out.
    """
    x, y = generate_images(9, size=10)
    x, y = (255 * x).astype("uint8"), keras.utils.to_categorical(y, 4)

    original = keras.Sequential(
        [
            keras.Input((10, 10, 3)),
            layers.RandomFlip("horizontal"),
            layers.Rescaling(1 / 255),
            layers.Conv2D(6, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(4, activation="softmax"),
        ]
    )
    loss = keras.losses.CategoricalCrossentropy(label_smoothing=0.1)
    original.compile(keras.optimizers.Adadelta(1.0), loss, metrics=["accuracy"])

    model = nn.Sequential(
        nn.Conv2d(3, 6, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(96, 4)
    )
    torch_side.init_like_keras(model)
    criterion = nn.CrossEntropyLoss(label_smoothing=0.0 if faulty else 0.1)

    def compute_logs(x, y):
        x = move_channels_first(x).float() / 255
        if model.training:
            x = torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(-1), x)
        logits = model(x)
        return {"loss": criterion(logits, y), "accuracy": compute_accuracy(logits, y.argmax(1))}

    return {
        "keras_model": original,
        **build_port_arguments(
            model, torch_side.Adadelta(model.parameters(), lr=1.0), compute_logs
        ),
        "train": (x[:44], y[:44]),
        "validation": (x[44:], y[44:]),
        "batch_size": 8,
        "epochs": 2,
    }


def build_mini_xception(faulty):
    """Build separable convolutions with a strided shortcut, a PyDataset and a cosine schedule.

    Fault: the "same" max pooling is written with padding=1, which shifts its windows.
    """
    x, y = generate_images(10)

    class Batches(keras.utils.PyDataset):
        def __init__(self, x, y):
            super().__init__()
            self.x, self.y = x, y

        def __len__(self):
            return math.ceil(len(self.x) / 8)

        def __getitem__(self, index):
            rows = slice(8 * index, 8 * index + 8)
            return self.x[rows], self.y[rows]

    inputs = keras.Input((8, 8, 3))
    stem = layers.Activation("relu")(layers.Conv2D(6, 3, padding="same")(inputs))
    h = layers.SeparableConv2D(8, 3, padding="same", use_bias=False)(stem)
    h = layers.MaxPooling2D(3, strides=2, padding="same")(layers.BatchNormalization()(h))
    h = layers.add([h, layers.Conv2D(8, 1, strides=2, padding="same")(stem)])
    original = keras.Model(inputs, layers.Dense(4)(layers.GlobalAveragePooling2D()(h)))
    compile_for_logits(
        original, keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.003, 12))
    )

    class Xception(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Conv2d(3, 6, 3, padding=1)
            self.block = nn.Sequential(
                nn.Conv2d(6, 6, 3, padding=1, groups=6, bias=False),
                nn.Conv2d(6, 8, 1, bias=False),
                torch_side.BatchNormalization(8),
                nn.MaxPool2d(3, 2, padding=1) if faulty else nn.MaxPool2d(3, 2, ceil_mode=True),
            )
            self.shortcut = nn.Conv2d(6, 8, 1, stride=2)
            self.head = nn.Linear(8, 4)

        def forward(self, x):
            x = self.stem(x).relu()
            return self.head((self.block(x) + self.shortcut(x)).mean((2, 3)))

    model = torch_side.init_like_keras(Xception())
    optimizer = torch_side.Adam(model.parameters(), lr=0.003)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=12)

    return {
        "keras_model": original,
        **build_port_arguments(model, optimizer, build_logs_function(model), scheduler),
        "train": Batches(x[:44], y[:44]),
        "validation": Batches(x[44:], y[44:]),
        "epochs": 2,
    }


def build_vision_transformer(faulty):
    """Build a ViT with a class token and learned positions. The port embeds patches by Conv2d.

    Fault: the attention is scaled by the model's width, not by the head's.
    """
    x, y = generate_images(11)

    class TokenAndPositions(layers.Layer):
        def build(self, shape):
            self.token = self.add_weight((1, 1, shape[-1]), "zeros", name="token")
            self.positions = self.add_weight(
                (1, shape[1] + 1, shape[-1]),
                keras.initializers.RandomNormal(stddev=0.02),
                name="positions",
            )

        def call(self, patches):
            token = ops.tile(self.token, [ops.shape(patches)[0], 1, 1])
            return ops.concatenate([token, patches], axis=1) + self.positions

    inputs = keras.Input((8, 8, 3))
    patches = layers.Reshape((4, 48))(ops.image.extract_patches(inputs, 4))
    h = TokenAndPositions()(layers.Dense(16)(patches))
    normed = layers.LayerNormalization(epsilon=1e-6)(h)
    h = h + layers.MultiHeadAttention(num_heads=2, key_dim=8)(normed, normed)
    normed = layers.LayerNormalization(epsilon=1e-6)(h)
    hidden = layers.Dense(32, activation="gelu")(normed)
    h = h + layers.Dense(16)(hidden)
    original = keras.Model(inputs, layers.Dense(4)(h[:, 0]))
    compile_for_logits(original, keras.optimizers.AdamW(0.001, weight_decay=0.05))

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key, self.value, self.out = (nn.Linear(16, 16) for _ in range(4))
            self.scale = (16 if faulty else 8) ** -0.5

        def forward(self, x):
            q, k, v = (
                project(x).unflatten(-1, (2, 8)).transpose(1, 2)
                for project in (self.query, self.key, self.value)
            )
            weights = (q @ k.transpose(-1, -2) * self.scale).softmax(-1)
            return self.out((weights @ v).transpose(1, 2).flatten(2))

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches = nn.Conv2d(3, 16, 4, stride=4)
            self.token = nn.Parameter(torch.zeros(1, 1, 16))
            self.positions = nn.Parameter(0.02 * torch.randn(1, 5, 16))
            self.attend = nn.Sequential(nn.LayerNorm(16, eps=1e-6), Attention())
            self.mlp = nn.Sequential(
                nn.LayerNorm(16, eps=1e-6), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)
            )
            self.head = nn.Linear(16, 4)

        def forward(self, x):
            x = self.patches(x).flatten(2).transpose(1, 2)
            x = torch.cat([self.token.expand(len(x), -1, -1), x], 1) + self.positions
            x = x + self.attend(x)
            x = x + self.mlp(x)
            return self.head(x[:, 0])

    model = torch_side.init_like_keras(Transformer())
    nn.init.xavier_uniform_(model.patches.weight.view(16, 48))  # The fans of a Dense.
    optimizer = torch_side.AdamW(model.parameters(), lr=0.001, weight_decay=0.05)

    return {
        "keras_model": original,
        **build_port_arguments(model, optimizer, build_logs_function(model)),
        "train": (x[:44], y[:44]),
        "validation": (x[44:], y[44:]),
        "batch_size": 8,
        "epochs": 2,
    }


def build_mixed_precision_convnext(faulty):
    """Build a ConvNeXt block with LayerScale under mixed_bfloat16. The port is in float32.

    Fault: the block's activation is ReLU, not GELU.
    """
    x, y = generate_images(12)

    class LayerScale(layers.Layer):
        def build(self, shape):
            self.gamma = self.add_weight(shape[-1:], keras.initializers.Constant(0.5), name="gamma")

        def call(self, x):
            return x * self.gamma

    policy = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    try:
        inputs = keras.Input((8, 8, 3))
        stem = layers.Conv2D(8, 2, strides=2)(inputs)
        h = layers.DepthwiseConv2D(3, padding="same")(stem)
        h = layers.LayerNormalization(epsilon=1e-6)(h)
        h = layers.Activation("gelu")(layers.Dense(16)(h))
        h = stem + LayerScale()(layers.Dense(8)(h))
        outputs = layers.Dense(4, dtype="float32")(layers.GlobalAveragePooling2D()(h))
        original = keras.Model(inputs, outputs)
        compile_for_logits(original, keras.optimizers.AdamW(0.002))
    finally:
        keras.mixed_precision.set_global_policy(policy)

    class ConvNext(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Conv2d(3, 8, 2, stride=2)
            self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
            self.mlp = nn.Sequential(
                nn.LayerNorm(8, eps=1e-6),
                nn.Linear(8, 16),
                nn.ReLU() if faulty else nn.GELU(),
                nn.Linear(16, 8),
            )
            self.gamma = nn.Parameter(torch.full((8,), 0.5))
            self.head = nn.Linear(8, 4)

        def forward(self, x):
            x = self.stem(x)
            h = self.gamma * self.mlp(self.depthwise(x).permute(0, 2, 3, 1))
            return self.head((x + move_channels_first(h)).mean((2, 3)))

    model = torch_side.init_like_keras(ConvNext())

    return {
        "keras_model": original,
        **build_port_arguments(
            model, torch_side.AdamW(model.parameters(), lr=0.002), build_logs_function(model)
        ),
        "train": (x[:44], y[:44]),
        "validation": (x[44:], y[44:]),
        "batch_size": 8,
        "epochs": 2,
    }


def build_resnet_from_a_loader(faulty):
    """Build a residual block fed by a torch DataLoader, with Nesterov SGD and exponential decay.

    Fault: the port's decay is a staircase, whereas Keras's is continuous.
    """
    x, y = map(torch.from_numpy, generate_images(13))

    def apply_conv_norm(h):
        h = layers.Conv2D(6, 3, padding="same", use_bias=False, kernel_initializer="he_uniform")(h)
        return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(h)

    inputs = keras.Input((8, 8, 3))
    stem = ops.relu(apply_conv_norm(inputs))
    h = apply_conv_norm(ops.relu(apply_conv_norm(stem)))
    h = layers.GlobalAveragePooling2D()(ops.relu(stem + h))
    original = keras.Model(inputs, layers.Dense(4)(h))
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, decay_steps=6, decay_rate=0.5)
    compile_for_logits(original, keras.optimizers.SGD(schedule, momentum=0.9, nesterov=True))

    def build_conv_norm(channels):
        convolution = nn.Conv2d(channels, 6, 3, padding=1, bias=False)
        nn.init.kaiming_uniform_(convolution.weight, nonlinearity="relu")
        return nn.Sequential(convolution, torch_side.BatchNormalization(6, 0.9, epsilon=1e-5))

    class ResNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = build_conv_norm(3)
            self.block = nn.Sequential(
                build_conv_norm(6), nn.ReLU(inplace=True), build_conv_norm(6)
            )
            self.head = torch_side.init_like_keras(nn.Linear(6, 4))

        def forward(self, x):
            x = functional.relu(self.stem(x))
            out = self.block(x)
            out += x
            return self.head(functional.relu(out).mean((2, 3)))

    model = ResNet()
    optimizer = torch_side.SGD(model.parameters(), lr=0.05, momentum=0.9, nesterov=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: 0.5 ** (step // 6 if faulty else step / 6)
    )

    return {
        "keras_model": original,
        **build_port_arguments(model, optimizer, build_logs_function(model), scheduler),
        "train": DataLoader(TensorDataset(x[:44], y[:44]), batch_size=8, shuffle=True),
        "validation": DataLoader(TensorDataset(x[44:], y[44:]), batch_size=8),
        "epochs": 2,
    }
