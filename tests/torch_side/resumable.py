"""A training that uses every class with a saved state, and also runs on the first release.

With that release on the path, `python resumable.py FILE` wrote `training-v1.pt`.
"""

import copy
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import torch_side

OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Adam": {"amsgrad": True, "clipnorm": 1.0},
    "AdamW": {},
    "RMSprop": {"momentum": 0.5, "centered": True},
}


def train(name, directory, epochs, states=None):
    """Train with optimizer `name` from `states`. Return the last states, decision and weights."""
    grid = torch.arange(240, dtype=torch.float64).reshape(60, 4)
    x = (grid**2).sin()
    y = x[:, :1] + (grid[:, :1] ** 3).cos()
    layers = nn.Linear(4, 8, bias=False), torch_side.BatchNormalization(8, 0.5), nn.Tanh()
    model = nn.Sequential(*layers, nn.Linear(8, 1)).double()
    # The first release accepted and ignored `eps` in a group.
    group = {"params": model.parameters()} | ({} if states else {"eps": 1.0})
    optimizer = getattr(torch_side, name)([group], 0.05, **OPTIMIZERS[name])
    components = {
        "model": model,
        "optimizer": optimizer,
        "plateau": torch_side.ReduceLROnPlateau(optimizer, patience=2, factor=0.5),
        "checkpoint": torch_side.ModelCheckpoint(model, Path(directory, "best.pt")),
        "stopper": torch_side.EarlyStopping(model, patience=6, restore_best_weights=True),
    }
    for key, state in (states or {}).items():
        components[key].load_state_dict(copy.deepcopy(state))
    with components["stopper"] as stopper:
        for _ in stopper.epochs(epochs):
            optimizer.zero_grad()
            nn.functional.mse_loss(model.train()(x[:30]), y[:30]).backward()
            optimizer.step()
            logs = {"val_loss": nn.functional.mse_loss(model.eval()(x[30:]), y[30:])}
            for key in ("plateau", "checkpoint", "stopper"):
                components[key].step(logs)
        states = copy.deepcopy(
            {key: component.state_dict() for key, component in components.items()}
        )
    return states, list(stopper.outcome.decision), model.state_dict()


if __name__ == "__main__":
    torch.manual_seed(0)
    saved = {}
    with tempfile.TemporaryDirectory() as scratch:
        for optimizer_name in OPTIMIZERS:
            early_states, _, _ = train(optimizer_name, scratch, 4)
            saved[optimizer_name] = early_states, *train(optimizer_name, scratch, 40, early_states)
    torch.save(saved, sys.argv[1])
