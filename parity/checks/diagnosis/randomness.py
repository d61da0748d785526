"""Diagnose dropout and noise that differ between Keras and the port."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from parity.checks import causes
from parity.checks.diagnosis.segments import Segment
from parity.checks.findings import Finding
from parity.checks.matching.forward import ForwardComparison
from parity.checks.matching.layouts import is_equivalent
from parity.checks.matching.random_ops import RandomOpPair, find_keras_rate, is_sampled_in_loop
from parity.checks.matching.replayer import StepReplayer
from parity.core.arrays import get_shape
from parity.equivalents.descriptions import LayerCall
from parity.equivalents.dropouts import get_noise_rule, get_noise_strength
from parity.equivalents.layers.recurrent import format_module, has_keras_options, is_bidirectional
from parity.protocol.keras_records import KerasRandomOp, find_source_layer
from parity.protocol.torch_records import SourceLocation
from parity.report.blocks import Cell

_Evidence = dict[str, Cell]


class RandomnessDiagnosis:
    """A diagnosis of random ops that attributes each op to at most one segment."""

    def __init__(self, replayer: StepReplayer) -> None:
        self._replayer = replayer
        self._step = replayer.step
        self._used_sites: set[str] = set()
        self._used_pairs: set[int] = set()

    def is_augmentation(self, segment: Segment) -> bool:
        """Return whether Keras has a random op, not dropout or noise, before its first weights."""
        end = segment.end
        if end is None or end.input_alignment is None:
            return False
        if any(call.weights for call in segment.keras_calls):
            return False
        position = len(segment.keras_calls)
        leading = (op for op in self._step.draws if op.position <= position)
        return any(find_source_layer(self._step, op) is None for op in leading)

    def is_port_random(self, segment: Segment) -> bool:
        """Return whether the port uses random numbers that the check cannot set, like NumPy's."""
        rerun = self._replayer.compare(segment.comparison.setup, segment.comparison.pairing)
        if segment.end is None:
            outputs = segment.comparison.outputs
            return not all(np.array_equal(rerun.outputs[key], outputs[key]) for key in outputs)
        same_run = rerun.runs[segment.index : segment.index + 1]
        return not any(is_equivalent(run.output, segment.end.output) for run in same_run)

    def pair_by_order(self, segment: Segment, has_same_start: bool) -> Iterator[Finding]:
        """Pair the dropouts of `segment` whose position cannot be compared, and compare the rates.

        After a fault that changes the shapes, a dropout cannot receive Keras's mask, at any
        position. `has_same_start` is whether the port entered `segment` with Keras's values.
        """
        arrays = (array for call in self._step.calls for array in (call.input, call.output))
        keras_sizes = {array.size for array in arrays if array is not None}
        has_keras_end = segment.end is None or segment.end.calls
        dropouts = list(filter(_is_builtin_dropout, segment.local_calls)) if has_keras_end else []
        sites = [
            (site, layer)
            for site, op in segment.comparison.random_ops.unpaired.items()
            if (layer := find_source_layer(self._step, op)) and layer in dropouts
            if site not in self._used_sites
        ]
        start = segment.start.random_op_count if segment.start else 0
        pairs = [
            (index, pair)
            for index, pair in enumerate(segment.random_ops[start:], start)
            if pair.is_extra_dropout and index not in self._used_pairs
            if pair.torch.input is not None
            if not (has_same_start and pair.torch.input.size in keras_sizes)
        ]
        for (site, layer), (index, pair) in zip(sites, pairs, strict=False):
            self._used_sites.add(site)
            self._used_pairs.add(index)
            if _is_other_kind(layer, pair):
                yield _report_kind(layer, pair)
            else:
                yield from _diagnose_rate(
                    layer, replace(pair, keras_rate=get_noise_strength(layer))
                )

    def diagnose_unpaired(self, segment: Segment) -> list[Finding]:
        """Report the unpaired random ops up to the end of `segment`."""
        if findings := self._diagnose_internal(segment):
            return findings
        sites, pairs = self.consume_unpaired(segment)
        unknown_sites = [op for op in sites if find_source_layer(self._step, op) is None]

        port_noise = [pair for pair in pairs if not pair.is_dropout]
        if not sites:
            if not port_noise:
                return []  # `diagnose_configuration` reports an extra dropout.
            extra_noise = causes.NOISE_EXTRA.report(*_locate_pair(None, port_noise[0]))
            return [extra_noise, *(_report_extra(pair) for pair in pairs if pair.is_dropout)]
        evidence: _Evidence = {"keras": sites[0].site}
        has_loop_masks = any(is_sampled_in_loop(self._step, op) for op in sites)
        if port_noise or (pairs and (unknown_sites or has_loop_masks)):
            unshared = (port_noise or pairs)[0]
            evidence["torch"] = unshared.torch.location.module or unshared.torch.function
            return [causes.RANDOMNESS.report(evidence, unshared.torch.location)]
        location = segment.end.location if segment.end else None
        has_other_ops = any(pair.keras_rate is None for pair in segment.comparison.random_ops.pairs)
        if (unknown_sites and has_other_ops) or self.is_port_random(segment):
            return [causes.RANDOMNESS.report(evidence, location)]
        if unknown_sites:
            return [causes.NOISE_MISSING.report({"keras": unknown_sites[0].site}, location)]
        layers = dict.fromkeys(find_source_layer(self._step, op) for op in sites)
        noise_layers = [layer for layer in layers if layer]
        return list(self._diagnose_unmatched(noise_layers, pairs, segment.comparison))

    def _diagnose_internal(self, segment: Segment) -> list[Finding]:
        """Report the unpaired masks of a `torch_side` recurrent module or of its Keras layer.

        The module's options are already repaired. So either another dropout has received one of the
        layer's masks, or the layer samples its masks differently, as Keras 2 does in its loop.
        """
        run = segment.end
        if run is None or not has_keras_options(run.module):
            return []
        sites = {
            op.site for op in self._step.draws if find_source_layer(self._step, op) in run.calls
        }
        pairs = segment.random_ops[segment.start.random_op_count if segment.start else 0 :]
        has_unpaired_op = any(pair.is_internal and pair.site is None for pair in pairs)
        if not has_unpaired_op and sites.isdisjoint(segment.comparison.random_ops.unpaired):
            return []
        self._used_sites.update(sites)
        external = [pair for pair in pairs if pair.site in sites and not pair.is_internal]
        if external and has_unpaired_op:
            return [_report_extra(pair) for pair in external]
        evidence = {"keras": str(run.calls[0]), "torch": str(run.module)}
        return [causes.RANDOMNESS.report(evidence, run.location)]

    def diagnose_misapplied(self, segment: Segment) -> Finding | None:
        """Report a dropout that receives Keras's random numbers but applies them differently."""
        comparison = segment.comparison
        start = comparison.runs[segment.index - 1].random_op_count if segment.index else 0
        for pair in segment.random_ops[start:]:
            keras_op = next((op for op in self._step.draws if op.site == pair.site), None)
            layer = find_source_layer(self._step, keras_op) if keras_op else None
            if layer is None or not pair.is_dropout or pair.is_internal:
                continue
            if pair.layer and _is_other_kind(pair.layer, pair):
                return _report_kind(layer, pair)
            if pair.layer is None and self._is_elsewhere_in_keras(pair):
                return self._report_misplaced(layer, pair)
        return None

    def diagnose_configuration(self, comparison: ForwardComparison) -> Iterator[Finding]:
        """Yield dropout faults hidden because the check overrode a rate or disabled a dropout."""
        layers = {op.site: find_source_layer(self._step, op) for op in self._step.draws}
        disabled = {op.site for op in self._step.draws if op.values is None}
        extra = []
        for index, pair in enumerate(comparison.random_ops.pairs):
            layer = layers.get(pair.site or "")
            if layer:
                yield from _diagnose_rate(layer, pair)
            if pair.layer and pair.site in disabled and _is_other_kind(pair.layer, pair):
                yield _report_kind(pair.layer, pair)
            if pair.is_extra_dropout and index not in self._used_pairs:
                extra.append(pair)
        remaining = [
            site for site in comparison.random_ops.unpaired if site not in self._used_sites
        ]
        # After a fault that changes the shapes, the ops can be paired only by their order.
        for site in remaining:
            layer = layers[site]
            if layer and extra and site not in disabled:
                rate = find_keras_rate(self._step, comparison.random_ops.unpaired[site])
                pair = replace(extra.pop(0), keras_rate=rate)
                yield from _diagnose_rate(layer, pair)
        sites = disabled.intersection(remaining)
        missing = [layer for site, layer in layers.items() if layer and site in sites]
        yield from self._diagnose_unmatched(missing, extra, comparison)

    def consume_unpaired(self, segment: Segment) -> tuple[list[KerasRandomOp], list[RandomOpPair]]:
        """Return both sides' unpaired ops up to the end of `segment`, and mark them as used."""
        ops = segment.comparison.random_ops
        end = segment.end
        last_call = self._step.calls.index(end.calls[-1]) if end else len(self._step.calls)
        sites = [
            op
            for op in ops.unpaired.values()
            if op.position <= last_call and op.site not in self._used_sites
        ]
        pairs = {
            index: pair
            for index, pair in enumerate(segment.random_ops)
            if pair.site is None and not pair.is_internal and index not in self._used_pairs
        }
        if sites or not all(pair.is_dropout for pair in pairs.values()):
            self._used_pairs.update(pairs)
        if any(find_source_layer(self._step, op) for op in sites) and not pairs:
            pairs = self._consume_later_dropout(segment.comparison)
        self._used_sites.update(op.site for op in sites)
        return sites, list(pairs.values())

    def _consume_later_dropout(self, comparison: ForwardComparison) -> dict[int, RandomOpPair]:
        for index, pair in enumerate(comparison.random_ops.pairs):
            if pair.is_extra_dropout and index not in self._used_pairs:
                self._used_pairs.add(index)
                return {index: pair}
        return {}

    def _diagnose_unmatched(
        self, layers: list[LayerCall], pairs: list[RandomOpPair], comparison: ForwardComparison
    ) -> Iterator[Finding]:
        remaining = list(pairs)
        for layer in layers:
            same_input = next((pair for pair in remaining if pair.layer is layer), None)
            # A dropout in front of the module can replace only one mask of the inputs.
            if layer.config.get("recurrent_dropout") or is_bidirectional(layer):
                yield _report_recurrent(layer, comparison)
            elif same_input:
                remaining.remove(same_input)
                yield _report_kind(layer, same_input)
            elif remaining:
                yield self._report_misplaced(layer, remaining.pop(0))
            else:
                yield self._report_missing(layer, comparison)
        yield from map(_report_extra, remaining)

    def _report_missing(self, layer: LayerCall, comparison: ForwardComparison) -> Finding:
        calls = self._step.calls
        runs = (run for run in comparison.runs if run.calls)
        later = (run for run in runs if calls.index(run.calls[-1]) >= calls.index(layer))
        location = next((run.location for run in later), None)
        fields = _describe_noise(layer) | {"where": self._describe_position(layer)}
        return causes.DROPOUT_MISSING.report({"keras": str(layer)}, location, **fields)

    def _report_misplaced(self, layer: LayerCall, pair: RandomOpPair) -> Finding:
        position = self._describe_position(layer)
        return causes.DROPOUT_PLACEMENT.report(*_locate_pair(layer, pair), where=position)

    def _describe_position(self, layer: LayerCall) -> str:
        earlier = self._step.calls[: self._step.calls.index(layer)]
        after = f"after {earlier[-1]}" if earlier else "at the input"
        return f"{after}, on values of shape {get_shape(layer.input)[1:]}"

    def _is_elsewhere_in_keras(self, pair: RandomOpPair) -> bool:
        arrays = (array for call in self._step.calls for array in (call.input, call.output))
        return any(is_equivalent(array, pair.torch.input) for array in arrays)


def _is_builtin_dropout(call: LayerCall) -> bool:
    rule = get_noise_rule(call)
    return rule is not None and rule.torch_function is not None


def _is_other_kind(layer: LayerCall, pair: RandomOpPair) -> bool:
    rule = get_noise_rule(layer)
    if rule is None or (rule.torch_function is None and pair.torch.function != "dropout"):
        return False
    return bool(layer.weights) or rule.torch_function != pair.torch.function


def _diagnose_rate(layer: LayerCall, pair: RandomOpPair) -> Iterator[Finding]:
    if pair.has_other_rate:
        keras = f"{pair.keras_rate:g}"
        torch = f"{pair.torch.rate:g}"
        yield causes.DROPOUT_RATE.report(*_locate_pair(layer, pair), keras=keras, torch=torch)


def _report_kind(layer: LayerCall, pair: RandomOpPair) -> Finding:
    fields = _describe_noise(layer) | {"torch": pair.torch.function}
    return causes.DROPOUT_KIND.report(*_locate_pair(layer, pair), **fields)


def _report_recurrent(layer: LayerCall, comparison: ForwardComparison) -> Finding:
    option = "recurrent_dropout" if layer.config["recurrent_dropout"] else "dropout"
    location = next((run.location for run in comparison.runs if layer in run.calls), None)
    code = format_module(layer) or "a hand-written cell that applies it"
    fields = {"option": option, "keras": layer.config[option], "code": code}
    return causes.RECURRENT_DROPOUT.report({"keras": str(layer)}, location, **fields)


def _report_extra(pair: RandomOpPair) -> Finding:
    return causes.DROPOUT_EXTRA.report(*_locate_pair(None, pair))


def _describe_noise(layer: LayerCall) -> dict[str, Any]:
    rule = get_noise_rule(layer)
    assert rule
    return {"effect": rule.effect, "code": rule.code.format(get_noise_strength(layer))}


def _locate_pair(layer: LayerCall | None, pair: RandomOpPair) -> tuple[_Evidence, SourceLocation]:
    location = pair.torch.location
    torch = location.module or pair.torch.function
    return {"keras": str(layer) if layer else None, "torch": torch}, location
