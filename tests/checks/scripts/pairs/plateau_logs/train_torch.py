# ruff: noqa: PTH103, PTH118, PTH123
"""House prices, with a rate that drops on a plateau, a CSV log and a plot."""

import csv
import logging
import os

import matplotlib.pyplot as plt
import pandas as pd
import torch
from houses import load_houses
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_side

OUT = "results_torch"
HISTORY = os.path.join(OUT, "history.csv")
os.makedirs(OUT, exist_ok=True)
plt.switch_backend("Agg")
log = logging.getLogger("houses")
log.setLevel(logging.INFO)
log.addHandler(logging.FileHandler(os.path.join(OUT, "train.log"), mode="w"))
torch.manual_seed(6)

x, y = load_houses()
x_train, x_val, y_train, y_val = train_test_split(x, y, test_size=0.25, random_state=6)
scaler = StandardScaler().fit(x_train)
x_train, x_val = scaler.transform(x_train), scaler.transform(x_val)
train_set = TensorDataset(torch.tensor(x_train), torch.tensor(y_train))
loader = DataLoader(train_set, batch_size=36, shuffle=True)
x_val, y_val = torch.tensor(x_val), torch.tensor(y_val)

model = nn.Sequential(
    nn.Linear(7, 16),
    nn.ReLU(),
    torch_side.BatchNormalization(16, momentum=0.8),
    nn.Linear(16, 1),
)
torch_side.init_like_keras(model)
criterion = nn.L1Loss()
optimizer = torch_side.SGD(model.parameters(), lr=0.03, momentum=0.9)
plateau = torch_side.ReduceLROnPlateau(optimizer, factor=0.5, patience=2, min_lr=0.001)
stopper = torch_side.EarlyStopping(model, patience=5, restore_best_weights=True)

with open(HISTORY, "w", newline="") as file:
    csv.writer(file).writerow(["epoch", "loss", "val_loss", "lr"])

stopper.begin()
for epoch in range(25):
    model.train()
    running = 0.0
    for inputs, prices in loader:
        optimizer.zero_grad()
        loss = criterion(model(inputs), prices)
        loss.backward()
        optimizer.step()
        running += loss.item() * len(inputs)

    model.eval()
    with torch.no_grad():
        val_loss = criterion(model(x_val), y_val).item()

    logs = {"loss": running / len(train_set), "val_loss": val_loss}
    lr = optimizer.param_groups[0]["lr"]
    log.info("epoch %d: %s, lr %g", epoch + 1, logs, lr)
    with open(HISTORY, "a", newline="") as file:
        csv.writer(file).writerow([epoch, logs["loss"], val_loss, lr])

    plateau.step(logs)
    if stopper.step(logs):
        break
stopper.finish()

history = pd.read_csv(HISTORY)
history.plot(x="epoch", y=["loss", "val_loss"])
plt.savefig(os.path.join(OUT, "loss.png"))
print("Best epoch:", history["val_loss"].idxmin() + 1)
with open(os.path.join(OUT, "train.log")) as file:
    print(file.readlines()[-1], end="")
