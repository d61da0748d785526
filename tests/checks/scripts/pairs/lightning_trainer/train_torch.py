# ruff: noqa: N812
"""Three classes from twelve noisy features."""

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy


def make_data():
    rng = np.random.default_rng(4)
    x = rng.normal(size=(250, 12)).astype("float32")
    scores = x @ rng.normal(size=(12, 3)) + rng.normal(scale=1.5, size=(250, 3))
    return x, scores.argmax(axis=1)


class LitClassifier(L.LightningModule):
    def __init__(self, hidden=32, lr=0.08):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            nn.Linear(12, hidden),
            nn.ReLU(),
            nn.Dropout(0.2),
            nn.Linear(hidden, 3),
        )
        self.accuracy = MulticlassAccuracy(num_classes=3, average="micro")
        for module in self.net:
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self(x), y)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.accuracy.update(logits, y)
        self.log("val_loss", F.cross_entropy(logits, y), batch_size=len(y))
        self.log("val_acc", self.accuracy)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.9)


def main():
    L.seed_everything(4)
    x, y = map(torch.from_numpy, make_data())
    train_loader = DataLoader(TensorDataset(x[:180], y[:180]), batch_size=32, shuffle=True)
    val_loader = DataLoader(TensorDataset(x[180:], y[180:]), batch_size=32)

    early_stopping = EarlyStopping(monitor="val_loss", mode="min", patience=3, check_finite=False)
    checkpoint = ModelCheckpoint(dirpath="checkpoints", monitor="val_loss", save_top_k=1)
    trainer = L.Trainer(
        max_epochs=18,
        accelerator="cpu",
        callbacks=[early_stopping, checkpoint],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(LitClassifier(), train_loader, val_loader)
    print("Epochs:", trainer.current_epoch)

    best = LitClassifier.load_from_checkpoint(checkpoint.best_model_path)
    print(trainer.validate(best, val_loader, verbose=False))


if __name__ == "__main__":
    main()
