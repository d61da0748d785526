import keras
import numpy as np
import torch

import torch_side


def seed_frameworks(seed):
    """Seed Keras and torch with `seed`, and return a NumPy generator for the data."""
    keras.utils.set_random_seed(seed)
    torch.manual_seed(seed)
    return np.random.default_rng(seed)


def move_channels_first(images):
    return images.permute(0, 3, 1, 2)


def compute_accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean()


def freeze_second_biases(lstm):
    """Freeze each `bias_hh` of `lstm`. Keras has one bias, and two would double its update."""
    for name, parameter in lstm.named_parameters():
        if name.startswith("bias_hh"):
            parameter.requires_grad_(False)


def get_batch_size(batch):
    while isinstance(batch, dict | tuple | list):
        batch = next(iter(batch.values())) if isinstance(batch, dict) else batch[0]
    return len(batch)


def build_port_arguments(model, optimizer, compute_logs, scheduler=None):
    """Return the port's arguments for `check_port`.

    `compute_logs(*batch)` returns the batch's "loss" and metrics, by name.
    """

    def train_step(*batch):
        model.train()
        optimizer.zero_grad()
        loss = compute_logs(*batch)["loss"]
        loss.backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
        return loss

    @torch.no_grad()
    def validate(batches):
        model.eval()
        means = {}
        for batch in batches:
            for name, value in compute_logs(*batch).items():
                means.setdefault(name, torch_side.Mean()).update(
                    value, weight=get_batch_size(batch)
                )
        return {f"val_{name}": mean.result() for name, mean in means.items()}

    return {
        "torch_model": model,
        "optimizer": optimizer,
        "train_step": train_step,
        "validate": validate,
    }
