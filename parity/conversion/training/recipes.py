"""Decide, for each compiled model, what its generated `run_epoch` and `predict` compute.

Models whose code would be equal share one recipe, and so one set of functions.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import libcst as cst

from parity.conversion import syntax
from parity.conversion.formatting import format_literal
from parity.conversion.source import Source
from parity.core.errors import UnconvertibleError
from parity.equivalents.converters import objectives
from parity.equivalents.converters.interface import format_call
from parity.equivalents.converters.objectives import Formula
from parity.protocol.script_trace import (
    Compilation,
    ModelOutput,
    ModelRecord,
    Objective,
    ScriptTrace,
    Supervision,
)

Key = TypeVar("Key")
_UNALIGNED_METRICS = ("user", "hinge", "squaredhinge", "kldivergence")
"""Keras 3 passes these a vector of targets as it is, so it broadcasts against a column."""
_ARGMAX_METRICS = re.compile("categoricalaccuracy")


class ArraySpec(NamedTuple):
    """An input or a target: its name in Keras's dicts, and what `to_tensor` makes of it."""

    name: str | None
    rank: int
    holds_indices: bool


class MetricCode(NamedTuple):
    name: str
    constructor: str
    arguments: str
    """The arguments of `update`."""


class LossCode(NamedTuple):
    mean: str
    elementwise: str
    factor: float


@dataclass(frozen=True)
class Predictor:
    inputs: tuple[ArraySpec, ...]
    activations: tuple[str | None, ...]
    """For each output, the activation that was removed from the model."""


@dataclass(frozen=True)
class Recipe:
    inputs: tuple[ArraySpec, ...]
    targets: tuple[ArraySpec, ...]
    output_names: tuple[str, ...]
    losses: tuple[LossCode, ...]
    loss_names: tuple[str, ...]
    """The keys of the outputs' losses in the logs, if there are several."""
    assignments: tuple[str, ...]
    """The statements that compute the probabilities for the metrics."""
    metrics: tuple[MetricCode, ...]


class Recipes:
    def __init__(
        self, trace: ScriptTrace, sources: Mapping[str, Source], keeps_names: bool
    ) -> None:
        """`keeps_names` is whether the script passes a model its arrays in a dict."""
        self.recipes: list[Recipe] = []
        self.predictors: list[Predictor] = []
        self._sources = sources
        self._keeps_names = keeps_names
        self._is_keras_2 = trace.is_keras_2
        uses = (use for uses in trace.uses.values() for use in uses)
        used = [use.compilation for use in uses if use.compilation]
        self._compilations = [item for item in (*used, *trace.compilations) if item.outputs]
        self._loaded = {
            source.get_site(call)
            for source in sources.values()
            for call in source.find_calls("keras.load_model")
        }

    def get_logit_activations(self, model: ModelRecord) -> tuple[str | None, ...]:
        """Return the activation of each output that the port's model leaves to its loss."""
        compilation = self.find_compilation(model)
        if compilation is None:
            return (None,) * len(model.outputs)
        pairs = zip(compilation.model.outputs, compilation.outputs, strict=True)
        return tuple(_get_logit_activation(output, item.loss) for output, item in pairs)

    def find_logit_activations(self, source: Source, call: cst.Call) -> tuple[str | None, ...]:
        """Apply `get_logit_activations` to the model that `call` builds, or would if it ran."""
        site = source.get_site(call)
        records = [record for record in source.trace.models if record.origin == site]
        if not source.has_run(call):
            records = [compilation.model for compilation in self._compilations[:1]]
        activations = {self.get_logit_activations(record) for record in records if record.outputs}
        if len(activations) > 1:
            raise UnconvertibleError("the models that it builds end with different activations")
        return activations.pop() if activations else ()

    def find_compilation(self, model: ModelRecord) -> Compilation | None:
        """Return a compilation of a model from the same call. A loaded one goes by its shapes."""
        candidates = (item for item in self._compilations if item.model.shapes == model.shapes)
        is_loaded = model.origin in self._loaded
        same_origin = [item for item in self._compilations if item.model.origin == model.origin]
        exact = (item for item in candidates if is_loaded or item in same_origin)
        return next(exact, same_origin[0] if same_origin and not is_loaded else None)

    def register_recipe(self, compilation: Compilation) -> int:
        """Return the index of the recipe for `compilation`."""
        # Keras numbers the default names of metrics and outputs anew for each model.
        peers = (item for item in self._compilations if _is_repeat(item, compilation))
        return _find_index(self.recipes, self._build_recipe(next(peers, compilation)))

    def register_predictor(self, model: ModelRecord) -> int:
        predictor = Predictor(self._describe_inputs(model), self.get_logit_activations(model))
        return _find_index(self.predictors, predictor)

    def _describe_inputs(self, model: ModelRecord) -> tuple[ArraySpec, ...]:
        if not model.inputs:
            raise UnconvertibleError("the model is neither Sequential nor Functional")
        keeps_names = self._keeps_names and len(model.inputs) > 1
        return tuple(
            ArraySpec(item.name if keeps_names else None, len(item.shape) + 1, item.holds_indices)
            for item in model.inputs
        )

    def _build_recipe(self, compilation: Compilation) -> Recipe:
        model = compilation.model
        inputs, has_several = self._describe_inputs(model), len(model.outputs) > 1
        activations = self.get_logit_activations(model)
        outputs = [
            _OutputCode(
                self._sources,
                output,
                item,
                activation,
                f"_{number}" * has_several,
                self._is_keras_2,
            )
            for number, (output, item, activation) in enumerate(
                zip(model.outputs, compilation.outputs, activations, strict=True), 1
            )
        ]
        metrics = [metric for output in outputs for metric in output.write_metrics(has_several)]
        if (
            has_several and not self._is_keras_2
        ):  # That is the order in which `evaluate` lists them.
            metrics.sort(key=lambda metric: metric.name)
        return Recipe(
            inputs,
            tuple(output.describe_target(self._keeps_names and has_several) for output in outputs),
            tuple(output.variable for output in outputs),
            tuple(output.write_loss() for output in outputs),
            tuple(f"{output.name}_loss" for output in model.outputs if has_several),
            tuple(dict.fromkeys(line for output in outputs for line in output.assignments)),
            tuple(metrics),
        )


class _OutputCode:
    """Writes the loss and the metrics of one output, whose variables end with `suffix`."""

    def __init__(
        self,
        sources: Mapping[str, Source],
        output: ModelOutput,
        supervision: Supervision,
        activation: str | None,
        suffix: str,
        is_keras_2: bool,
    ) -> None:
        if supervision.loss is None:
            raise UnconvertibleError(f"the output {output.name!r} has no loss")
        self._sources = sources
        self._output = output
        self._supervision = supervision
        self._loss = supervision.loss
        self._activation = activation
        self._suffix = suffix
        self._is_keras_2 = is_keras_2
        self._targets = f"targets{suffix}"
        has_logits = activation or self._loss.options.get("from_logits")
        self.variable = f"{'logits' if has_logits else 'outputs'}{suffix}"
        self.assignments: list[str] = []

    def describe_target(self, keeps_name: bool) -> ArraySpec:
        is_sparse = self._loss.kind.startswith("sparse")
        rank = len(self._output.shape) + (not is_sparse)
        if self._loss.kind == "user" and self._supervision.target_shape is not None:
            rank = max(len(self._supervision.target_shape) + 1, 2)
        return ArraySpec(self._output.name if keeps_name else None, rank, is_sparse)

    def write_loss(self) -> LossCode:
        code, is_torch_loss = self._write_formula(self._loss, self._find_loss_formula(self._loss))
        if is_torch_loss:
            return LossCode(f"{code})", f'{code}, reduction="none")', self._supervision.weight)
        is_primary = self._loss.kind == "user"
        return LossCode(
            f"{code if is_primary else f'({code})'}.mean()", code, self._supervision.weight
        )

    def write_metrics(self, has_prefix: bool) -> Iterator[MetricCode]:
        for metric in self._supervision.metrics:
            name = f"{self._output.name}_{metric.name}" if has_prefix else metric.name
            if metric.kind in objectives.STATEFUL_METRICS:
                cls, supported = objectives.STATEFUL_METRICS[metric.kind]
                options = self._format_options(metric, supported)
                if cls == "F1Score" and "average" not in options:
                    raise UnconvertibleError(f"{metric.name} has a value for each class")
                if isinstance(metric.options.get("thresholds"), list | tuple):
                    raise UnconvertibleError(f"{metric.name} has several thresholds")
                arguments = f"{self._get_targets(metric)}, {self._get_probabilities()}"
                yield MetricCode(name, format_call(f"torch_side.{cls}", **options), arguments)
                continue
            formula = objectives.MEAN_METRICS.get(metric.kind) or self._find_loss_formula(metric)
            code, is_torch_loss = self._write_formula(metric, formula)
            arguments = f"{code}), weight=batch_size" if is_torch_loss else code
            if metric.kind == "user":  # Keras gives a scalar the weight of one sample.
                arguments = f"torch.atleast_1d({code})"
            yield MetricCode(name, "torch_side.Mean()", arguments)

    def _find_loss_formula(self, objective: Objective) -> Formula:
        if objective.kind == "user":
            return Formula(f"{self._get_function(objective)}({{y}}, {{p}})")
        if self._takes_logits(objective):
            return objectives.LOGIT_LOSSES[objective.kind]
        output = self._output
        reads_logits = output.activation and objective.kind in objectives.LOGIT_LOSSES
        if reads_logits and output.has_logits and not _inverts_activation(objective, output):
            raise UnconvertibleError(f"{objective.name} reads the input of the {output.activation}")
        if objective.kind not in objectives.LOSSES:
            raise UnconvertibleError(f"the loss or metric {objective.name} has no converter")
        return objectives.LOSSES[objective.kind]

    def _takes_logits(self, objective: Objective) -> bool:
        has_logits = self._activation or objective.options.get("from_logits")
        return bool(has_logits) and objective.kind in objectives.LOGIT_LOSSES

    def _write_formula(self, objective: Objective, formula: Formula) -> tuple[str, bool]:
        takes_logits = self._takes_logits(objective)
        keeps_order = self._activation == "softmax" and _ARGMAX_METRICS.search(objective.kind)
        outputs = self.variable if takes_logits or keeps_order else self._get_probabilities()
        targets = self._get_targets(objective)
        supported = [*formula.options, *["from_logits"] * takes_logits]
        smooths_targets = takes_logits and objective.kind == "binarycrossentropy"
        given = self._format_options(
            objective, [*supported, *["label_smoothing"] * smooths_targets]
        )
        if smooths_targets and (smoothing := given.get("label_smoothing")):
            targets = f"torch.lerp({targets}, {targets}.new_tensor(0.5), {smoothing})"
        if formula.code.startswith("F.cross_entropy") and len(self._output.shape) > 1:
            outputs += ".movedim(-1, 1)"
            targets += "" if formula.has_class_targets else ".movedim(-1, 1)"
        fields = {
            name: template.format(given.get(name) or objectives.DEFAULT_OPTIONS[name][0])
            if name in given or template == "{}"
            else ""
            for name, template in formula.options.items()
        }
        return formula.code.format(p=outputs, y=targets, **fields), formula.is_torch_loss

    def _get_targets(self, objective: Objective) -> str:
        """Return the targets, which are prepared for the loss, in the form for `objective`."""
        has_raw_targets = objective is not self._loss and objective.kind in _UNALIGNED_METRICS
        if has_raw_targets and not self._is_keras_2 and self._supervision.target_shape == ():
            return self._targets + ".squeeze(-1)" * (self.describe_target(False).rank > 1)
        is_sparse, target = objective.kind.startswith("sparse"), self.describe_target(False)
        if is_sparse == target.holds_indices:
            return self._targets
        return self._targets + (".squeeze(-1).long()" if is_sparse else ".unsqueeze(-1).float()")

    def _get_probabilities(self) -> str:
        if not self._activation:
            return self.variable
        name = f"probabilities{self._suffix}"
        self.assignments.append(
            f"{name} = {format_activation(f'{self.variable}.detach()', self._activation)}"
        )
        return name

    def _format_options(self, objective: Objective, supported: Sequence[str]) -> dict[str, str]:
        """Return the code of the options of `objective` that are given or not the default."""
        source = self._sources.get(objective.origin.file) if objective.origin else None
        call = source and source.find_call(objective.origin)
        nodes = _bind_arguments(source, call) if source and call else {}
        options = {}
        for name, value in objective.options.items():
            is_default = value is None or value in objectives.DEFAULT_OPTIONS.get(name, ())
            node = nodes.get(name)
            if (
                source
                and node
                and syntax.evaluate_literal(node) is syntax.NOT_LITERAL
                and name in supported
            ):
                if not source.is_global(node):
                    raise UnconvertibleError(
                        f"the {name} of {objective.name} reads a local variable"
                    )
                options[name] = syntax.get_text(node)
            elif not is_default and name in supported:
                options[name] = format_literal(value)
            elif not is_default:
                raise UnconvertibleError(f"{name}={value!r} of {objective.name} has no converter")
        return options

    def _get_function(self, objective: Objective) -> str:
        """Return the expression for the user's loss or metric function, at module level."""
        for source in self._sources.values():
            call = source.find_call(objective.origin)
            if call and source.is_global(call):
                return syntax.get_text(call)
            name = source.mark(objective.name)
            functions = (item for item in source.module.body if isinstance(item, cst.FunctionDef))
            if not objective.origin and any(item.name.value == name for item in functions):
                return name
        raise UnconvertibleError(f"the function {objective.name} is not defined at module level")


def format_activation(logits: str, activation: str | None) -> str:
    return logits + {"softmax": ".softmax(-1)", "sigmoid": ".sigmoid()", None: ""}[activation]


def _get_logit_activation(output: ModelOutput, loss: Objective | None) -> str | None:
    """Return the activation of `output`, if `loss` can be computed from its input."""
    if loss is None or loss.kind not in objectives.LOGIT_LOSSES:
        return None
    return output.activation if output.has_logits or _inverts_activation(loss, output) else None


def _inverts_activation(crossentropy: Objective, output: ModelOutput) -> bool:
    """Return whether `crossentropy` is the same from the logits as from the probabilities."""
    return crossentropy.kind.startswith("binary") == (output.activation == "sigmoid")


def _bind_arguments(source: Source, call: cst.Call) -> dict[str, cst.BaseExpression]:
    api = source.get_value(call.func)
    parameters = iter(api.data if api.kind == "api" else ())
    return {
        item.keyword.value if item.keyword else next(parameters, ""): item.value
        for item in call.args
        if not item.star
    }


def _is_repeat(first: Compilation, second: Compilation) -> bool:
    """Return whether both are from the same calls, and differ at most in numbered names."""

    def summarize(compilation: Compilation) -> str:
        return re.sub(r"_\d+\b", "", repr(compilation.outputs))

    same_calls = (first.site, first.model.origin) == (second.site, second.model.origin)
    has_same_ranks = list(map(len, first.model.shapes)) == list(map(len, second.model.shapes))
    return same_calls and has_same_ranks and summarize(first) == summarize(second)


def _find_index(items: list[Key], item: Key) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)
