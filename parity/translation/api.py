"""Translate settings, and compare the translation with the source rule."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from parity.core.errors import InputError
from parity.report.base import Report
from parity.report.blocks import Block, Code, Facts, Heading, Paragraph, format_curve
from parity.stopping import traits
from parity.stopping.behaviours import get_behaviour
from parity.stopping.outcome import Outcome
from parity.stopping.phases import is_training_metric
from parity.stopping.rule import Rule
from parity.stopping.settings import DEFAULTS, Settings, validate_setting_names
from parity.translation import search
from parity.translation.targets import TARGETS, generate_exact_code

MAX_EPOCHS = 2000


@dataclass(frozen=True)
class Divergence:
    """The shortest curve of one kind on which the translation differs from its source."""

    kind: str
    curve: list[float]
    source: Outcome
    target: Outcome
    cause: str

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"source": self.source.as_dict(), "target": self.target.as_dict()}


@dataclass(frozen=True, repr=False)
class Translation(Report):
    to: str
    like: str
    settings: Settings
    code: str
    splits: list[Divergence]
    exact_code: str
    """Code that applies the same settings with the stopper of `torch_side`."""

    @property
    def exact(self) -> bool:
        return not self.splits

    def format_headline(self) -> str:
        kinds = [divergence.kind for divergence in self.splits]
        if not kinds:
            return f"The translation to {self.to} is exact"
        if search.ORDINARY in kinds:
            return f"The translation to {self.to} is not exact"
        return (
            f"The translation to {self.to} is exact on ordinary curves, but not with "
            f"{', or '.join(kinds)}"
        )

    def render_body(self) -> Iterator[Block]:
        yield Code(self.code)
        for divergence in self.splits:
            yield Heading(f"The shortest curve on which they differ, with {divergence.kind}")
            source = "Keras" if self.like == "default" else self.like
            yield Facts([
                ("curve", format_curve(divergence.curve)), (source, str(divergence.source)),
                (self.to, str(divergence.target)), ("cause", divergence.cause),
            ])  # fmt: skip
        if self.splits:
            yield Heading("For exactly Keras's behaviour")
            if self.to in ("ignite", "skorch"):
                yield Paragraph(
                    "Call the stopper's step() at the end of each epoch, as this loop does."
                )
            yield Code(self.exact_code)

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "settings": self.settings.as_dict(),
            "exact": self.exact,
            "splits": [divergence.as_dict() for divergence in self.splits],
        }


def translate(to: str, *, like: str | None = None, **settings: Any) -> Translation:
    """Convert the arguments of `keras.callbacks.EarlyStopping` into code for another library.

    Args:
        to: the target library, such as "torch_side" or "lightning".
        like: the Keras release that `settings` were written for.
        settings: the arguments of Keras's `EarlyStopping`.
    """
    validate_setting_names(settings)
    source = Rule(Settings(**settings), get_behaviour(like))
    name = str(to).strip().lower().replace("_", "-")
    if name != "torch-side" and name not in TARGETS:
        raise InputError(
            f"to={to!r} is not supported. Choose from torch_side, {', '.join(TARGETS)}."
        )
    if (epoch_count := source.settings.patience + source.settings.start_from_epoch) > MAX_EPOCHS:
        raise InputError(
            f"patience + start_from_epoch is {epoch_count:,}. Reduce it to {MAX_EPOCHS:,} or less."
        )
    release = source.behaviour.name.split()[0] if like else None
    exact_code = generate_exact_code(name, replace(source.settings, mode=source.direction), release)

    monitor = source.settings.monitor
    # The Trainer's built-in stopper receives only evaluation metrics.
    is_unsupported = name == "transformers" and is_training_metric(monitor)
    if is_unsupported and monitor != "loss":
        raise InputError(
            f"monitor={monitor!r} is a training metric, and in training the Trainer computes only "
            "the loss. Monitor 'loss', or the val_ form of the metric."
        )
    if name == "torch-side" or is_unsupported:
        name = name.replace("-", "_")
        code = exact_code
        splits = []
    else:
        target = build_target_rule(source, name)
        code = TARGETS[name].generate_code(target.settings)
        splits = list(_find_divergences(source, target))
    return Translation(name, source.behaviour.name, source.settings, code, splits, exact_code)


def build_target_rule(source: Rule, name: str) -> Rule:
    """Return the `Rule` that models the code generated from `source` for library `name`."""
    behaviour = replace(get_behaviour(name), **TARGETS[name].overrides)
    accepts_negative = behaviour.negative_min_delta == "signed"
    settings = replace(
        _reset_settings(source.settings, behaviour.lacks),
        mode=source.direction,
        min_delta=source.min_delta if accepts_negative else abs(source.min_delta),
        # In Keras, patience 0 acts as 1. The libraries reject 0, or stop immediately.
        patience=max(source.settings.patience, 1),
    )
    return Rule(settings, behaviour)


def _reset_settings(settings: Settings, names: Iterable[str]) -> Settings:
    return replace(settings, **{name: DEFAULTS[name] for name in names})


def _find_divergences(source: Rule, target: Rule) -> Iterator[Divergence]:
    for kind, values in search.generate_values_by_kind(source, target).items():
        curve = search.find_divergence(source, target, values)
        if curve is None:
            continue
        cause = f"In {target.behaviour.name}, {'; '.join(_find_causes(source, target, curve))}."
        yield Divergence(kind, curve, source.apply(curve), target.apply(curve), cause)
        if kind == search.ORDINARY:
            return  # The other kinds would repeat this divergence.


def _find_causes(source: Rule, target: Rule, curve: list[float]) -> list[str]:
    """Return why `source` and `target` differ on `curve`, omitting settings that have no effect."""
    decision = source.apply(curve).decision
    settings = source.settings
    missing_settings = []
    for name in target.behaviour.lacks:
        reduced = _reset_settings(settings, [name])
        if Rule(reduced, source.behaviour).apply(curve).decision == decision:
            settings = reduced
        else:
            missing_settings.append(f"there is no {name}")
    if missing_settings:
        return missing_settings
    if causes := traits.explain_difference(target, source, curve):
        return causes
    # The only remaining cause is a value that `build_target_rule` adjusted.
    name = "min_delta" if target.min_delta != source.min_delta else "patience"
    return [f"no setting does what {name}={settings[name]} does in {source.behaviour.name}"]
