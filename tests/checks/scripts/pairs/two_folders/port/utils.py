"""The signals, as (samples, channels, time), and the pieces of the training."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def get_loaders(batch_size):
    rng = np.random.default_rng(8)
    labels = rng.integers(0, 2, size=220)
    phase = rng.uniform(0, 2 * np.pi, size=(220, 1, 2))
    steps = np.arange(16)[None, :, None] * (0.6 + 0.4 * labels[:, None, None])
    signals = (np.sin(steps + phase) + rng.normal(scale=0.8, size=(220, 16, 2))).astype("float32")
    x, y = torch.from_numpy(signals).permute(0, 2, 1), torch.from_numpy(labels)
    train = DataLoader(TensorDataset(x[:160], y[:160]), batch_size, shuffle=True)
    return train, DataLoader(TensorDataset(x[160:], y[160:]), batch_size)


def glorot_init(module):
    if isinstance(module, nn.Conv1d | nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            nn.init.constant_(module.bias, 0)


@torch.no_grad()
def mean_loss(model, loader, criterion):
    model.eval()
    outputs, targets = zip(*[(model(x), y) for x, y in loader], strict=True)
    return criterion(torch.cat(outputs), torch.cat(targets)).item()
