"""Tell slow signals from fast ones."""

import torch
import utils
from torch import nn

config = {"epochs": 20, "batch_size": 24, "lr": 0.1, "patience": 2, "min_delta": 0.01, "warmup": 3}


class SignalNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 8, kernel_size=5, padding="same")
        self.norm = nn.LayerNorm(8, eps=1e-3)
        self.classifier = nn.Linear(8, 2)

    def forward(self, x):
        pooled = self.conv(x).relu().mean(dim=-1)
        return self.classifier(self.norm(pooled))


torch.manual_seed(8)
train_loader, val_loader = utils.get_loaders(config["batch_size"])
model = SignalNet().apply(utils.glorot_init)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])

best, countdown, epoch = float("inf"), config["patience"], 0
while epoch < config["epochs"] and countdown > 0:
    epoch += 1
    model.train()
    for x, y in train_loader:
        model.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()

    val_loss = utils.mean_loss(model, val_loader, criterion)
    print(f"epoch={epoch} val_loss={val_loss:.4f}")
    if epoch <= config["warmup"]:
        continue
    if val_loss + config["min_delta"] < best:
        best, countdown = val_loss, config["patience"]
        torch.save({"epoch": epoch, "model": model.state_dict()}, "best.pth")
    else:
        countdown -= 1

model.load_state_dict(torch.load("best.pth")["model"])
torch.save(model.state_dict(), "signals.pth")
