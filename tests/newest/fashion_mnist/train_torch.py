"""Usage: train_torch.py DATA_ROOT. The port of train_keras.py."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms
from torchvision.transforms import v2

import torch_side

train_transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.286, 0.353)])
validation_transform = v2.Compose(
    [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.286], [0.353])]
)
train_set = datasets.FashionMNIST(sys.argv[1], train=True, transform=train_transform)
validation_set = datasets.FashionMNIST(sys.argv[1], train=False, transform=validation_transform)
train_loader = DataLoader(Subset(train_set, range(1000)), 64, shuffle=True, pin_memory=True)
validation_loader = DataLoader(Subset(validation_set, range(200)), 64)

device = torch.device("cuda")
model = nn.Sequential(
    nn.Conv2d(1, 8, 3),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Dropout(0.2),
    nn.Linear(8 * 13 * 13, 10),
).to(device)
torch_side.init_like_keras(model)
optimizer = torch_side.Adam(model.parameters())
criterion = nn.CrossEntropyLoss()

with torch_side.EarlyStopping(model, patience=2, restore_best_weights=True) as stopper:
    for _ in range(6):
        model.train()
        for images, labels in train_loader:
            optimizer.zero_grad()
            criterion(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()

        model.eval()
        val_loss = torch_side.Mean()
        with torch.no_grad():
            for images, labels in validation_loader:
                loss = criterion(model(images.to(device)), labels.to(device))
                val_loss.update(loss, weight=len(images))
        if stopper.step({"val_loss": val_loss.result()}):
            break
