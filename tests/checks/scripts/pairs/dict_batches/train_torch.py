# ruff: noqa: N812
"""Ticket priority, with the rare classes weighted up."""

import torch
import torch.nn.functional as F
from tickets import FEATURES, load_tickets
from torch import nn
from torch.utils.data import DataLoader, Dataset

CLASS_WEIGHTS = torch.tensor([0.5, 1.0, 3.0])
EPOCHS = 14
PATIENCE = 3


class TicketDataset(Dataset):
    def __init__(self, frame):
        self.features = frame[FEATURES].to_numpy("float32")
        self.labels = frame["priority"].to_numpy()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return {
            "features": torch.tensor(self.features[index]),
            "label": torch.tensor(self.labels[index], dtype=torch.long),
        }


class Classifier(nn.Module):
    def __init__(self, n_features, n_classes):
        super().__init__()
        self.hidden = nn.Linear(n_features, 20)
        self.out = nn.Linear(20, n_classes)
        for layer in (self.hidden, self.out):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, features):
        return self.out(torch.tanh(self.hidden(features)))


def run():
    torch.manual_seed(3)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train, valid = load_tickets()
    train_loader = DataLoader(TicketDataset(train), batch_size=48, shuffle=True, num_workers=2)
    valid_loader = DataLoader(TicketDataset(valid), batch_size=48, num_workers=2)

    model = Classifier(len(FEATURES), 3).to(device)
    weights = CLASS_WEIGHTS.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    best, bad_epochs = float("inf"), 0
    for epoch in range(1, EPOCHS + 1):
        model.train()
        for batch in train_loader:
            batch = {key: value.to(device) for key, value in batch.items()}
            logits, labels = model(batch["features"]), batch["label"]
            loss = (F.cross_entropy(logits, labels, reduction="none") * weights[labels]).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        # Class weights count in training only.
        model.eval()
        total = 0.0
        with torch.no_grad():
            for batch in valid_loader:
                logits, labels = model(batch["features"].to(device)), batch["label"].to(device)
                total += F.cross_entropy(logits, labels, reduction="sum").item()
        valid_loss = total / len(valid)
        print(f"epoch {epoch} | valid loss {valid_loss:.4f}")

        if valid_loss < best:
            best, bad_epochs = valid_loss, 0
        else:
            bad_epochs += 1
        if bad_epochs >= PATIENCE:
            break

    torch.save(model.state_dict(), "tickets.pt")


if __name__ == "__main__":
    run()
