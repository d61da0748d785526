"""Four spirals, for a fixed number of epochs, with a rate that falls in every step."""

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

EPOCHS = 12
BATCH_SIZE = 32


class AverageMeter:
    def __init__(self):
        self.sum = 0.0
        self.count = 0

    def update(self, value, n=1):
        self.sum += value * n
        self.count += n

    @property
    def avg(self):
        return self.sum / self.count


def make_spirals(n=320, seed=2):
    rng = np.random.default_rng(seed)
    arm = rng.integers(0, 4, size=n)
    radius = rng.uniform(0.3, 2.0, size=n)
    angle = arm * np.pi / 2 + radius + rng.normal(scale=0.25, size=n)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return points.astype("float32"), arm


def init_weights(module):
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        module.bias.data.fill_(0.0)


def train_one_epoch(epoch, model, loader, criterion, optimizer, scheduler):
    model.train()
    meter = AverageMeter()
    bar = tqdm(enumerate(loader), total=len(loader), desc=f"Epoch {epoch + 1}")
    for _, (points, arms) in bar:
        loss = criterion(model(points), arms)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
        meter.update(loss.item(), len(arms))
        bar.set_postfix(loss=meter.avg, lr=scheduler.get_last_lr()[0])
    return meter.avg


def validate(model, loader, criterion):
    model.eval()
    losses, top1 = AverageMeter(), AverageMeter()
    with torch.inference_mode():
        for points, arms in tqdm(loader, leave=False):
            logits = model(points)
            losses.update(criterion(logits, arms).item(), len(arms))
            top1.update((logits.argmax(1) == arms).float().mean().item(), len(arms))
    return losses.avg, top1.avg


def main():
    torch.manual_seed(2)
    x, y = map(torch.from_numpy, make_spirals())
    train_loader = DataLoader(
        TensorDataset(x[:250], y[:250]), BATCH_SIZE, shuffle=True, drop_last=True
    )
    val_loader = DataLoader(TensorDataset(x[250:], y[250:]), BATCH_SIZE)

    model = nn.Sequential(nn.Linear(2, 24), nn.LeakyReLU(0.2), nn.Linear(24, 4))
    model.apply(init_weights)
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    scheduler = CosineAnnealingLR(optimizer, T_max=EPOCHS * len(train_loader))

    for epoch in range(EPOCHS):
        loss = train_one_epoch(epoch, model, train_loader, criterion, optimizer, scheduler)
        val_loss, val_acc = validate(model, val_loader, criterion)
        tqdm.write(f"loss {loss:.4f} val_loss {val_loss:.4f} val_acc {val_acc:.3f}")


if __name__ == "__main__":
    main()
