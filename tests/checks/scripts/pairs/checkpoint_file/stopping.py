"""Early stopping that keeps the best model in a file."""

import torch


class EarlyStopping:
    """Call it with each validation loss, then look at `early_stop`."""

    def __init__(self, patience=7, delta=0.0, path="checkpoint.pt"):
        self.patience = patience
        self.delta = delta
        self.path = path
        self.counter = 0
        self.best_score = None
        self.early_stop = False

    def __call__(self, val_loss, model):
        score = -val_loss
        if self.best_score is None or score > self.best_score + self.delta:
            self.best_score = score
            self.counter = 0
            self.save_checkpoint(model)
            return
        self.counter += 1
        print(f"No improvement for {self.counter} of {self.patience} epochs")
        if self.counter >= self.patience:
            self.early_stop = True

    def save_checkpoint(self, model):
        torch.save(model.state_dict(), self.path)
