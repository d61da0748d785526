"""The Keras optimizer, and the port's backward pass, clipping and optimizer step."""

from functools import partial

import keras
import torch
from torch import nn

import torch_side
from tests.checks.generated.rates import choose_rate_config

OPTIMIZERS = (
    ("SGD", {}),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {}),
    ("Adam", {"beta_1": 0.8, "beta_2": 0.99, "epsilon": 1e-5}),
    ("Adam", {"beta_2": 0.9, "amsgrad": True}),
    ("AdamW", {}),
    ("AdamW", {"weight_decay": 0.05}),
    ("RMSprop", {}),
    ("RMSprop", {"rho": 0.95, "momentum": 0.5}),
    ("RMSprop", {"centered": True}),
)
# Low enough that clipping takes effect.
CLIP_LIMITS = {"clipnorm": 0.1, "global_clipnorm": 0.2, "clipvalue": 0.02}


class Updater:
    def __init__(self, context, optimizer, scheduler, clip, accumulation_steps, scale_matters):
        self.optimizer, self.scheduler, self.clip, self.accumulation_steps = (
            optimizer,
            scheduler,
            clip,
            accumulation_steps,
        )
        self.batches = 0
        self.scaler = None
        if context.sample_bool(0.12):
            self.scaler = torch.amp.GradScaler("cpu")
            context.add_label("GradScaler")
        self.zero_first, self.set_to_none = context.sample_bool(0.6), context.sample_bool(0.75)

        register_flag = context.faults.register_flag
        self.no_zero_grad = register_flag("gradients", "zero_grad left out")
        self.scaled = register_flag("gradients", "backward on 1.05 times the loss", scale_matters)
        self.summed = register_flag(
            "gradients", "batches not averaged", accumulation_steps > 1 and scale_matters
        )
        self.no_unscale = register_flag(
            "gradients", "clipped before unscale_", self.scaler and clip
        )
        self.no_clipping = register_flag("update", "clipping left out", clip)
        self.no_schedule = register_flag("update", "scheduler not stepped", scheduler)
        self.rate_too_high = register_flag("update", "rate 2% too high", early=False)

    def begin_step(self):
        if self.zero_first and self.batches % self.accumulation_steps == 0:
            self._zero_grad()

    def finish_step(self, loss):
        if self.accumulation_steps > 1 and not self.summed:
            loss = loss / self.accumulation_steps
        if self.scaled:
            loss = 1.05 * loss
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        if self.accumulation_steps > 1:
            self.batches += 1
            if self.batches % self.accumulation_steps:
                return
        if self.clip and not self.no_clipping:
            if self.scaler and not self.no_unscale:
                self.scaler.unscale_(self.optimizer)
            self.clip(self.optimizer.param_groups[0]["params"])
        self._step_optimizer()
        if self.scheduler and not self.no_schedule:
            self.scheduler.step()
        if not self.zero_first:
            self._zero_grad()

    def _step_optimizer(self):
        group = self.optimizer.param_groups[0]
        rate = group["lr"]
        if self.rate_too_high:
            group["lr"] = 1.02 * rate
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        if self.rate_too_high:
            group["lr"] = rate

    def _zero_grad(self):
        if not self.no_zero_grad:
            self.optimizer.zero_grad(set_to_none=self.set_to_none)


def build_updates(context, port):
    """Return the Keras optimizer, the port's `Updater`, and their shared `RateConfig`."""
    name, options = context.choose(*OPTIMIZERS)
    context.add_label(f"{name}({', '.join(options)})")
    rate = context.choose(0.01, 0.02) if name == "SGD" else context.choose(0.001, 0.003, 0.005)
    accumulation_steps = context.choose(2, 3) if context.sample_bool(0.12) else 1
    if accumulation_steps > 1:
        context.add_label(f"accumulation({accumulation_steps})")
    rates = choose_rate_config(context, rate, by_step=accumulation_steps == 1)
    clipping = _choose_clipping(context)
    keras_optimizer = getattr(keras.optimizers, name)(
        rates.keras_rate,
        gradient_accumulation_steps=accumulation_steps if accumulation_steps > 1 else None,
        **options,
        **clipping,
    )

    clip = _build_clip_function(clipping) if context.sample_bool(0.5) else None
    # Keras's accumulation sums the rows of a token. torch's clipping rejects sparse gradients.
    if "tokens" in context.traits and accumulation_steps == 1 and (clipping or name != "SGD"):
        clip = None
        for module in port.modules():
            if isinstance(module, nn.Embedding):
                module.sparse = True
    optimizer_clipping = {} if clip else clipping
    # torch.optim.SGD matches Keras unless it has momentum and the rate changes.
    torch_sgd_matches = name == "SGD" and not optimizer_clipping and (rates.constant or not options)
    if torch_sgd_matches and context.sample_bool(0.6):
        optimizer = torch.optim.SGD(port.parameters(), rate, **options)
        context.add_label("torch.optim")
    else:
        optimizer = getattr(torch_side, name)(
            port.parameters(), rate, **options, **optimizer_clipping
        )
    scheduler = rates.step_scheduler(optimizer) if rates.step_scheduler else None

    _register_option_faults(context.faults, optimizer)
    if not rates.callback_overwrites:
        context.faults.register_setup_fault(
            "update", "rate 2% too high", partial(_increase_rate, optimizer, scheduler)
        )
    # Adaptive optimizers and clipping nearly cancel a constant factor on the gradients.
    scale_matters = name == "SGD" and not clipping
    return (
        keras_optimizer,
        Updater(context, optimizer, scheduler, clip, accumulation_steps, scale_matters),
        rates,
    )


def _choose_clipping(context):
    if not context.sample_bool(0.3):
        return {}
    # Per-tensor norms differ from Keras's where torch packs the weights differently.
    kinds = [
        kind for kind in CLIP_LIMITS if kind != "clipnorm" or "regrouped" not in context.traits
    ]
    kind = context.choose(*kinds)
    context.add_label(kind)
    return {kind: CLIP_LIMITS[kind]}


def _build_clip_function(clipping):
    if "global_clipnorm" in clipping:
        return partial(nn.utils.clip_grad_norm_, max_norm=clipping["global_clipnorm"])
    if "clipvalue" in clipping:
        return partial(nn.utils.clip_grad_value_, clip_value=clipping["clipvalue"])
    return None


def _increase_rate(optimizer, scheduler):
    group = optimizer.param_groups[0]
    group["lr"] *= 1.02
    if scheduler:
        group["initial_lr"] = group["lr"]
        scheduler.base_lrs = [group["lr"]]


def _register_option_faults(faults, optimizer):
    options = dict(optimizer.param_groups[0])

    def register_fault(name, key, faulty_value):
        def set_active(active):  # load_state_dict replaces the group, so do not cache it.
            optimizer.param_groups[0][key] = faulty_value if active else options[key]

        faults.register("update", name, set_active)

    if options.get("momentum"):
        register_fault("momentum 0.02 too high", "momentum", options["momentum"] + 0.02)
    if "betas" in options:
        beta_1, beta_2 = options["betas"]
        register_fault("beta_1 0.02 too low", "betas", (beta_1 - 0.02, beta_2))
    if "rho" in options:
        register_fault("torch's default alpha for rho", "rho", 0.99)
    if "epsilon" in options:
        register_fault("epsilon of 0.001", "epsilon", 1e-3)
    if options["weight_decay"]:
        register_fault("five times the weight decay", "weight_decay", 5 * options["weight_decay"])
    else:
        register_fault("weight decay added", "weight_decay", 0.02)
    for key in ("nesterov", "amsgrad", "centered", *CLIP_LIMITS):
        if options.get(key):
            register_fault(f"{key} left out", key, None if key in CLIP_LIMITS else False)
