"""Forecast the next value of a series with a GRU, and reload the best checkpoint."""

import numpy as np
import torch
from stopping import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader

import torch_side

torch.manual_seed(9)

WINDOW = 10

rng = np.random.default_rng(9)
t = np.arange(260)
series = (np.sin(t / 5) + 0.5 * np.sin(t / 13) + rng.normal(scale=0.2, size=260)).astype("float32")
windows = np.stack([series[i : i + WINDOW] for i in range(250)])[..., None]
following = series[WINDOW:, None]

samples = list(zip(windows, following, strict=True))
train_loader = DataLoader(samples[:180], batch_size=32, shuffle=False)
valid_loader = DataLoader(samples[180:], batch_size=32)


class Forecaster(nn.Module):
    def __init__(self, hidden_size=10):
        super().__init__()
        self.gru = nn.GRU(1, hidden_size, batch_first=True)
        self.linear = nn.Linear(hidden_size, 1)

    def forward(self, x):
        out, _ = self.gru(x)
        return self.linear(out[:, -1, :])


model = Forecaster()
torch_side.init_like_keras(model)
loss_fn = nn.MSELoss()
optimizer = torch_side.Adam(model.parameters(), lr=0.02)
early_stopping = EarlyStopping(patience=3)
n_epochs = 20

for epoch in range(1, n_epochs + 1):
    model.train()
    for data, target in train_loader:
        optimizer.zero_grad()
        loss = loss_fn(model(data), target)
        loss.backward()
        optimizer.step()

    model.eval()
    valid_losses, sizes = [], []
    for data, target in valid_loader:
        valid_losses.append(loss_fn(model(data), target).item())
        sizes.append(len(data))
    valid_loss = np.average(valid_losses, weights=sizes)
    print(f"[{epoch:>2}/{n_epochs}] valid_loss: {valid_loss:.5f}")

    early_stopping(valid_loss, model)
    if early_stopping.early_stop:
        print("Early stopping")
        break

model.load_state_dict(torch.load("checkpoint.pt"))
print("Next value:", model(torch.from_numpy(series[None, -WINDOW:, None])).item())
