import copy

import torch
from samples import load_samples
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_side

torch.manual_seed(0)
features, labels = map(torch.tensor, load_samples("multiclass"))
train_count = 40
x_train, y_train = features[:train_count], labels[:train_count]
x_val, y_val = features[train_count:], labels[train_count:]
train_loader = DataLoader(TensorDataset(x_train, y_train), batch_size=16, shuffle=True)
val_loader = DataLoader(TensorDataset(x_val, y_val), batch_size=32)

model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
torch_side.init_like_keras(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.6)
criterion = nn.CrossEntropyLoss()

best_loss = float("inf")
best_weights = None
wait = 0
for epoch in range(12):
    model.train()
    for step, (x, y) in enumerate(train_loader):
        optimizer.zero_grad()
        output = model(x)
        loss = criterion(output, y)
        loss.backward()
        optimizer.step()

    model.eval()
    total = 0.0
    with torch.no_grad():
        for inputs, targets in val_loader:
            total += criterion(model(inputs), targets).item() * len(inputs)
    val_loss = total / len(x_val)

    if val_loss < best_loss - 0.01:
        best_loss = val_loss
        best_weights = copy.deepcopy(model.state_dict())
        wait = 0
    else:
        wait += 1
        if wait >= 2:
            break

model.load_state_dict(best_weights)
print(model(x_val[:3]))
