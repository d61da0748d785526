"""A small pair of equivalent training scripts, and functions that edit and check them."""

from pathlib import Path

import parity

DATA = """
import numpy as np
rng = np.random.default_rng(0)
X = rng.normal(size=(100, 4)).astype("float32")
Y = (X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(size=100) > 0).astype("int64")
x_train, y_train, x_val, y_val = X[:70], Y[:70], X[70:], Y[70:]
"""

KERAS = f"""\
import keras
{DATA}
model = keras.Sequential(
    [keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(2, "softmax")]
)
model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])
callbacks = [keras.callbacks.EarlyStopping(patience=2, min_delta=1e-3, restore_best_weights=True)]
model.fit(
    x_train, y_train, validation_data=(x_val, y_val), batch_size=16, epochs=10, callbacks=callbacks
)
"""

TORCH = f"""\
import copy, torch, torch_side
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
{DATA}
def loader(x, y, **options):
    return DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), **options)

train = loader(x_train, y_train, batch_size=16, shuffle=True)
validation = loader(x_val, y_val, batch_size=16)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
torch_side.init_like_keras(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
criterion = nn.CrossEntropyLoss()

def evaluate(model):
    model.eval()
    total = correct = 0
    with torch.no_grad():
        for x, y in validation:
            logits = model(x)
            total += criterion(logits, y).item() * len(x)
            correct += (logits.argmax(1) == y).sum().item()
    return total / len(validation.dataset), correct / len(validation.dataset)

best, wait, kept = float("inf"), 0, None
for epoch in range(10):
    model.train()
    for x, y in train:
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
    val_loss, val_accuracy = evaluate(model)
    if val_loss < best - 1e-3:
        best, wait = val_loss, 0
        kept = copy.deepcopy(model.state_dict())
    else:
        wait += 1
        if wait >= 2:
            break
model.load_state_dict(kept)
"""


def apply_edits(source, edits):
    """Replace each key of `edits` in `source` with its value. The key "" appends a line."""
    for old, new in (edits or {}).items():
        assert not old or source.count(old) == 1, old
        source = source.replace(old, new) if old else f"{source}{new}\n"
    return source


def write_scripts(keras=None, torch=None):
    """Write the scripts with the `keras` and `torch` edits applied, and return both paths."""
    paths = Path("train_keras.py"), Path("train_torch.py")
    paths[0].write_text(apply_edits(KERAS, keras))
    paths[1].write_text(apply_edits(TORCH, torch))
    return paths


def check_scripts(keras=None, torch=None, **options):
    return parity.check(*write_scripts(keras, torch), **options)


def get_finding_ids(report):
    return [f"{finding.stage}/{finding.name}" for finding in report.findings]
