"""Models that label each pixel."""

import keras
import tensorflow as tf
import torch
from keras import layers, ops
from torch import nn
from torch.nn import functional

import torch_side
from tests.checks.examples.common import (
    build_port_arguments,
    compute_accuracy,
    move_channels_first,
    seed_frameworks,
)


def build_pet_unet(faulty):
    """Build a U-Net with GroupNormalization and bilinear UpSampling2D, fed by a mapped dataset.

    Fault: the upsampling is left at its default mode, nearest.
    """
    rng = seed_frameworks(14)
    images = rng.integers(0, 256, (32, 8, 8, 3), dtype="uint8")
    trimaps = 1 + images[..., 0] // 86

    def preprocess_sample(image, trimap):
        return tf.cast(image, tf.float32) / 255, tf.cast(trimap, tf.int32) - 1

    data = tf.data.Dataset.from_tensor_slices((images, trimaps)).map(preprocess_sample)

    def apply_keras_block(h, filters):
        h = layers.Conv2D(filters, 3, padding="same")(h)
        return layers.Activation("swish")(layers.GroupNormalization(groups=2)(h))

    inputs = keras.Input((8, 8, 3))
    skip = apply_keras_block(inputs, 4)
    h = apply_keras_block(layers.MaxPooling2D()(skip), 8)
    h = layers.UpSampling2D(interpolation="bilinear")(h)
    h = apply_keras_block(layers.Concatenate()([h, skip]), 4)
    original = keras.Model(inputs, layers.Conv2D(3, 1, activation="softmax")(h))
    original.compile("rmsprop", "sparse_categorical_crossentropy", metrics=["accuracy"])

    def build_block(channels, filters):
        return nn.Sequential(
            nn.Conv2d(channels, filters, 3, padding=1),
            nn.GroupNorm(2, filters, eps=1e-3),
            nn.SiLU(),
        )

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.bottom, self.decoder = (
                build_block(3, 4),
                build_block(4, 8),
                build_block(12, 4),
            )
            self.up = nn.Upsample(scale_factor=2, mode="nearest" if faulty else "bilinear")
            self.head = nn.Conv2d(4, 3, 1)

        def forward(self, x):
            skip = self.encoder(x)
            x = self.up(self.bottom(functional.max_pool2d(skip, 2)))
            return self.head(self.decoder(torch.cat([x, skip], 1)))

    model = torch_side.init_like_keras(UNet())

    def compute_logs(x, y):
        logits = model(move_channels_first(x))
        return {
            "loss": functional.cross_entropy(logits, y.long()),
            "accuracy": compute_accuracy(logits, y),
        }

    return {
        "keras_model": original,
        **build_port_arguments(model, torch_side.RMSprop(model.parameters()), compute_logs),
        "train": data.take(22).cache().shuffle(22, seed=0).batch(4),
        "validation": data.skip(22).batch(4),
        "epochs": 2,
    }


def build_lesion_dice(faulty):
    """Build a Conv2DTranspose segmenter with a custom Dice loss, BinaryIoU and validation_freq.

    Fault: the IoU is averaged per image, whereas Keras accumulates it over all pixels.
    """
    rng = seed_frameworks(15)
    x = (rng.normal(size=(32, 8, 8, 1)) + rng.normal(0, 0.7, (32, 1, 1, 1))).astype("float32")
    y = (x > 0.3).astype("float32")

    def compute_keras_dice_loss(targets, scores):
        overlap = ops.sum(targets * scores)
        return 1 - (2 * overlap + 1) / (ops.sum(targets) + ops.sum(scores) + 1)

    inputs = keras.Input((8, 8, 1))
    skip = layers.Conv2D(4, 3, padding="same", activation="elu")(inputs)
    h = layers.Conv2D(8, 3, padding="same", activation="elu")(layers.AveragePooling2D(2)(skip))
    h = layers.Conv2DTranspose(4, 2, strides=2, padding="same")(layers.SpatialDropout2D(0.2)(h))
    outputs = layers.Conv2D(1, 1, activation="sigmoid")(layers.concatenate([skip, h]))
    original = keras.Model(inputs, outputs)
    iou = keras.metrics.BinaryIoU(target_class_ids=[1], name="iou")
    original.compile(keras.optimizers.Adam(0.01), compute_keras_dice_loss, metrics=[iou])

    class Segmenter(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ELU())
            self.bottom = nn.Sequential(
                nn.AvgPool2d(2),
                nn.Conv2d(4, 8, 3, padding=1),
                nn.ELU(),
                nn.Dropout2d(0.2),
                nn.ConvTranspose2d(8, 4, 2, stride=2),
            )
            self.head = nn.Conv2d(8, 1, 1)

        def forward(self, x):
            skip = self.encoder(move_channels_first(x))
            return self.head(torch.cat([skip, self.bottom(skip)], 1)).sigmoid().permute(0, 2, 3, 1)

    model = torch_side.init_like_keras(Segmenter())

    def compute_dice_loss(scores, targets):
        return 1 - (2 * (scores * targets).sum() + 1) / (scores.sum() + targets.sum() + 1)

    @torch.no_grad()
    def validate(batches):
        model.eval()
        loss, overlaps, unions = torch_side.Mean(), [], []
        for x, y in batches:
            scores = model(x)
            loss.update(compute_dice_loss(scores, y), weight=len(x))
            overlaps.append(((scores >= 0.5) & y.bool()).sum((1, 2, 3)))
            unions.append(((scores >= 0.5) | y.bool()).sum((1, 2, 3)))
        overlap, union = torch.cat(overlaps), torch.cat(unions)
        iou = (overlap / union.clamp(min=1)).mean() if faulty else overlap.sum() / union.sum()
        return {"val_loss": loss.result(), "val_iou": iou.item()}

    optimizer = torch_side.Adam(model.parameters(), lr=0.01)

    return {
        "keras_model": original,
        **build_port_arguments(
            model, optimizer, lambda x, y: {"loss": compute_dice_loss(model(x), y)}
        ),
        "validate": validate,
        "train": (x[:22], y[:22]),
        "validation": (x[22:], y[22:]),
        "validation_freq": 2,
        "batch_size": 4,
        "epochs": 3,
    }
