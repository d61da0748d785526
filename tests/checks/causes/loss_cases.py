"""Cases where the port's loss has a different formula or different weights."""

import keras
import numpy as np
import torch
from keras import layers
from torch import nn
from torch.nn import functional as fn

from parity.checks import causes
from tests.checks.causes.fault_injection import evaluate_fix, register_case
from tests.helpers.small import CLASSES, Apply, Port, Y, build_keras_model, run_check

CLASS_WEIGHTS = [0.5, 1.0, 4.0]


@register_case(causes.LABEL_SMOOTHING)
def inject_label_smoothing(fix):
    loss = keras.losses.CategoricalCrossentropy(label_smoothing=0.1)
    smoothing = evaluate_fix(fix, r"Pass label_smoothing=(\S+)") if fix else 0.0
    port = Port(head=nn.Linear(16, 3), loss=nn.CrossEntropyLoss(label_smoothing=smoothing))
    return run_check(
        build_keras_model(head=layers.Dense(3, "softmax"), loss=loss), port, y=np.eye(3)[CLASSES]
    )


@register_case(causes.OTHER_LOSS)
def inject_squares_for_absolute_values(fix):
    def compute_loss(output, y):
        return (
            evaluate_fix(fix, r"Use (.*)\.$", output=output, y=y) if fix else fn.mse_loss(output, y)
        )

    return run_check(build_keras_model(loss="mae"), Port(loss=compute_loss))


def check_class_weights(fix, faulty_loss):
    def compute_loss(self, x, y):
        logits = self.model(x)
        if not self.model.training:
            return fn.cross_entropy(logits, y)
        if not fix:
            return faulty_loss(logits, y)
        losses = fn.cross_entropy(logits, y, reduction="none")
        return evaluate_fix(
            fix, r"Use (.*), with", losses=losses, weights=torch.tensor(CLASS_WEIGHTS)[y]
        )

    keras_model = build_keras_model(
        head=layers.Dense(3, "softmax"), loss="sparse_categorical_crossentropy"
    )
    port = Port(head=nn.Linear(16, 3)).override(compute_loss=compute_loss)
    return run_check(keras_model, port, y=CLASSES, class_weight=dict(enumerate(CLASS_WEIGHTS)))


@register_case(causes.SAMPLE_WEIGHTS)
def inject_class_weights_forgotten(fix):
    return check_class_weights(fix, fn.cross_entropy)


@register_case(causes.WEIGHTED_MEAN)
def inject_torchs_class_weights(fix):
    return check_class_weights(fix, nn.CrossEntropyLoss(torch.tensor(CLASS_WEIGHTS)))


@register_case(causes.POS_WEIGHT)
def inject_class_weights_relative_to_the_first(fix):
    def compute_relative_loss(logits, y):
        weights = torch.tensor(CLASS_WEIGHTS)[y] / CLASS_WEIGHTS[0]
        return (fn.cross_entropy(logits, y, reduction="none") * weights).mean()

    return check_class_weights(fix, compute_relative_loss)


@register_case(causes.LOSS_WEIGHTS)
def inject_loss_weights(fix):
    keras.utils.set_random_seed(0)
    x = keras.Input((4,))
    keras_model = keras.Model(x, [layers.Dense(1, name="a")(x), layers.Dense(2, name="b")(x)])
    keras_model.compile(keras.optimizers.SGD(0.1), ["mse", "mse"], loss_weights=[1.0, 0.2])
    weights = evaluate_fix(fix, r"by (.*)\.$") if fix else [1, 1]

    def compute_loss(outputs, targets):
        return sum(map(lambda w, a, b: w * fn.mse_loss(a, b), weights, outputs, targets))

    model = Apply(lambda self, x: (self.a(x), self.b(x)), a=nn.Linear(4, 1), b=nn.Linear(4, 2))
    x = np.random.RandomState(0).randn(len(Y), 4)
    data = x, (Y, x[:, :2])
    return run_check(keras_model, Port(model=model, loss=compute_loss), train=data, validation=data)


@register_case(causes.OUTSIDE_THE_MODEL)
def inject_teacher(fix):
    class Distiller(keras.Model):
        def __init__(self):
            super().__init__()
            self.student = build_keras_model()
            self.teacher = layers.Dense(1, kernel_initializer="ones", trainable=False)
            self.teacher.build((None, 4))

        def call(self, x):
            return self.student(x)

        def compute_loss(self, x, y, y_pred, *args, **kwargs):
            return keras.ops.mean((y_pred - self.teacher(x)) ** 2)

    keras_model = Distiller()
    keras_model.compile(keras.optimizers.SGD(0.1))
    teacher = nn.Linear(4, 1).requires_grad_(False)
    nn.init.ones_(teacher.weight)
    nn.init.zeros_(teacher.bias)
    port = Port().override(compute_loss=lambda self, x, y: fn.mse_loss(student(x), teacher(x)))
    student = port.model
    port.model = nn.ModuleList([student, teacher]) if fix else student
    return run_check(keras_model, port, validation=None)
