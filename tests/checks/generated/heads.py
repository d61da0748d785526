"""A model's output layer, with its targets, loss and metric in both frameworks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import keras
import numpy as np
import torch
from keras import ops
from torch import nn
from torch.nn import functional

from tests.checks.generated import kernels


@dataclass
class Head:
    targets: np.ndarray
    keras_loss: object
    loss: Callable
    metric_name: str | None
    metric: Callable | None
    convert_output: Callable = torch.clone  # Converts the port's output to Keras's representation.


def compute_keras_pinball_loss(y_true, y_pred):
    error = y_true - y_pred
    return ops.mean(ops.maximum(0.7 * error, -0.3 * error), axis=-1)


def mean_squared_error(y_true, y_pred):
    """Compute a custom loss that deliberately has the name of a builtin loss."""
    return ops.mean((1 + ops.abs(y_true)) * ops.square(y_true - y_pred), axis=-1)


class Charbonnier(keras.losses.Loss):
    def call(self, y_true, y_pred):
        return ops.mean(ops.sqrt(ops.square(y_true - y_pred) + 0.01), axis=-1)


def _compute_pinball_loss(output, y, quantile=0.7):
    return torch.maximum(quantile * (y - output), (quantile - 1) * (y - output)).mean()


def _compute_weighted_mse(output, y):
    return ((1 + y.abs()) * (y - output).square()).mean()


def _compute_charbonnier_loss(output, y, epsilon=0.01):
    return ((y - output).square() + epsilon).sqrt().mean()


def add_regression_head(chain, data, width):
    context, huber = chain.context, functional.huber_loss
    half_huber = partial(huber, delta=0.5)
    name, keras_loss, loss, fault_name, faulty_loss = context.choose(
        ("mse", "mse", functional.mse_loss, "smooth L1 for mse", functional.smooth_l1_loss),
        ("mse", keras.losses.MeanSquaredError(), nn.MSELoss(), "sum", nn.MSELoss(reduction="sum")),
        ("mae", "mae", nn.L1Loss(), "smooth L1 for mae", nn.SmoothL1Loss(beta=0.2)),
        ("huber", "huber", nn.HuberLoss(), "delta of 0.9", partial(huber, delta=0.9)),
        ("huber", keras.losses.Huber(0.5), half_huber, "smooth L1", nn.SmoothL1Loss(beta=0.5)),
        (
            "pinball",
            compute_keras_pinball_loss,
            _compute_pinball_loss,
            "quantile of 0.72",
            partial(_compute_pinball_loss, quantile=0.72),
        ),
        ("own mse", mean_squared_error, _compute_weighted_mse, "plain mse", functional.mse_loss),
        (
            "own class",
            Charbonnier(),
            _compute_charbonnier_loss,
            "epsilon",
            partial(_compute_charbonnier_loss, epsilon=1e-3),
        ),
    )
    kernels.add_dense(chain, width, head=True)
    head = Head(
        data.generate_regression_targets(width), keras_loss, loss, "mae", functional.l1_loss
    )
    context.faults.register_override("loss", fault_name, head, "loss", faulty_loss)
    context.add_label(name)
    return head


def add_binary_head(chain, data, width):
    context = chain.context
    representation = context.choose("logits", "sigmoid against logits", "sigmoid")
    kernels.add_dense(chain, width, None if representation == "logits" else "sigmoid", head=True)
    with_logits = functional.binary_cross_entropy_with_logits
    if representation == "logits":
        # Keras's accuracy would threshold these logits at 0.5, so this head has no metric.
        keras_loss = keras.losses.BinaryCrossentropy(from_logits=True)
        head = Head(
            data.generate_binary_targets(width), keras_loss, nn.BCEWithLogitsLoss(), None, None
        )
    else:
        head = Head(
            data.generate_binary_targets(width), "binary_crossentropy", with_logits, None, None
        )
        threshold = 0.5 if representation == "sigmoid" else 0.0
        if width == 1:
            head.metric_name = "accuracy"
            head.metric = lambda output, y: ((output > threshold) == (y > 0)).float().mean()
    if representation == "sigmoid":
        chain.steps.append(nn.Sigmoid())
        head.loss = context.choose(nn.BCELoss(), functional.binary_cross_entropy)
        context.faults.register_override("loss", "sigmoid twice", head, "loss", with_logits)
    else:
        weighted = partial(with_logits, pos_weight=torch.tensor(1.1))
        context.faults.register_override(
            "loss", "positives weighted by 1.1", head, "loss", weighted
        )
    if representation == "sigmoid against logits":
        head.convert_output = torch.sigmoid
    context.add_label(f"binary({representation})")
    return head


def add_categorical_head(chain, data, width):
    context, class_count = chain.context, max(width, 3)
    representation = context.choose("logits", "softmax against logits", "log_softmax", "softmax")
    one_hot, from_logits = context.sample_bool(0.4), representation == "logits"
    kernels.add_dense(chain, class_count, None if from_logits else "softmax", head=True)
    targets, smoothing = data.generate_class_labels(class_count), 0.0
    if one_hot:
        targets = np.eye(class_count, dtype="float32")[targets]
        smoothing = context.choose(0.0, 0.1) if "logits" in representation else 0.0
        keras_loss = keras.losses.CategoricalCrossentropy(from_logits, smoothing)
    elif from_logits:
        keras_loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    else:
        keras_loss = "sparse_categorical_crossentropy"

    entropy = nn.CrossEntropyLoss(label_smoothing=smoothing)
    head = Head(targets, keras_loss, entropy, "accuracy", _compute_accuracy)
    if representation == "softmax against logits":
        head.convert_output = partial(torch.softmax, dim=-1)
    elif representation == "log_softmax":
        chain.steps.append(nn.LogSoftmax(dim=-1))
        head.loss, head.convert_output = _compute_nll_loss, torch.exp
    elif representation == "softmax":
        chain.steps.append(nn.Softmax(dim=-1))
        head.loss = lambda output, y: _compute_nll_loss(output.clamp(min=1e-7).log(), y)

    register_override = partial(context.faults.register_override, "loss")
    if representation == "softmax":
        register_override("softmax twice", head, "loss", entropy)
    else:
        smoother = nn.CrossEntropyLoss(label_smoothing=smoothing + 0.05)
        register_override("labels smoothed by 0.05 more", head, "loss", smoother)
        register_override(
            "softmax twice", head, "loss", lambda output, y: entropy(output.softmax(-1), y)
        )
    context.add_label(f"{'one-hot' if one_hot else 'sparse'}({representation})")
    return head


def _compute_nll_loss(log_probabilities, y):
    if y.ndim == 1:
        return functional.nll_loss(log_probabilities, y)
    return -(y * log_probabilities).sum(-1).mean()


def _compute_accuracy(output, y):
    return (output.argmax(-1) == (y if y.ndim == 1 else y.argmax(-1))).float().mean()
