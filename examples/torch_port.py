"""The port of `keras_original.py`. It stops at the same epoch and keeps the same weights."""

import torch
from shared import report, start, x_train, x_val, y_train, y_val
from torch import nn

import torch_side

torch.set_default_dtype(torch.float64)

model = nn.Sequential(
    nn.Linear(8, 32),
    torch_side.BatchNormalization(32, momentum=0.9),
    nn.ReLU(),
    nn.Linear(32, 1),
)
for layer, kernel in zip((model[0], model[3]), start, strict=True):
    layer.load_state_dict({"weight": torch.tensor(kernel.T), "bias": torch.zeros(kernel.shape[1])})

optimizer = torch_side.Adam(model.parameters(), 0.01, clipnorm=1.0)
plateau = torch_side.ReduceLROnPlateau(optimizer, factor=0.5, patience=2)
stopper = torch_side.EarlyStopping(model, patience=5, min_delta=1e-3, restore_best_weights=True)


def batches(x, y):
    return zip(torch.tensor(x).split(32), torch.tensor(y).split(32), strict=True)


@torch.no_grad()
def validate():
    model.eval()
    loss = torch_side.Mean()
    for x, y in batches(x_val, y_val):
        loss.update(nn.functional.mse_loss(model(x), y), weight=len(x))
    return loss.result()


with stopper:
    for _ in range(100):
        model.train()
        for x, y in batches(x_train, y_train):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        logs = {"val_loss": validate()}
        plateau.step(logs)
        if stopper.step(logs):
            break

report(stopper.outcome.stop_epoch, stopper.outcome.best_epoch, validate())
