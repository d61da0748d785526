import math

import torch
from samples import load_samples
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_side

torch.manual_seed(0)
features, labels = map(torch.tensor, load_samples("binary"))
train_count = 44
x_train, y_train = features[:train_count], labels[:train_count]
x_val, y_val = features[train_count:], labels[train_count:]
train_loader = DataLoader(TensorDataset(x_train, y_train), batch_size=16, shuffle=True)

model = nn.Sequential(
    nn.Linear(4, 8),
    nn.Tanh(),
    torch_side.BatchNormalization(8, momentum=0.7),
    nn.Dropout(0.2),
    nn.Linear(8, 1),
)
torch_side.init_like_keras(model)
optimizer = torch_side.SGD(model.parameters(), lr=0.2, momentum=0.7)
criterion = nn.BCEWithLogitsLoss(reduction="none")
class_weights = torch.tensor([1.0, 2.5])

best_loss = math.inf
best_weights = None
wait = 0
for epoch in range(12):
    model.train()
    for step, (x, y) in enumerate(train_loader):
        optimizer.zero_grad()
        output = model(x)
        loss = (criterion(output, y) * class_weights[y.long()]).mean()
        loss.backward()
        optimizer.step()

    model.eval()
    with torch.no_grad():
        val_loss = criterion(model(x_val), y_val).mean().item()

    wait += 1
    if val_loss < best_loss:
        best_loss = val_loss
        best_weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        wait = 0
    if wait == 3:
        break

model.load_state_dict(best_weights)
torch.save(model.state_dict(), "model.pt")
