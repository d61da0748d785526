"""Cases for the stages from `loss` to `stopping`."""

import tempfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import torch
from keras import layers
from keras import optimizers as keras_optimizers
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as fn
from torch.utils.checkpoint import checkpoint

import parity
import torch_side
from parity.checks import causes
from parity.recording import recorder
from tests.checks.causes.fault_injection import (
    apply_optimizer_fix,
    evaluate_fix,
    evaluate_snippet,
    get_fix_arguments,
    register_case,
    run_snippet,
)
from tests.helpers.small import (
    BATCH_SIZE,
    CLASSES,
    Apply,
    Port,
    X,
    Y,
    build_keras_model,
    run_check,
    split_data,
    wrap_as_sequence,
    wrap_recurrent,
)


def build_classifier(**options):
    loss = "sparse_categorical_crossentropy"
    return build_keras_model(head=layers.Dense(3, "softmax"), loss=loss, **options)


@register_case(causes.SOFTMAX_TWICE)
def inject_softmax_twice(fix):
    head = nn.Sequential(nn.Linear(16, 3), *([] if fix else [nn.Softmax(1)]))
    return run_check(build_classifier(), Port(head=head, loss=fn.cross_entropy), y=CLASSES)


@register_case(causes.SIGMOID_TWICE)
def inject_sigmoid_twice(fix):
    keras_model = build_keras_model(head=layers.Dense(1, "sigmoid"), loss="binary_crossentropy")
    head = nn.Sequential(nn.Linear(16, 1), *([] if fix else [nn.Sigmoid()]))
    port = Port(head=head, loss=fn.binary_cross_entropy_with_logits)
    return run_check(keras_model, port, y=(Y > 0).astype("float32"))


@register_case(causes.BROADCAST)
def inject_broadcast(fix):
    def compute_loss(self, x, y):
        return evaluate_fix(fix, r": (.*)\.$", criterion=fn.mse_loss, model=self.model, x=x, y=y)

    return run_check(
        build_keras_model(),
        Port().override(compute_loss=compute_loss) if fix else Port(),
        y=Y[:, 0],
    )


@register_case(causes.SUM_FOR_MEAN)
def inject_sum_for_mean(fix):
    reduction = evaluate_fix(fix, r"reduction=('\w+')") if fix else "sum"
    return run_check(build_keras_model(), Port(loss=nn.MSELoss(reduction=reduction)))


def check_regularizer(penalty, in_validation=True):
    def compute_loss(self, x, y):
        loss = fn.mse_loss(self.model(x), y)
        return penalty(self.model, loss) if in_validation or self.model.training else loss

    head = layers.Dense(1, kernel_regularizer=keras.regularizers.L1L2(1e-3, 1e-2))
    return run_check(build_keras_model(head=head), Port().override(compute_loss=compute_loss))


def build_penalty_from_fix(fix):
    return lambda model, loss: run_snippet(fix, model=model, loss=loss)["loss"]


def build_scaled_penalty(factor):
    def add_penalty(model, loss):
        weight = model[2].weight
        return loss + factor * (1e-3 * weight.abs().sum() + 1e-2 * weight.square().sum())

    return add_penalty


@register_case(causes.MISSING_REGULARIZER)
def inject_missing_regularizer(fix):
    return check_regularizer(build_penalty_from_fix(fix) if fix else build_scaled_penalty(0))


@register_case(causes.REGULARIZER_SCALE)
def inject_regularizer_scale(fix):
    return check_regularizer(build_penalty_from_fix(fix) if fix else build_scaled_penalty(0.5))


@register_case(causes.VALIDATION_REGULARIZER)
def inject_regularizer_not_in_validation(fix):
    return check_regularizer(
        build_penalty_from_fix(fix) if fix else build_scaled_penalty(1), in_validation=bool(fix)
    )


@register_case(causes.LOSS_UNKNOWN)
def inject_loss_unknown(fix):
    loss = nn.HuberLoss(delta=0.5 if fix else 1.0)
    return run_check(build_keras_model(loss=keras.losses.Huber(0.5)), Port(loss=loss))


@register_case(causes.MISSING_ZERO_GRAD)
def inject_missing_zero_grad(fix):
    return run_check(
        build_keras_model(),
        Port() if fix else Port().override(update=lambda self: self.optimizer.step()),
    )


@register_case(causes.GRADIENT_SCALE)
def inject_gradient_scale(fix):
    divisor = evaluate_fix(fix, r"by (\S+) before") if fix else 1
    port = Port().override(backward=lambda self, loss: (3 * loss / divisor).backward())
    return run_check(build_keras_model(), port)


@register_case(causes.GRADIENTS_UNKNOWN)
def inject_gradients_unknown(fix):
    skip = Apply(lambda self, x: (x + (x if fix else x.detach())) / 2)
    return run_check(build_keras_model(), Port(skip))


@register_case(causes.NO_UPDATE)
def inject_no_update(fix):
    return run_check(
        build_keras_model(), Port() if fix else Port().override(update=lambda self: None)
    )


@register_case(causes.ACCUMULATION)
def inject_accumulation(fix):
    def backward(self, loss):
        evaluate_fix(fix, r"on (loss / \d)", loss=loss).backward()

    def update(self):
        if (self.steps + 1) % evaluate_fix(fix, r"once in (\d)") == 0:
            Port.update(self)

    keras_model = build_keras_model(
        optimizer=keras_optimizers.SGD(0.1, gradient_accumulation_steps=3)
    )
    return run_check(
        keras_model, Port().override(backward=backward, update=update) if fix else Port()
    )


def check_optimizers(keras_optimizer, torch_optimizer, fix=None, **options):
    port = apply_optimizer_fix(Port(optimizer=torch_optimizer), fix)
    return run_check(build_keras_model(optimizer=keras_optimizer), port, **options)


@register_case(causes.OPTIMIZER)
def inject_other_optimizer(fix):
    return check_optimizers(keras_optimizers.RMSprop(0.01, clipvalue=9e9), torch_side.Adam, fix)


@register_case(causes.LEARNING_RATE)
def inject_learning_rate(fix):
    lr = evaluate_fix(fix, r"Set lr to (.*)\.$") if fix else 0.101
    return check_optimizers(None, lambda parameters: torch.optim.SGD(parameters, lr))


@register_case(causes.OPTIMIZER_OPTION)
def inject_optimizer_option(fix):
    beta_2 = evaluate_fix(fix, r"Set beta_2 to (.*)\.$") if fix else 0.99
    return check_optimizers("adam", lambda parameters: torch_side.Adam(parameters, beta_2=beta_2))


@register_case(causes.EPSILON_PLACEMENT)
def inject_epsilon_placement(fix):
    """The printed snippet must preserve an option whose value is zero."""
    keras_optimizer = keras_optimizers.Adam(beta_1=0.0, beta_2=0.9)
    return check_optimizers(keras_optimizer, lambda p: torch.optim.Adam(p, betas=(0.0, 0.9)), fix)


@register_case(causes.MOMENTUM_FORM)
def inject_momentum_form(fix):
    callbacks = [keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 * 0.5**epoch)]
    keras_optimizer = keras_optimizers.SGD(0.1, 0.9)
    return check_optimizers(
        keras_optimizer, lambda p: torch.optim.SGD(p, 0.1, 0.9), fix, callbacks=callbacks
    )


@register_case(causes.MOMENTUM_FORM)
def inject_momentum_form_at_a_late_change(fix):
    schedule = keras_optimizers.schedules.PiecewiseConstantDecay([7], [0.1, 0.01])
    keras_optimizer = keras_optimizers.SGD(schedule, 0.9)
    return check_optimizers(keras_optimizer, lambda p: torch.optim.SGD(p, 0.1, 0.9), fix)


@register_case(causes.L2_FOR_DECOUPLED_DECAY)
def inject_l2_for_decoupled_decay(fix):
    keras_optimizer = keras_optimizers.SGD(0.1, 0.9, weight_decay=0.1)
    return check_optimizers(
        keras_optimizer, lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.1), fix
    )


@register_case(causes.DECAY_EXCLUSION)
def inject_decay_exclusion(fix):
    keras_optimizer = keras_optimizers.AdamW(0.03, weight_decay=0.1)
    keras_optimizer.exclude_from_weight_decay(var_names=["bias"])
    return check_optimizers(keras_optimizer, lambda p: torch_side.AdamW(p, 0.03, 0.1), fix)


@register_case(causes.SCHEDULE)
def inject_schedule(fix):
    port = Port()
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(port.optimizer, 300)
    if fix:
        port.override(after_step=lambda self: scheduler.step())
    keras_optimizer = keras_optimizers.SGD(keras_optimizers.schedules.CosineDecay(0.1, 300))
    return run_check(build_keras_model(optimizer=keras_optimizer), port)


def check_clipping(fix, manual_max_norm):
    def backward(self, loss):
        loss.backward()
        if manual_max_norm and not fix:
            nn.utils.clip_grad_norm_(self.model.parameters(), manual_max_norm)

    options = eval(f"dict({fix.fix.split()[1]})") if fix else {}
    port = Port(optimizer=lambda p: torch_side.SGD(p, 0.1, **options)).override(backward=backward)
    return run_check(build_keras_model(optimizer=keras_optimizers.SGD(0.1, clipnorm=0.5)), port)


@register_case(causes.MISSING_CLIPPING)
def inject_missing_clipping(fix):
    return check_clipping(fix, None)


@register_case(causes.CLIPPING)
def inject_clipping_by_the_global_norm(fix):
    return check_clipping(fix, 0.5)


@register_case(causes.CLIPPING_EXTRA)
def inject_clipping_extra(fix):
    limit = None if fix else 5.0
    return check_optimizers(None, lambda p: torch_side.SGD(p, 0.1, clipvalue=limit))


@register_case(causes.CONSTRAINT)
def inject_constraint(fix):
    port = Port().override(after_step=lambda self: fix and self.model[2].weight.clamp_(min=0))
    return run_check(build_keras_model(head=layers.Dense(1, kernel_constraint="non_neg")), port)


@register_case(causes.SECOND_BIAS)
def inject_second_bias(fix):
    port = Port(wrap_recurrent(nn.LSTM(4, 4, batch_first=True)))
    if fix:
        run_snippet(fix, model=port.model)
    return run_check(
        build_keras_model(*wrap_as_sequence(layers.LSTM(4, return_sequences=True))), port
    )


@register_case(causes.NOT_TRAINED)
def inject_not_trained(fix):
    skipped = 0 if fix else 2
    return check_optimizers(None, lambda parameters: torch.optim.SGD([*parameters][skipped:], 0.1))


@register_case(causes.NO_GRADIENT)
def inject_detached(fix):
    port = Port()
    if not fix:
        port.model[1].register_forward_hook(lambda module, inputs, output: output.detach())
    return run_check(build_keras_model(), port)


@register_case(causes.FROZEN_IN_KERAS)
def inject_frozen_in_keras(fix):
    port = Port()
    if fix:
        run_snippet(fix, model=port.model)
    return run_check(build_keras_model(head=layers.Dense(1, trainable=False)), port)


@register_case(causes.EMA)
def inject_ema(fix):
    port = Port()
    if fix:
        names = run_snippet(fix, model=port.model)
        port.override(after_step=lambda self: evaluate_fix(fix, r"call (\S+) after", **names))
    return run_check(build_keras_model(optimizer=keras_optimizers.SGD(0.1, use_ema=True)), port)


@register_case(causes.UPDATE_UNKNOWN)
def inject_update_unknown(fix):
    return check_optimizers(None, lambda p: torch.optim.SGD(p, 0.1, maximize=not fix))


@register_case(causes.EQUATION)
def inject_stock_nadam(fix):
    return check_optimizers("nadam", lambda p: torch.optim.NAdam(p, 0.001, eps=1e-7), fix)


@register_case(causes.CUSTOM_UPDATE)
def inject_update_by_hand(fix):
    def update(self):
        for parameter in self.model.parameters():
            parameter.data -= 0.1 * parameter.grad
        self.model.zero_grad()

    return run_check(build_keras_model(), Port() if fix else Port().override(update=update))


@register_case(causes.PENALTY_IN_UPDATE)
def inject_l2_as_weight_decay(fix):
    def compute_loss(self, x, y):
        loss = Port.compute_loss(self, x, y)
        if fix:
            return run_snippet(fix, model=self.model, loss=loss)["loss"]
        return loss + 0.01 * self.model[2].weight.detach().square().sum()

    def build_optimizer(parameters):
        *others, kernel, bias = parameters
        decayed = {"params": [kernel], "weight_decay": 0 if fix else 0.02}
        return torch.optim.SGD([{"params": [*others, bias]}, decayed], 0.1)

    head = layers.Dense(1, kernel_regularizer=keras.regularizers.L2(0.01))
    return run_check(
        build_keras_model(head=head),
        Port(optimizer=build_optimizer).override(compute_loss=compute_loss),
    )


@register_case(causes.CHECKPOINTING)
def inject_checkpointed_dropout(fix):
    def forward(self, x):
        return self.block(x) if fix else checkpoint(self.block, x, use_reentrant=False)

    block = nn.Sequential(nn.Dropout(0.5), nn.Linear(16, 16))
    return run_check(
        build_keras_model(layers.Dropout(0.5), layers.Dense(16)), Port(Apply(forward, block=block))
    )


@register_case(causes.STARTING_RATE)
def inject_starting_rate(fix):
    callbacks = [keras.callbacks.LearningRateScheduler(lambda epoch: 0.02)]
    lr = 0.02 if fix else 0.5
    return check_optimizers(None, lambda p: torch.optim.SGD(p, lr), callbacks=callbacks)


@register_case(causes.CALLBACK)
def inject_own_callback(fix):
    class Halve(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.optimizer.learning_rate.assign(self.model.optimizer.learning_rate / 2)

    def halve_rate(self, logs):
        self.optimizer.param_groups[0]["lr"] /= 2

    port = Port().override(after_validation=halve_rate) if fix else Port()
    return run_check(build_keras_model(), port, callbacks=[Halve()])


@register_case(causes.CUSTOM_TRAIN_STEP)
def inject_two_updates_in_a_step(fix):
    class Twice(keras.Sequential):
        def train_step(self, data):
            super().train_step(data)
            return super().train_step(data)

    return run_check(build_keras_model(cls=keras.Sequential if fix else Twice), Port())


@register_case(causes.RECORDING)
def inject_recording_without_whole_steps(fix):
    keras_model = build_keras_model(optimizer=keras_optimizers.SGD(0.1, use_ema=True))
    port = Port()
    average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.99)
    averaged = torch.optim.swa_utils.AveragedModel(port.model, multi_avg_fn=average)
    port.override(after_step=lambda self: averaged.update_parameters(self.model))
    options = {"batch_size": BATCH_SIZE, "epochs": 2 if fix else 6}
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(recorder, "WHOLE_STEP_BYTES", 0),
    ):
        path = Path(directory, "port.parity")
        parity.record_port(keras_model, out=path, **split_data(), **options)
        return parity.verify_port(path, port.model, **port.get_training_code(), **split_data())


@register_case(causes.BATCHNORM_MOMENTUM)
def inject_batchnorm_momentum(fix):
    norm = torch_side.BatchNormalization(16, **get_fix_arguments(fix, {"momentum": 0.1}))
    return run_check(build_keras_model(layers.BatchNormalization(momentum=0.9)), Port(norm))


@register_case(causes.BATCHNORM_VARIANCE)
def inject_batchnorm_variance(fix):
    norm = evaluate_snippet(fix) if fix else nn.BatchNorm1d(16, 1e-3, 0.01, affine=False)
    return run_check(
        build_keras_model(layers.BatchNormalization(scale=False, center=False)), Port(norm)
    )


@register_case(causes.STATISTICS_UNKNOWN)
def inject_statistics_unknown(fix):
    norm = torch_side.BatchNormalization(16)
    port = Port(norm).override(after_step=lambda self: fix or norm.running_mean.zero_())
    return run_check(build_keras_model(layers.BatchNormalization()), port)


def check_dropout(module=None, **parts):
    return run_check(
        build_keras_model(layers.Dropout(0.2)), Port(module or nn.Dropout(0.2)).override(**parts)
    )


@register_case(causes.MISSING_EVAL)
def inject_missing_eval(fix):
    return check_dropout(before_validation=lambda self: fix and self.model.eval())


@register_case(causes.ALWAYS_TRAINING)
def inject_functional_dropout(fix):
    return check_dropout(Apply(lambda self, x: fn.dropout(x, 0.2, self.training if fix else True)))


@register_case(causes.MISSING_TRAIN)
def inject_missing_train(fix):
    return check_dropout(before_step=lambda self: fix and self.model.train())


def check_averaging(fix, average):
    def compute_logs(self, batches):
        return {"val_loss": average([self.compute_loss(x, y) for x, y in batches])}

    return run_check(build_keras_model(), Port() if fix else Port().override(logs=compute_logs))


@register_case(causes.MEAN_OF_BATCH_MEANS)
def inject_mean_of_batch_means(fix):
    return check_averaging(fix, np.mean)


@register_case(causes.LAST_BATCH_ONLY)
def inject_last_batch_only(fix):
    return check_averaging(fix, lambda losses: losses[-1])


def check_accuracy(accuracy):
    def compute_logs(self, batches):
        x, y = map(torch.cat, zip(*batches, strict=True))
        return Port.logs(self, batches) | {"val_accuracy": accuracy(self.model(x), y)}

    port = Port(head=nn.Linear(16, 3), loss=fn.cross_entropy).override(logs=compute_logs)
    return run_check(build_classifier(metrics=["accuracy"]), port, y=CLASSES)


@register_case(causes.PERCENT)
def inject_percent(fix):
    factor = 1 if fix else 100
    return check_accuracy(lambda logits, y: factor * (logits.argmax(1) == y).float().mean())


@register_case(causes.VALIDATION_UNKNOWN)
def inject_validation_on_half_of_the_batches(fix):
    def compute_logs(self, batches):
        return Port.logs(self, batches if fix else [(x[::2], y[::2]) for x, y in batches])

    return run_check(build_keras_model(), Port().override(logs=compute_logs))


@register_case(causes.METRIC)
def inject_metric_that_is_not_monitored(fix):
    choose = torch.argmax if fix else torch.argmin
    return check_accuracy(lambda logits, y: (choose(logits, 1) == y).float().mean())


@register_case(causes.AUC)
def inject_exact_auc(fix):
    def compute_logs(self, batches):
        x, y = map(torch.cat, zip(*batches, strict=True))
        probabilities = self.model(x).sigmoid()
        value = roc_auc_score(y, probabilities)
        if fix:
            auc = run_snippet(fix)["auc"]
            auc.update(y, probabilities)
            value = auc.result()
        return Port.logs(self, batches) | {"val_auc": value}

    metrics = [keras.metrics.AUC(10, name="auc")]
    keras_model = build_keras_model(head=layers.Dense(1, "sigmoid"), loss="bce", metrics=metrics)
    port = Port(loss=fn.binary_cross_entropy_with_logits).override(logs=compute_logs)
    return run_check(keras_model, port, y=(CLASSES[:, None] > 0).astype("float32"))


@register_case(causes.CHANGES_WEIGHTS)
def inject_validate_changes_weights(fix):
    port = Port().override(
        after_validation=lambda self, logs: fix or self.model[0].weight.mul_(0.99)
    )
    return run_check(build_keras_model(), port)


@register_case(causes.ROUNDING)
def inject_tie_broken_by_the_last_bits(fix):
    """With lr=0, Keras's val_loss is constant and the port's decreases by rounding error."""

    def compute_logs(self, batches):
        drift = 0 if fix else 1e-7 * self.steps
        return {"val_loss": Port.logs(self, batches)["val_loss"] * (1 - drift)}

    port = Port(optimizer=lambda parameters: torch.optim.SGD(parameters, 0)).override(
        logs=compute_logs
    )
    keras_model = build_keras_model(optimizer=keras_optimizers.SGD(0.0))
    return run_check(keras_model, port, callbacks=[keras.callbacks.EarlyStopping(patience=1)])


@register_case(causes.CUSTOM_STOPPER)
def inject_own_stopper(fix):
    class Stop(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.stop_training = epoch == 1

    return run_check(
        build_keras_model(), Port(), callbacks=[keras.callbacks.EarlyStopping() if fix else Stop()]
    )


@register_case(causes.UNEVEN_EPOCHS)
def inject_steps_per_epoch_that_leaves_one_batch(fix):
    return run_check(build_keras_model(), Port(), steps_per_epoch=None if fix else 3)


@register_case(causes.OPTIMIZER_STATE)
def inject_loaded_optimizer_state(fix):
    keras_model = build_keras_model(optimizer=keras_optimizers.Adam(0.01))
    keras_model.optimizer.build(keras_model.trainable_variables)
    keras_model.optimizer.iterations.assign(100)  # As `load_model` does.
    if fix:
        keras_model.compile(keras_optimizers.Adam(0.01), "mse")
    port = Port(optimizer=lambda parameters: torch_side.Adam(parameters, 0.01))
    parity.copy_weights(keras_model, port.model, X)
    return run_check(keras_model, port)


@register_case(causes.NEW_OPTIMIZER)
def inject_new_optimizer_against_loaded_moments(fix):
    keras_model = build_keras_model(optimizer=keras_optimizers.Adam(0.01))
    weights = keras_model.trainable_variables
    keras_model.optimizer.apply([keras.ops.convert_to_tensor(w) for w in weights], weights)
    if fix:
        keras_model.compile(keras_optimizers.Adam(0.01), "mse")
    port = Port(optimizer=lambda parameters: torch_side.Adam(parameters, 0.01))
    parity.copy_weights(keras_model, port.model, X)
    return run_check(keras_model, port, epochs=1)
