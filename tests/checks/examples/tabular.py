"""Tabular models: DataFrames, named columns, weights and several outputs."""

import keras
import pandas as pd
import tensorflow as tf
import torch
from keras import layers
from torch import nn
from torch.nn import functional

import torch_side
from tests.checks.examples.common import build_port_arguments, seed_frameworks


def build_card_fraud(faulty):
    """Build an imbalanced classifier with class_weight, precision and recall.

    Fault: the class weights are omitted.
    """
    rng = seed_frameworks(5)
    y = (rng.random((150, 1)) < 0.2).astype("uint8")
    x = (rng.normal(size=(150, 10)) + y).astype("float32")
    class_weight = {0: 0.6, 1: 2.5}

    original = keras.Sequential(
        [
            keras.Input((10,)),
            layers.Dense(16, activation="relu"),
            layers.Dropout(0.3),
            layers.Dense(1, activation="sigmoid"),
        ]
    )
    metrics = [keras.metrics.Precision(name="precision"), keras.metrics.Recall(name="recall")]
    original.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=metrics)

    model = nn.Sequential(
        nn.Linear(10, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 1), nn.Sigmoid()
    )
    torch_side.init_like_keras(model)
    optimizer = torch_side.Adam(model.parameters(), lr=0.01)

    def train_step(x, y):
        model.train()
        weight = None if faulty else torch.where(y == 1, class_weight[1], class_weight[0])
        loss = functional.binary_cross_entropy(model(x), y.float(), weight)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    @torch.no_grad()
    def validate(batches):
        model.eval()
        scores = torch.cat([model(x) for x, _ in batches])
        targets = torch.cat([y for _, y in batches]).float()
        predicted_positive = scores > 0.5
        true_positives = targets[predicted_positive].sum().item()
        return {
            "val_loss": functional.binary_cross_entropy(scores, targets).item(),
            "val_precision": true_positives / max(predicted_positive.sum().item(), 1),
            "val_recall": true_positives / targets.sum().item(),
        }

    return {
        "keras_model": original,
        "torch_model": model,
        "optimizer": optimizer,
        "train_step": train_step,
        "validate": validate,
        "train": (x[:110], y[:110]),
        "validation": (x[110:], y[110:]),
        "class_weight": class_weight,
        "batch_size": 16,
        "epochs": 3,
    }


def build_census_income(faulty):
    """Build a model with StringLookup and Normalization, fed a dict of columns by tf.data.

    Fault: the numbers are standardized by their variance, not their standard deviation.
    """
    rng = seed_frameworks(6)
    jobs = ["clerk", "farmer", "nurse", "pilot"]
    frame = pd.DataFrame(
        {
            "age": rng.normal(40, 12, 120),
            "hours": rng.normal(38, 6, 120),
            "job": rng.choice([*jobs, "other"], 120),
        }
    )
    labels = (frame.age + rng.normal(0, 8, 120) > 42).to_numpy("float32")[:, None]
    numbers = frame[["age", "hours"]].to_numpy()[:90]

    def build_dataset(rows):
        columns = {name: [[value] for value in column[rows]] for name, column in frame.items()}
        return tf.data.Dataset.from_tensor_slices((columns, labels[rows]))

    inputs = {
        "age": keras.Input((1,), name="age"),
        "hours": keras.Input((1,), name="hours"),
        "job": keras.Input((1,), name="job", dtype="string"),
    }
    normalization = layers.Normalization()
    normalization.adapt(numbers)
    scaled = normalization(layers.concatenate([inputs["age"], inputs["hours"]]))
    job = layers.Embedding(5, 4)(layers.StringLookup(vocabulary=jobs)(inputs["job"]))
    h = layers.Dense(16, activation="relu")(layers.concatenate([scaled, layers.Flatten()(job)]))
    original = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(h))
    original.compile("adam", "binary_crossentropy", metrics=["accuracy"])

    class Income(nn.Module):
        def __init__(self):
            super().__init__()
            scale = numbers.var(0) if faulty else numbers.std(0)
            self.register_buffer("mean", torch.tensor(numbers.mean(0), dtype=torch.float32))
            self.register_buffer("scale", torch.tensor(scale, dtype=torch.float32))
            self.job = nn.Embedding(5, 4, sparse=True)
            self.mlp = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1))

        def forward(self, numbers, job):
            return self.mlp(torch.cat([(numbers - self.mean) / self.scale, self.job(job)], 1))

    model = torch_side.init_like_keras(Income())
    ids = {name: index for index, name in enumerate(jobs, start=1)}

    def compute_logs(x, y):
        job = torch.tensor([ids.get(name, 0) for name in x["job"].ravel()])
        logits = model(torch.cat([x["age"], x["hours"]], 1), job)
        return {
            "loss": functional.binary_cross_entropy_with_logits(logits, y),
            "accuracy": ((logits > 0) == y.bool()).float().mean(),
        }

    return {
        "keras_model": original,
        **build_port_arguments(model, torch_side.Adam(model.parameters()), compute_logs),
        "train": build_dataset(slice(90)).shuffle(90, seed=0).batch(16).prefetch(1),
        "validation": build_dataset(slice(90, None)).batch(16),
        "epochs": 2,
    }


def build_house_prices(faulty):
    """Build a DataFrame regression with sample_weight, PReLU, an L2 penalty and Huber loss.

    Fault: the weighted loss is divided by the sum of the weights, not by the batch size.
    """
    rng = seed_frameworks(7)
    columns = ["area", "rooms", "age", "distance", "floor"]
    frame = pd.DataFrame(rng.normal(size=(120, 5)), columns=columns)
    price = 2 * frame.area - frame.distance + rng.normal(0, 0.3, 120)

    original = keras.Sequential(
        [
            keras.Input((5,)),
            layers.Dense(16, kernel_regularizer=keras.regularizers.L2(0.01)),
            layers.PReLU(),
            layers.Dense(1),
        ]
    )
    original.compile(keras.optimizers.RMSprop(0.005), keras.losses.Huber(), metrics=["mae"])

    model = nn.Sequential(nn.Linear(5, 16), nn.PReLU(16, init=0.0), nn.Linear(16, 1))
    torch_side.init_like_keras(model)

    def compute_logs(x, y, weights):
        predicted, y, weights = model(x).flatten(), y.flatten(), weights.flatten()
        losses = weights * functional.huber_loss(predicted, y, reduction="none")
        loss = losses.sum() / weights.sum() if faulty else losses.mean()
        return {
            "loss": loss + 0.01 * model[0].weight.square().sum(),
            "mae": functional.l1_loss(predicted, y),
        }

    return {
        "keras_model": original,
        **build_port_arguments(
            model, torch_side.RMSprop(model.parameters(), lr=0.005), compute_logs
        ),
        "train": (frame, price),
        "validation": None,
        "validation_split": 0.25,
        "sample_weight": rng.uniform(0.5, 3, 120),
        "batch_size": 16,
        "epochs": 3,
    }


def build_ticket_routing(faulty):
    """Build a model with two inputs, two outputs, loss_weights and Adamax.

    Fault: the two losses are added without their weights.
    """
    rng = seed_frameworks(8)
    words = rng.poisson(0.5, (128, 20)).astype("float32")
    tags = rng.integers(0, 2, (128, 6)).astype("float32")
    priority = rng.random((128, 1))
    department = rng.integers(0, 4, 128)

    def select_rows(rows):
        return (words[rows], tags[rows]), {
            "priority": priority[rows],
            "department": department[rows],
        }

    inputs = [keras.Input((20,)), keras.Input((6,))]
    h = layers.concatenate([layers.Dense(12, activation="tanh")(inputs[0]), inputs[1]])
    h = keras.ops.silu(layers.Dense(16)(h))
    outputs = {
        "priority": layers.Dense(1, activation="sigmoid", name="priority")(h),
        "department": layers.Dense(4, activation="softmax", name="department")(h),
    }
    original = keras.Model(inputs, outputs)
    original.compile(
        keras.optimizers.Adamax(0.002),
        loss={"priority": "mse", "department": "sparse_categorical_crossentropy"},
        loss_weights={"priority": 1.0, "department": 0.2},
    )

    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Linear(20, 12)
            self.shared = nn.Linear(18, 16)
            self.priority = nn.Linear(16, 1)
            self.department = nn.Linear(16, 4)

        def forward(self, words, tags):
            h = functional.silu(self.shared(torch.cat([self.words(words).tanh(), tags], 1)))
            return self.priority(h).sigmoid(), self.department(h)

    model = torch_side.init_like_keras(Router())

    def compute_logs(x, y):
        priority, department = model(*x)
        priority_loss = functional.mse_loss(priority, y["priority"])
        department_loss = functional.cross_entropy(department, y["department"])
        return {
            "loss": priority_loss + department_loss
            if faulty
            else priority_loss + 0.2 * department_loss
        }

    return {
        "keras_model": original,
        **build_port_arguments(
            model, torch_side.Adamax(model.parameters(), lr=0.002), compute_logs
        ),
        "train": select_rows(slice(90)),
        "validation": select_rows(slice(90, None)),
        "batch_size": 16,
        "epochs": 2,
    }
