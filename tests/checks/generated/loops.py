"""The port's `train_step` and `validate`, as methods, partials or closures."""

from collections import defaultdict
from functools import partial

import torch

import torch_side


class Objective:
    """Computes the loss and the metric of a batch."""

    def __init__(self, context, models, loss_weights, metric_name):
        self.forward, self.heads, self.penalties = models.forward, models.heads, context.penalties
        self.loss_weights, self.metric_name = loss_weights, metric_name
        register_flag = context.faults.register_flag
        self.no_penalty = register_flag("loss", "regularizer left out", self.penalties)
        self.half_penalty = register_flag("loss", "regularizer halved", self.penalties)
        self.unweighted = register_flag("loss", "loss weights left out", loss_weights)
        self.no_validation_penalty = register_flag(
            "validation", "regularizer left out", self.penalties
        )

    def compute_loss(self, outputs, y, validating=False):
        targets = y if len(self.heads) > 1 else [y]
        losses = [h.loss(o, t) for h, o, t in zip(self.heads, outputs, targets, strict=True)]
        if self.loss_weights and not self.unweighted:
            losses = [w * loss for w, loss in zip(self.loss_weights, losses, strict=True)]
        loss = sum(losses[1:], losses[0])
        if not self.penalties or self.no_penalty or (validating and self.no_validation_penalty):
            return loss
        penalty = sum(l1 * w.abs().sum() + l2 * w.square().sum() for w, l1, l2 in self.penalties)
        return loss + (penalty / 2 if self.half_penalty else penalty)

    def compute_logs(self, x, y):
        outputs = self.forward(x)
        logs = {"val_loss": self.compute_loss(outputs, y, validating=True)}
        if self.metric_name:
            logs[f"val_{self.metric_name}"] = self.heads[0].metric(outputs[0], y)
        return logs, len(outputs[0])


class LoopOptions:
    """Equivalent variants of the training loop, and the flags of its faults."""

    def __init__(self, context, metric_name):
        self.return_type = context.choose("tensor", "detached", "float")
        self.train_mode_in_step = context.sample_bool(0.75)  # Otherwise `validate` restores it.
        self.averages_manually = context.sample_bool(0.5)
        self.no_grad_context = context.choose(torch.no_grad, torch.no_grad, torch.inference_mode)

        self.faults, register_flag = context.faults, context.faults.register_flag
        has_modes = context.traits & {"noise", "statistics"}
        self.no_train = register_flag(
            "validation", "model.train() left out", has_modes and self.train_mode_in_step
        )
        self.no_eval = register_flag("validation", "model.eval() left out", has_modes)
        self.unweighted = register_flag("validation", "mean of batch means")
        self.drop_last = register_flag("validation", "short last batch dropped")
        self.last_only = register_flag("validation", "last batch only")
        self.percent = register_flag("validation", "accuracy in percent", metric_name == "accuracy")
        self.second_pass = register_flag(
            "statistics", "second forward pass for logging", "statistics" in context.traits
        )


def train_step(model, objective, update, options, x, y):
    options.faults.count_step()
    if options.train_mode_in_step and not options.no_train:
        model.train()
    update.begin_step()
    loss = objective.compute_loss(objective.forward(x), y)
    update.finish_step(loss)
    if options.second_pass:
        with torch.no_grad():
            objective.forward(x)
    if options.return_type == "float":
        return loss.item()
    return loss.detach() if options.return_type == "detached" else loss


def validate(model, objective, after_epoch, options, batches):
    if not options.no_eval:
        model.eval()
    with options.no_grad_context():
        results = [objective.compute_logs(x, y) for x, y in batches]
    if options.drop_last:
        results = [(logs, size) for logs, size in results if size == results[0][1]]
    if options.last_only:
        results = results[-1:]
    if options.unweighted:
        results = [(logs, 1) for logs, _ in results]
    logs = (
        _average_manually(results)
        if options.averages_manually
        else _average_with_mean_metric(results)
    )
    if options.percent:
        logs["val_accuracy"] *= 100
    if after_epoch:
        after_epoch(logs)
    if not options.train_mode_in_step:
        model.train()
    return logs


def _average_manually(results):
    sample_count = sum(size for _, size in results)
    return {
        name: sum(logs[name].item() * size for logs, size in results) / sample_count
        for name in results[0][0]
    }


def _average_with_mean_metric(results):
    means = defaultdict(torch_side.Mean)
    for logs, size in results:
        for name, value in logs.items():
            means[name].update(value, weight=size)
    return {name: mean.result() for name, mean in means.items()}


class Trainer:
    """A typical trainer class, which appends each epoch's logs to `history`."""

    def __init__(self, model, objective, update, after_epoch, options):
        self.model, self.objective, self.update = model, objective, update
        self.after_epoch, self.options = after_epoch, options
        self.history = []

    def train_step(self, x, y):
        return train_step(self.model, self.objective, self.update, self.options, x, y)

    def validate(self, batches):
        logs = validate(self.model, self.objective, self.after_epoch, self.options, batches)
        self.history.append(logs)
        return logs


def bind_as_methods(*parts):
    trainer = Trainer(*parts)
    return trainer.train_step, trainer.validate


def bind_as_partials(model, objective, update, after_epoch, options):
    return (
        partial(train_step, model, objective, update, options),
        partial(validate, model, objective, after_epoch, options),
    )


def bind_as_closures(model, objective, update, after_epoch, options):
    step_count = 0

    def run_step(inputs, targets):
        nonlocal step_count
        step_count += 1
        return train_step(model, objective, update, options, inputs, targets)

    def run_validation(loader):
        return validate(model, objective, after_epoch, options, loader)

    return run_step, run_validation
