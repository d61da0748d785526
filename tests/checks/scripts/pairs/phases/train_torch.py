"""Digits with a rate that halves every four epochs, stopped on accuracy."""

import copy
import math
import time

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn, optim
from torch.utils.data import DataLoader, Subset, TensorDataset

torch.manual_seed(7)

digits = load_digits()
order = np.random.default_rng(7).permutation(len(digits.data))[:400]
pixels = (digits.data[order] / 16).astype("float32")
targets = digits.target[order]

everything = TensorDataset(torch.from_numpy(pixels), torch.from_numpy(targets))
datasets = {"train": Subset(everything, range(300)), "val": Subset(everything, range(300, 400))}
loaders = {
    name: DataLoader(part, batch_size=50, shuffle=name == "train")
    for name, part in datasets.items()
}


def he_normal_(weight):
    """Keras cuts the normal at two deviations, and widens it to keep the variance."""
    std = math.sqrt(2 / weight.shape[1]) / 0.87962566103423978
    nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)


def fit(model, criterion, optimizer, scheduler, num_epochs, patience):
    started = time.time()
    best_acc, best_weights, epochs_no_gain = -1.0, None, 0

    for epoch in range(num_epochs):
        for phase in ["train", "val"]:
            if phase == "train":
                model.train()
            else:
                model.eval()

            loss_sum, hits = 0.0, 0
            for inputs, labels in loaders[phase]:
                optimizer.zero_grad()
                with torch.set_grad_enabled(phase == "train"):
                    outputs = model(inputs)
                    loss = criterion(outputs, labels)
                    if phase == "train":
                        loss.backward()
                        optimizer.step()
                loss_sum += loss.item() * inputs.size(0)
                hits += torch.sum(outputs.argmax(1) == labels)

            epoch_loss = loss_sum / len(datasets[phase])
            epoch_acc = hits.double() / len(datasets[phase])
            print(f"{epoch + 1} {phase} loss: {epoch_loss:.4f} acc: {epoch_acc:.4f}")

            if phase == "train":
                scheduler.step()
            elif epoch_acc > best_acc:
                best_acc, epochs_no_gain = epoch_acc, 0
                best_weights = copy.deepcopy(model.state_dict())
            else:
                epochs_no_gain += 1

        if epochs_no_gain >= patience:
            break

    print(f"Took {time.time() - started:.0f}s. Best val accuracy: {best_acc:.4f}")
    model.load_state_dict(best_weights)
    return model


net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
he_normal_(net[0].weight)
nn.init.xavier_uniform_(net[2].weight)
nn.init.zeros_(net[0].bias)
nn.init.zeros_(net[2].bias)

sgd = optim.SGD(net.parameters(), lr=0.4)
decay = optim.lr_scheduler.StepLR(sgd, step_size=4, gamma=0.5)
net = fit(net, nn.CrossEntropyLoss(), sgd, decay, num_epochs=20, patience=4)
