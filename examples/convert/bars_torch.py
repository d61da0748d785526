"""Classify noisy 8 x 8 images of bars with a small convolutional network."""

import argparse
from collections import defaultdict
from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F
import torch_side
from torch import nn

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class ChannelsFirst(nn.Module):
    def forward(self, x):
        return x.movedim(-1, 1)


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.movedim(1, -1)


def to_tensor(array, ndim, dtype=np.float32):
    """Convert `array`. As in Keras, a last axis of length 1 is added or removed to get `ndim`."""
    tensor = torch.from_numpy(np.array(array, dtype, order="C"))
    if tensor.ndim < ndim:
        return tensor.unsqueeze(-1)
    return tensor.squeeze(-1) if tensor.ndim > ndim else tensor


def iterate_batches(tensors, batch_size, shuffle=False):
    row_count = len(tensors[0])
    order = torch.randperm(row_count) if shuffle else torch.arange(row_count)
    for indices in order.split(batch_size):
        yield [tensor.index_select(0, indices).to(DEVICE) for tensor in tensors]


def to_tensors(x, y):
    return [to_tensor(x, ndim=4), to_tensor(y, ndim=1, dtype=np.int64)]


def run_epoch(model, batches, optimizer=None):
    """Return the loss and the metrics over `batches`. With `optimizer`, also train on them."""
    metrics = {"loss": torch_side.Mean(), "accuracy": torch_side.Mean()}
    for inputs, targets in batches:
        batch_size = len(inputs)
        logits = model(inputs)
        loss = F.cross_entropy(logits, targets)
        if optimizer is not None:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        metrics["loss"].update(loss, weight=batch_size)
        metrics["accuracy"].update(logits.argmax(-1) == targets)
    return {name: metric.result() for name, metric in metrics.items()}


def train(model, optimizer, data, epochs=1, batch_size=32, validation_split=0.0, stopper=None):
    """Train `model` on the arrays in `data`, and return each metric's value in every epoch."""
    tensors = to_tensors(*data)
    validation = None
    if validation_split:
        split = int(len(tensors[0]) * (1 - validation_split))
        validation = [tensor[split:] for tensor in tensors]
        tensors = [tensor[:split] for tensor in tensors]
    history = defaultdict(list)
    with stopper or nullcontext():
        for epoch in range(1, epochs + 1):
            model.train()
            batches = iterate_batches(tensors, batch_size, shuffle=True)
            logs = run_epoch(model, batches, optimizer)
            if validation:
                model.eval()
                with torch.no_grad():
                    val_logs = run_epoch(model, iterate_batches(validation, batch_size))
                logs |= {f"val_{name}": value for name, value in val_logs.items()}
            for name, value in logs.items():
                history[name].append(value)
            summary = ", ".join(f"{name} {value:.4g}" for name, value in logs.items())
            print(f"Epoch {epoch}/{epochs}: {summary}")
            if stopper and stopper.step(logs):
                break
    return dict(history)


@torch.no_grad()
def predict(model, x, batch_size=32):
    """Return the model's outputs for `x` as Keras does: in NumPy, after the last activation."""
    model.eval()
    batches = iterate_batches([to_tensor(x, ndim=4)], batch_size)
    logits = torch.cat([model(*inputs) for inputs in batches])
    return logits.softmax(-1).cpu().numpy()


parser = argparse.ArgumentParser()
parser.add_argument("--patience", type=int, default=3)
parser.add_argument("--filters", type=int, default=8)
args = parser.parse_args()

# The class is the row that has a bar.
rng = np.random.default_rng(0)
labels = rng.integers(0, 8, size=320)
images = rng.normal(size=(320, 8, 8, 1))
images[np.arange(320), labels] += 1

model = nn.Sequential(
    ChannelsFirst(),
    nn.Conv2d(images.shape[3], args.filters, 3, padding="same"),
    nn.ReLU(),
    nn.MaxPool2d(2),
    ChannelsLast(),
    nn.Flatten(),
    nn.Dropout(0.2),  # The data is small.
    # The model returns logits. The loss and predict() apply the softmax.
    nn.Linear((images.shape[1] // 2) * (images.shape[2] // 2) * args.filters, 8),
)
torch_side.init_like_keras(model).to(DEVICE)
optimizer = torch_side.Adam(model.parameters(), lr=0.01)
stopper = torch_side.EarlyStopping(model, patience=args.patience, restore_best_weights=True)
history = train(
    model, optimizer, (images, labels), epochs=12, validation_split=0.2, stopper=stopper
)

print("lowest val_loss", min(history["val_loss"]))
print("first predictions", predict(model, images[:5]).argmax(axis=1))
