"""A training loop that stops early and ends with the best weights."""

import copy
import math

import torch


class Trainer:
    def __init__(self, model, criterion, optimizer, patience):
        self.model = model
        self.criterion = criterion
        self.optimizer = optimizer
        self.patience = patience
        self.best_loss = math.inf
        self.best_state = None
        self.stale = 0

    def _run_epoch(self, loader, training):
        self.model.train(training)
        total, seen = 0.0, 0
        for tokens, labels in loader:
            with torch.set_grad_enabled(training):
                loss = self.criterion(self.model(tokens), labels)
            if training:
                self.optimizer.zero_grad(set_to_none=True)
                loss.backward()
                self.optimizer.step()
            total += loss.item() * len(labels)
            seen += len(labels)
        return total / seen

    def _should_stop(self, val_loss):
        if val_loss < self.best_loss:
            self.best_loss = val_loss
            self.best_state = copy.deepcopy(self.model.state_dict())
            self.stale = 0
            return False
        self.stale += 1
        return self.stale >= self.patience

    def evaluate(self, loader):
        return self._run_epoch(loader, training=False)

    def fit(self, train_loader, val_loader, epochs):
        for epoch in range(epochs):
            train_loss = self._run_epoch(train_loader, training=True)
            val_loss = self.evaluate(val_loader)
            print(f"[{epoch + 1}/{epochs}] train {train_loss:.4f} val {val_loss:.4f}")
            if self._should_stop(val_loss):
                break
        self.model.load_state_dict(self.best_state)
