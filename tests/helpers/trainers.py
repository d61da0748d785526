"""The libraries' training loops, on a model whose weight equals the epoch number."""

import lightning
import skorch
import torch
import transformers
from ignite.engine import Engine, Events
from torch import nn


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.epoch, self.unused = (
            nn.Parameter(torch.zeros(()), requires_grad=False),
            nn.Parameter(torch.zeros(())),
        )

    def forward(self, x, labels=None):
        if self.training:
            self.epoch += 1
        loss = self.unused * 0
        return x.float() + loss if labels is None else {"loss": loss, "logits": x.float()}

    def get_epoch(self):
        return int(self.epoch)


class LightningCounter(lightning.LightningModule):
    def __init__(self, values, monitor="val_loss"):
        super().__init__()
        self.counter, self.values, self.monitor = Counter(), values, monitor

    def training_step(self, batch, index):
        return self.counter(batch).sum()

    def validation_step(self, batch, index):
        self.log(self.monitor, self.values[self.counter.get_epoch() - 1], batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD([self.counter.unused], 0.1)


def fit_lightning(
    model, callbacks, output_directory, epochs=None, batches=1, ckpt_path=None, **options
):
    has_checkpoint = any(
        isinstance(callback, lightning.pytorch.callbacks.ModelCheckpoint) for callback in callbacks
    )
    trainer_options = {
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "logger": False,
    } | options
    trainer = lightning.Trainer(
        max_epochs=epochs or len(model.values),
        callbacks=callbacks,
        default_root_dir=output_directory,
        enable_checkpointing=has_checkpoint,
        accelerator="cpu",
        **trainer_options,
    )
    loader_class = torch.utils.data.DataLoader
    trainer.fit(
        model, loader_class(torch.zeros(batches)), loader_class(torch.zeros(1)), ckpt_path=ckpt_path
    )
    return trainer.global_step


def build_transformers_trainer(model, values, callbacks, output_directory, **arguments):
    data = [{"x": torch.zeros(1), "labels": torch.zeros(1)}]
    defaults = {"eval_strategy": "epoch", "save_strategy": "no", "num_train_epochs": len(values)}
    args = transformers.TrainingArguments(
        str(output_directory), report_to=[], disable_tqdm=True, use_cpu=True, **defaults | arguments
    )
    return transformers.Trainer(
        model, args, train_dataset=data, eval_dataset=data, callbacks=callbacks,
        compute_metrics=lambda _: {"score": values[model.get_epoch() - 1]},
    )  # fmt: skip


def fit_skorch(model, values, callbacks, monitor):
    """Fit `model` with skorch, log `values` as `monitor`, and return the epoch count."""

    class ScriptedMetric(skorch.callbacks.Callback):
        def on_epoch_end(self, net, **_):
            net.history.record(monitor, values[model.get_epoch() - 1])

    net = skorch.NeuralNetRegressor(
        model,
        max_epochs=len(values),
        train_split=None,
        callbacks=[ScriptedMetric(), *callbacks],
        verbose=0,
    )
    net.fit(torch.zeros(1, 1), torch.zeros(1, 1))
    return len(net.history)


def build_ignite_engines(model, values, monitor):
    trainer = Engine(lambda *_: model(torch.zeros(1)))
    evaluator = Engine(
        lambda engine, _: engine.state.metrics.update({monitor: values[model.get_epoch() - 1]})
    )
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    return trainer, evaluator
