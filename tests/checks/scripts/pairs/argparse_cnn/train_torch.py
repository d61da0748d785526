# ruff: noqa: N812
"""A small convolutional network for 8 by 8 digits."""

import argparse
import copy

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torch_side import Adam, BatchNormalization, init_like_keras


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=40)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--patience", type=int, default=2)
    parser.add_argument("--seed", type=int, default=1)
    return parser.parse_args()


def load_data():
    digits = load_digits()
    images = torch.tensor(digits.images / 16.0, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)
    return TensorDataset(images[:260], labels[:260]), TensorDataset(
        images[260:350], labels[260:350]
    )


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 6, 3, padding=1, bias=False)
        self.bn1 = BatchNormalization(6, momentum=0.9)
        self.conv2 = nn.Conv2d(6, 12, 3)
        self.dropout = nn.Dropout(0.25)
        self.fc = nn.Linear(12 * 2 * 2, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 2)
        x = F.relu(self.conv2(x))
        x = self.dropout(torch.flatten(x, 1))
        return F.log_softmax(self.fc(x), dim=1)


def train(model, loader, optimizer):
    model.train()
    for data, target in loader:
        optimizer.zero_grad()
        loss = F.nll_loss(model(data), target)
        loss.backward()
        optimizer.step()


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    loss, correct = 0.0, 0
    for data, target in loader:
        output = model(data)
        loss += F.nll_loss(output, target, reduction="sum").item()
        correct += (output.argmax(dim=1) == target).sum().item()
    return loss / len(loader.dataset), correct / len(loader.dataset)


def main():
    args = parse_args()
    torch.manual_seed(args.seed)
    train_set, val_set = load_data()
    train_loader = DataLoader(train_set, batch_size=args.batch_size, shuffle=True)
    val_loader = DataLoader(val_set, batch_size=args.batch_size)

    model = ConvNet()
    init_like_keras(model)
    optimizer = Adam(model.parameters(), lr=args.lr)

    best_loss, best_model, misses = float("inf"), None, 0
    for epoch in range(1, args.epochs + 1):
        train(model, train_loader, optimizer)
        val_loss, val_acc = evaluate(model, val_loader)
        print(f"Epoch {epoch}: val loss {val_loss:.4f}, accuracy {100 * val_acc:.1f}%")
        if val_loss < best_loss:
            best_loss, misses = val_loss, 0
            best_model = copy.deepcopy(model)
        else:
            misses += 1
            if misses == args.patience:
                break

    print("Best model:", evaluate(best_model, val_loader))
    torch.save(best_model.state_dict(), "digits_cnn.pt")


if __name__ == "__main__":
    main()
