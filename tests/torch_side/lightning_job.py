"""Lightning `Trainer`s with two processes. `FSDPStrategy` requires a GPU, so it is subclassed."""

import os

import lightning
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from torch_side.lightning import KerasEarlyStopping


class CpuFsdpStrategy(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1))
        self.outputs = []

    def forward(self, x):
        return self.layers(x).sum()

    def training_step(self, batch, index):
        return self(batch)

    def validation_step(self, batch, index):
        self.outputs.append(self(batch).item())
        self.log("val_loss", [3.0, 1.0, 2.0, 2.0][self.current_epoch])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(strategy):
    model = Model()
    callback = KerasEarlyStopping(patience=2, restore_best_weights=True)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=4, callbacks=[callback],
        logger=False, enable_checkpointing=False, num_sanity_val_steps=0,
    )  # fmt: skip
    loader = torch.utils.data.DataLoader(torch.ones(2, 2))
    trainer.fit(model, loader, loader)
    return model, callback, trainer


def check_parent_receives_outcome():
    """Assert that the parent gets the outcome under `ddp_fork`, a faster `ddp_spawn` equivalent."""
    _, callback, _ = fit("ddp_fork")
    assert callback.outcome.decision == (4, True, 2, 2)
    assert callback.outcome.kept_logs == {"val_loss": 1.0}
    del os.environ["MASTER_PORT"]


def check_restore_under_fsdp():
    model, callback, trainer = fit(CpuFsdpStrategy())
    with torch.no_grad():
        output = trainer.strategy.model(torch.ones(1, 2)).item()
    assert callback.outcome.kept_epoch == 2
    assert output == model.outputs[1] != model.outputs[3], (output, model.outputs)


if __name__ == "__main__":
    if "LOCAL_RANK" not in os.environ:  # FSDP runs this script again for its second rank.
        check_parent_receives_outcome()
    check_restore_under_fsdp()
