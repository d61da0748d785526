import torch
from samples import load_samples
from torch import nn

import torch_side

torch.manual_seed(0)
features, prices = load_samples("regression")
train_count = 48
features = (features - features[:train_count].mean(0)) / features[:train_count].std(0)
x_train, y_train = torch.tensor(features[:train_count]), torch.tensor(prices[:train_count])
x_val, y_val = torch.tensor(features[train_count:]), torch.tensor(prices[train_count:])

model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
torch_side.init_like_keras(model)
optimizer = torch_side.Adam(model.parameters(), lr=0.06, beta_1=0.8)
plateau = torch_side.ReduceLROnPlateau(
    optimizer, factor=0.5, patience=1, min_delta=0.05, min_lr=0.01
)

with torch_side.EarlyStopping(model, patience=3, restore_best_weights=True) as stopper:
    for epoch in range(12):
        model.train()
        for step, indices in enumerate(torch.randperm(len(x_train)).split(16)):
            x, y = x_train[indices], y_train[indices]
            optimizer.zero_grad()
            output = model(x)
            loss = ((output - y) ** 2).mean()
            loss.backward()
            optimizer.step()

        model.eval()
        with torch.no_grad():
            val_loss = nn.functional.mse_loss(model(x_val), y_val).item()
        plateau.step({"val_loss": val_loss})
        if stopper.step({"val_loss": val_loss}):
            break

torch.save(model.state_dict(), "model.pt")
