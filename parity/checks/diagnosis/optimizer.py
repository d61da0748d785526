"""Find the optimizer options that make the port's updates differ from Keras's.

Scratch optimizers must first reproduce the measured updates of Keras and the port. An option is
then reported only if changing it alone changes the updates.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parity.checks import causes, tolerances
from parity.checks.context import CheckContext
from parity.checks.diagnosis.update_table import (
    UpdateTable,
    format_weight_names,
    is_close,
    measure_updates,
)
from parity.checks.findings import Finding, Snippet, Terms
from parity.core.arrays import Array
from parity.equivalents.optimizers import get_clipping_options, get_optimizer_rule
from parity.protocol.keras_records import UpdateProbe
from parity.protocol.torch_records import ParameterGroup
from parity.report.blocks import Cell

_LATE_STEP_COUNT = 100
_SMALL_EPSILON = 1e-6
"""The largest epsilon for which a value difference is attributed to the epsilon's placement."""


def format_arguments(options: Mapping[str, Any]) -> str:
    items = (f"{key}={_format_value(item)}" for key, item in options.items() if item is not False)
    return ", ".join(items)


def _format_value(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def report_option(
    group: ParameterGroup, option: str, keras: Any, torch: Any, evidence: Mapping[str, Cell]
) -> Finding:
    rule = get_optimizer_rule(group.optimizer)
    port_option = rule.options.get(option, option) if rule and group.is_builtin else option
    cause = causes.LEARNING_RATE if option == "lr" else causes.OPTIMIZER_OPTION
    values = {"keras": _format_value(keras), "torch": _format_value(torch)}
    finding = cause.report(evidence, option=option, port_option=port_option, **values)
    defaults = rule.differing_defaults.get(option) if rule and group.is_builtin else None
    is_default = defaults is not None and bool(np.allclose((keras, torch), defaults, atol=0))
    return replace(finding, is_default=is_default).with_optimizer(is_replaced=False)


def report_equation(
    context: CheckContext, evidence: Mapping[str, Cell], excluded: list[str]
) -> Finding:
    """Report a `torch.optim` optimizer that has Keras's options but a different equation."""
    assert context.keras.update
    rule = get_optimizer_rule(context.keras.update.optimizer)
    assert rule
    code = partial(_format_optimizer, context, excluded)
    cause = causes.find_cause("update", rule.builtin_cause)
    finding = cause.report(evidence, snippet=code, difference=rule.builtin_difference)
    return finding.with_optimizer(is_replaced=True)


def build_optimizer_fix(context: CheckContext) -> Callable[[Terms], str]:
    """Return code for the `torch_side` equivalent of Keras's optimizer, or a comment if none."""
    update = context.keras.update
    assert update
    if get_optimizer_rule(update.optimizer) is None:
        hint = "Read the rows from weight.grad._values()."
        return lambda _: f"# torch_side has no {update.optimizer}. {hint}"
    excluded = []
    if update.config["weight_decay"]:
        table = measure_updates(context, update, context.create_rate_tracker())
        is_free = ~np.isin(table.weight, list(update.constrained))
        is_trained = np.array([weight.is_trained for weight in context.keras.model.weights])
        table = table.select_columns(is_free & is_trained[table.weight])
        excluded = OptimizerDiagnosis(context, update, table).list_undecayed()
    return partial(_format_optimizer, context, excluded)


def _format_optimizer(context: CheckContext, excluded: list[str], terms: Terms) -> str:
    """Return code for a `torch_side` optimizer with Keras's options, and no decay on `excluded`."""
    update = context.keras.update
    assert update
    clipping = get_clipping_options(update.config)
    options = _get_keras_options(update, decays=True) | clipping
    sums_rows = any(not weight.squares_rows for weight in context.keras.sparse_weights)
    clips_rows = update.accumulation == 1 and clipping.keys() & {"clipnorm", "clipvalue"}
    if clips_rows and sums_rows and update.optimizer != "SGD":
        options["coalesce"] = True
    if not isinstance(update.config["learning_rate"], float):  # The port's scheduler sets it.
        options["lr"] = f'{terms["optimizer"]}.defaults["lr"]'
    if not options["weight_decay"] and update.optimizer != "AdamW":
        del options["weight_decay"]
    if prefix := terms.get("optimizer_prefix"):  # A skorch net takes a class and its arguments.
        if excluded:
            options["param_groups"] = [(name, {"weight_decay": 0}) for name in excluded]
        if isinstance(options["lr"], str):
            del options["lr"]
        arguments = format_arguments({prefix + name: value for name, value in options.items()})
        return f"optimizer=torch_side.{update.optimizer}, {arguments}"
    lines = []
    model = terms["optimized_model"]
    parameters = f"{model}.parameters()"
    if excluded:
        lines = [
            f"excluded = {excluded!r}",
            f"named = dict({model}.named_parameters())",
            'undecayed = {"params": [named.pop(name) for name in excluded], "weight_decay": 0}',
        ]
        parameters = '[{"params": list(named.values())}, undecayed]'
    call = f"torch_side.{update.optimizer}({parameters}, {format_arguments(options)})"
    return "\n".join([*lines, f"{terms['optimizer_assignment']} {call}"])


class OptimizerDiagnosis:
    def __init__(self, context: CheckContext, update: UpdateProbe, table: UpdateTable) -> None:
        self._context = context
        self._update = update
        self._table = table
        self._rule = get_optimizer_rule(update.optimizer)
        self.explains_updates = False

    def diagnose_groups(self) -> list[Finding]:
        table = self._table
        groups = self._context.port.list_parameter_groups()
        findings: list[Finding] = []
        explained = (table.group >= 0).all() and self._update.rates is not None
        decays = self._find_decayed_columns()
        for index, group in enumerate(groups):
            columns = table.group == index
            if not columns.any():
                continue
            is_same_kind = group.source and get_optimizer_rule(group.optimizer) is self._rule
            if decays is None or not is_same_kind or not self._is_reproducible(group, columns):
                explained = False
                findings += self._diagnose_opaque(group, table.select_columns(columns))
                continue
            for decay in np.unique(decays[columns]):
                subset = table.select_columns(columns & (decays == decay))
                findings += self._compare_options(group, subset, bool(decay))
        self.explains_updates = bool(explained)
        return findings

    def _format_fix(self) -> Snippet:
        return partial(_format_optimizer, self._context, self.list_undecayed())

    def _find_decayed_columns(self) -> Array | None:
        """Return the mask of columns that Keras decays, or `None` if no simulation matches it."""
        table = self._table
        rates = self._update.rates
        if self._rule is None or rates is None:
            return None
        decays = np.zeros(len(table.weight), bool)
        reproduced = np.zeros(len(table.weight), bool)
        for decay in (False, True):
            group = self._get_keras_group(decay)
            changes = self._simulate(group, table.start, table.keras_gradients, rates)
            fits = is_close(changes, table.keras_changes, table.start).all(0)
            whole_weights = ~np.isin(table.weight, table.weight[~fits])
            if decay:
                decays = whole_weights
            reproduced |= whole_weights
        return decays if reproduced.all() else None

    def list_undecayed(self) -> list[str]:
        decays = self._find_decayed_columns()
        if decays is None:
            return []
        excluded = set(self._table.weight[~decays].tolist())
        by_tensor = self._context.pairing.get_weight_indices()
        return [name for name, indices in by_tensor.items() if excluded.intersection(indices)]

    def _is_reproducible(self, group: ParameterGroup, columns: Array) -> bool:
        table = self._table.select_columns(columns)
        changes = self._simulate(group, table.start, table.port_gradients, table.port_rates[:, 0])
        return bool(is_close(changes, table.port_changes, table.start).all())

    def _compare_options(
        self, port: ParameterGroup, table: UpdateTable, decays: bool
    ) -> Iterator[Finding]:
        rule = self._rule
        assert rule
        keras = self._get_keras_group(decays)
        undecayed = _set_options(keras, weight_decay=0.0)
        builtin = _as_builtin(undecayed)
        if rule.builtin_cause == "equation":  # Suitable options compensate for it.
            builtin = replace(builtin, builtin_options=port.builtin_options)
        else:
            for name, actual in port.builtin_options.items():
                variant = replace(builtin, builtin_options={name: actual})
                if effect := self._measure_effect(table, builtin, variant):
                    yield report_option(port, name, 0, actual, effect)
        equation = port.is_builtin and self._measure_effect(table, undecayed, builtin)
        assert self._update.rates
        keras_rate = self._update.rates[0]
        torch_rate = float(table.port_rates[0, 0])
        if not math.isclose(keras_rate, torch_rate, rel_tol=tolerances.RATE):
            yield report_option(port, "lr", keras_rate, torch_rate, {})
        for name in (*rule.options, "weight_decay"):
            expected = keras.options[name]
            actual = port.options[name]
            # The findings about the equation and about L2 decay, below, cover these two.
            if name == "epsilon" and equation and max(expected, actual) <= _SMALL_EPSILON:
                continue
            if name == "weight_decay" and port.has_l2_decay:
                continue
            if math.isclose(expected, actual, rel_tol=1e-6):
                continue
            other = _set_options(keras, **{name: actual})
            effect = self._measure_effect(table, keras, other)
            if effect := effect or self._measure_late_effect(table, keras, other):
                yield self._report_option(port, name, keras, table, effect)
        if equation:
            port_group = _set_options(builtin, epsilon=port.options.get("epsilon"))
            effect = self._measure_effect(table, undecayed, port_group) or equation
            evidence = _describe_option("epsilon", keras, port) | effect
            yield report_equation(self._context, evidence, self.list_undecayed())
        if port.has_l2_decay:
            yield from self._diagnose_l2(port, keras, table)

    def _report_option(
        self,
        port: ParameterGroup,
        name: str,
        keras: ParameterGroup,
        table: UpdateTable,
        effect: Mapping[str, Cell],
    ) -> Finding:
        if name == "weight_decay" and self._update.config[name] and not keras.options[name]:
            evidence = {"weights": format_weight_names(self._context, table.weight), **effect}
            return causes.DECAY_EXCLUSION.report(evidence, snippet=self._format_fix())
        finding = report_option(port, name, keras.options[name], port.options[name], effect)
        return replace(finding, snippet=self._format_fix()) if self.list_undecayed() else finding

    def _diagnose_l2(
        self, port: ParameterGroup, keras: ParameterGroup, table: UpdateTable
    ) -> Iterator[Finding]:
        decay = port.options["weight_decay"]
        as_l2 = replace(_as_builtin(_set_options(keras, weight_decay=decay)), has_l2_decay=True)
        assert self._rule
        decoupled = _as_builtin(keras) if self._rule.decoupled else keras
        if not self._measure_effect(table, decoupled, as_l2):
            return  # For SGD without momentum, both kinds of decay are equivalent.
        evidence = _describe_option("weight_decay", keras, port)
        if keras.options["weight_decay"]:
            yield causes.L2_FOR_DECOUPLED_DECAY.report(evidence, snippet=self._format_fix())
        else:
            yield self._report_option(port, "weight_decay", keras, table, {})

    def _diagnose_opaque(self, group: ParameterGroup, table: UpdateTable) -> Iterator[Finding]:
        """Diagnose the optimizer class and learning rate of `group`, without simulation."""
        rates = self._update.rates
        if table.changes_agree or not rates:
            return
        torch = float(table.port_rates[0, 0])
        ratio = torch / rates[0] if rates[0] else 1.0
        scaled = table.keras_changes * ratio
        if is_close(scaled, table.port_changes, table.start * max(ratio, 1)).all():
            yield report_option(group, "lr", rates[0], torch, {})
        elif self._rule and group.source and get_optimizer_rule(group.optimizer) is not self._rule:
            names = {"keras": self._update.optimizer, "torch": group.optimizer}
            yield causes.OPTIMIZER.report({}, None, self._format_fix(), **names)

    def _get_keras_group(self, decays: bool) -> ParameterGroup:
        options = _get_keras_options(self._update, decays)
        return ParameterGroup(self._update.optimizer, "torch_side", options, False, [])

    def _measure_late_effect(
        self, table: UpdateTable, keras: ParameterGroup, other: ParameterGroup
    ) -> dict[str, Cell]:
        """Run `_measure_effect` on `table` extended by small gradients, as amsgrad requires."""
        rows = table.keras_gradients
        later = np.repeat(rows[-1:], _LATE_STEP_COUNT, axis=0)
        extended = replace(table, keras_gradients=np.concatenate([rows, later]))
        return self._measure_effect(extended, keras, other)

    def _measure_effect(
        self, table: UpdateTable, keras: ParameterGroup, other: ParameterGroup
    ) -> dict[str, Cell]:
        """Return evidence of the update in which `other` differs most from `keras`, if any."""
        assert self._update.rates
        extra_count = len(table.keras_gradients) - len(self._update.rates)
        rates = self._update.rates + self._update.rates[-1:] * extra_count
        expected = self._simulate(keras, table.start, table.keras_gradients, rates)
        actual = self._simulate(other, table.start, table.keras_gradients, rates)
        # The simulations run in float64, whose resolution is far finer than any option's effect.
        differs = ~is_close(expected, actual, table.start * 1e-8)
        if not differs.any():
            return {}
        index = np.unravel_index(np.argmax(np.abs(expected - actual) * differs), expected.shape)
        steps = f"keras {expected[index]:.4g}, torch {actual[index]:.4g}"
        return {"a step": f"{steps}, for a gradient of {table.keras_gradients[index]:.3g}"}

    def _simulate(
        self, group: ParameterGroup, start: Array, gradients: Array, rates: Iterable[float]
    ) -> Array:
        optimizer = self._context.port.create_scratch_optimizer(group, len(start))
        rows = zip(gradients, rates, strict=True)
        return np.array([optimizer.step(start, row, float(rate)) for row, rate in rows])


def _get_keras_options(update: UpdateProbe, decays: bool) -> dict[str, Any]:
    rule = get_optimizer_rule(update.optimizer)
    assert rule
    config = update.config
    rate = update.rates[0] if update.rates else config["learning_rate"]
    decay = config["weight_decay"] if decays else None
    options = {name: config[name] for name in rule.options}
    return {"lr": rate, **options, "weight_decay": decay or 0.0}


def _set_options(group: ParameterGroup, **options: Any) -> ParameterGroup:
    return replace(group, options=group.options | options)


def _as_builtin(group: ParameterGroup) -> ParameterGroup:
    return replace(group, source="torch.optim")


def _describe_option(name: str, keras: ParameterGroup, port: ParameterGroup) -> dict[str, Cell]:
    if name not in keras.options:
        return {}
    return {name: f"keras {keras.options[name]:g}, torch {port.options[name]:g}"}
