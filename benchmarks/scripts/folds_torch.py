import torch
from folds_data import generate_folds
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_side

for arrays in generate_folds():
    x_train, y_train, x_val, y_val = map(torch.tensor, arrays)
    loader = DataLoader(TensorDataset(x_train, y_train), batch_size=32, shuffle=True)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    torch_side.init_like_keras(model)
    optimizer = torch_side.Adam(model.parameters())
    settings = {"patience": 3, "min_delta": 1e-3, "restore_best_weights": True}
    with torch_side.EarlyStopping(model, **settings) as stopper:
        for _ in range(30):
            for x, y in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
            with torch.no_grad():
                val_loss = nn.functional.cross_entropy(model(x_val), y_val).item()
            if stopper.step({"val_loss": val_loss}):
                break
