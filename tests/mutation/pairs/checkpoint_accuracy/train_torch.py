import torch
from samples import load_samples
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_side


class Classifier(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.hidden = nn.Linear(4, width)
        self.head = nn.Linear(width, 3)

    def forward(self, inputs):
        return self.head(nn.functional.elu(self.hidden(inputs)))


class EarlyStopping:
    def __init__(self, path, patience=5):
        self.path = path
        self.patience = patience
        self.best_score = -1.0
        self.counter = 0
        self.should_stop = False

    def update(self, score, model):
        if score > self.best_score:
            self.best_score = score
            self.counter = 0
            torch.save(model.state_dict(), self.path)
        else:
            self.counter += 1
            self.should_stop = self.counter >= self.patience


def train_epoch(model, optimizer, train_loader, epoch):
    model.train()
    for step, (x, y) in enumerate(train_loader):
        optimizer.zero_grad()
        output = model(x)
        loss = nn.functional.cross_entropy(output, y)
        loss.backward()
        optimizer.step()


@torch.no_grad()
def compute_accuracy(model, loader):
    model.eval()
    correct_count = 0
    for inputs, targets in loader:
        correct_count += (model(inputs).argmax(dim=1) == targets).sum().item()
    return correct_count / len(loader.dataset)


def main():
    torch.manual_seed(0)
    features, labels = map(torch.tensor, load_samples("multiclass"))
    train_count = 36
    x_train, y_train = features[:train_count], labels[:train_count]
    x_val, y_val = features[train_count:], labels[train_count:]
    train_loader = DataLoader(TensorDataset(x_train, y_train), batch_size=20, shuffle=False)
    val_loader = DataLoader(TensorDataset(x_val, y_val), batch_size=32)

    model = Classifier(6)
    torch_side.init_like_keras(model)
    optimizer = torch_side.RMSprop(model.parameters(), lr=0.08, rho=0.8)
    stopper = EarlyStopping("best.pt", patience=3)
    for epoch in range(1, 13):
        train_epoch(model, optimizer, train_loader, epoch)
        val_accuracy = compute_accuracy(model, val_loader)
        stopper.update(val_accuracy, model)
        if stopper.should_stop:
            break
    model.load_state_dict(torch.load("best.pt"))
    print(model(x_val[:3]))


if __name__ == "__main__":
    main()
