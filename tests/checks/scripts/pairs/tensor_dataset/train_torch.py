"""Breast cancer diagnosis, with the last fifth of the training set held out."""

import torch
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_side

torch.manual_seed(42)

X, y = load_breast_cancer(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(
    X, y, train_size=300, random_state=42, stratify=y
)
scaler = StandardScaler()
X_train = scaler.fit_transform(X_train)
X_test = scaler.transform(X_test)

features = torch.tensor(X_train, dtype=torch.float32)
labels = torch.tensor(y_train, dtype=torch.float32).unsqueeze(1)
split = int(len(features) * 0.8)
train_set = TensorDataset(features[:split], labels[:split])
val_set = TensorDataset(features[split:], labels[split:])
train_loader = DataLoader(train_set, batch_size=32, shuffle=True)
val_loader = DataLoader(val_set, batch_size=32)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(30, 24)
        self.dropout = nn.Dropout(0.3)
        self.fc2 = nn.Linear(24, 1)

    def forward(self, x):
        x = self.dropout(torch.relu(self.fc1(x)))
        return self.fc2(x)


model = torch_side.init_like_keras(Net())
criterion = nn.BCEWithLogitsLoss()
optimizer = torch_side.RMSprop(model.parameters(), lr=0.01)

with torch_side.EarlyStopping(model, patience=3, restore_best_weights=True) as stopper:
    for epoch in range(20):
        model.train()
        for xb, yb in train_loader:
            optimizer.zero_grad()
            loss = criterion(model(xb), yb)
            loss.backward()
            optimizer.step()

        model.eval()  # No dropout from here on.
        val_loss = 0.0
        with torch.no_grad():
            for xb, yb in val_loader:
                val_loss += criterion(model(xb), yb).item() * xb.size(0)
        val_loss /= len(val_loader.dataset)
        print(f"Epoch {epoch + 1}: val_loss {val_loss:.4f}")
        if stopper.step({"val_loss": val_loss}):
            break

with torch.no_grad():
    predicted = model(torch.tensor(X_test, dtype=torch.float32)).squeeze(1) > 0
print(f"Test accuracy: {(predicted.numpy() == y_test).mean():.3f}")
