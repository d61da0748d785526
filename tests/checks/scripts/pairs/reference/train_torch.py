"""A regression network, trained on one full batch."""

import copy

import numpy as np
import torch
from torch import nn

import torch_side

torch.manual_seed(0)

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 6)).astype("float32")
y = X[:, :1] - 2 * X[:, 1:2] * X[:, 2:3] + rng.normal(scale=0.5, size=(200, 1))
y = y.astype("float32")
X_train, X_val = X[:150], X[150:]
y_train, y_val = y[:150], y[150:]
X_train, y_train = torch.from_numpy(X_train), torch.from_numpy(y_train)
X_val, y_val = torch.from_numpy(X_val), torch.from_numpy(y_val)

model = nn.Sequential(
    nn.Linear(6, 32),
    nn.ReLU(),
    nn.Linear(32, 16),
    nn.ReLU(),
    nn.Linear(16, 1),
)
torch_side.init_like_keras(model)
optimizer = torch_side.Adam(model.parameters(), lr=0.01)
criterion = nn.MSELoss()

patience = 25
min_delta = 1e-4
best_loss = float("inf")
best_state = None
wait = 0

for epoch in range(300):
    model.train()
    optimizer.zero_grad()
    loss = criterion(model(X_train), y_train)
    loss.backward()
    optimizer.step()

    model.eval()
    with torch.no_grad():
        val_loss = criterion(model(X_val), y_val).item()

    if val_loss < best_loss - min_delta:
        best_loss = val_loss
        best_state = copy.deepcopy(model.state_dict())
        wait = 0
    else:
        wait += 1
        if wait >= patience:
            print(f"Early stopping at epoch {epoch + 1}")
            break

model.load_state_dict(best_state)

with torch.no_grad():
    print("validation MSE:", criterion(model(X_val), y_val).item())
