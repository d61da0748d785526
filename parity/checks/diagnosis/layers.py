"""Diagnose a module whose output differs from that of its Keras layer for the same input.

A cause is reported only if repairing it makes the module give Keras's output.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from parity.checks import causes
from parity.checks.findings import Cause, Finding
from parity.checks.matching.forward import ForwardComparison, ModuleRun
from parity.checks.matching.replayer import StepReplayer
from parity.core.arrays import Array, get_shape
from parity.equivalents.layers.normalization import BATCH_NORMALIZATION
from parity.equivalents.layers.recurrent import has_keras_options
from parity.equivalents.layers.rule import Option, Padding
from parity.report.blocks import Cell

_SHOWN_OPTIONS = (
    "strides", "padding", "dilation_rate", "output_padding", "axis", "activation",
    "recurrent_activation", "go_backwards", "output_shape",
)  # fmt: skip


class LayerDiagnosis:
    def __init__(
        self, replayer: StepReplayer, comparison: ForwardComparison, run: ModuleRun
    ) -> None:
        self._replayer = replayer
        self._comparison = comparison
        self._run = run
        self._rule = run.pair.rule
        self._call = run.calls[0]
        self.repair: dict[str, Any] = {}
        """The attributes with which the module matches Keras. `diagnose_module` sets them."""

    def diagnose_module(self) -> list[Finding]:
        """Return the module's findings. A correct module has none, even if its input differs."""
        run = self._run
        faulty = self._find_differing_options()
        latent = {option: value for option, value in faulty.items() if option.latent}
        if latent and self._is_repaired_by(_as_attributes(latent)):
            self.repair = _as_attributes(latent)
            return list(self._report_options(latent))
        if run.matches or self._is_caused_by_input():
            return []
        return list(self._diagnose_options(faulty)) or [self._report_unknown()]

    def _find_differing_options(self) -> dict[Option, Any]:
        """Return the expected value of each option that differs."""
        in_port = self._run.module.options
        faulty = {}
        for option in self._rule.options:
            if option.torch in in_port:
                expected = option.get_expected_value(self._call)
                if _is_different(expected, in_port[option.torch]):
                    faulty[option] = expected
        return faulty

    def _is_caused_by_input(self) -> bool:
        alignment = self._run.input_alignment
        if alignment is None or alignment.matches:
            return False
        # A module with several inputs, or with masks, cannot be run in isolation.
        has_masks = self._run.mask_count > 0 or self._run.random_op_count > 0
        if self._rule.inputs > 1 or (has_masks and has_keras_options(self._run.module)):
            return True
        return self._is_repaired_by({})

    def _diagnose_options(self, faulty: dict[Option, Any]) -> Iterator[Finding]:
        actual = self._run.module.options
        attributes = _as_attributes(faulty)
        if self._rule.padding and self._call.input is not None and self._call.output is not None:
            yield from self._diagnose_padding(self._rule.padding(self._call), faulty)
        elif faulty and self._is_repaired_by(attributes):
            self.repair = attributes
            yield from self._report_options(faulty)
        elif "batch_first" in actual:
            other = not actual["batch_first"]
            if self._is_repaired_by(attributes | {"batch_first": other}, self._run.input):
                self.repair = attributes | {"batch_first": other}
                yield self._report(causes.BATCH_FIRST, keras=other)
                yield from self._report_options(faulty)

    def _diagnose_padding(self, padding: Padding, faulty: dict[Option, Any]) -> Iterator[Finding]:
        attributes = _as_attributes(faulty)
        if not self._is_repaired_by({**attributes, **padding.attributes}, padding=padding):
            return
        yield from self._report_options(faulty)
        # The port's input may already be padded.
        port_input = None if self._run.input_alignment else self._run.input
        if not self._is_repaired_by(attributes, port_input):
            keras = repr(self._call.config["padding"])
            torch = repr(self._run.module.options["padding"])
            fields = {"effect": padding.keras_behaviour, "code": padding.code}
            yield self._report(causes.PADDING, keras=keras, torch=torch, **fields)

    def _report_options(self, faulty: Mapping[Option, Any]) -> Iterator[Finding]:
        for option, expected in faulty.items():
            if option.cause is None:
                continue
            cause = causes.find_cause("forward", option.cause)
            if cause is causes.FROZEN_NORMALIZATION and expected:
                cause = causes.EVALUATION_MODE
            actual = self._run.module.options[option.torch]
            values = {"keras": repr(expected), "torch": repr(actual)}
            finding = self._report(cause, option=option.torch, **values)
            is_default = (expected, actual) == option.defaults
            yield replace(finding, is_default=is_default).with_module(self._run.module.name)

    def _report_unknown(self) -> Finding:
        config = self._call.config
        shown = (f"{name}={config[name]!r}" for name in _SHOWN_OPTIONS if name in config)
        evidence = self._build_evidence() | {"keras options": ", ".join(shown) or None}
        return causes.LAYER_UNKNOWN.report(evidence, self._run.location)

    def _is_repaired_by(
        self, attributes: Mapping[str, Any], x: Array | None = None, padding: Padding | None = None
    ) -> bool:
        """Return whether `attributes` give Keras's output for `x` (default: Keras's input)."""
        run = self._run
        x = self._get_keras_input() if x is None else x
        if x is None:
            return False
        self._replayer.prepare(self._comparison.pairing)
        mode = {"training": run.module.options["training"] and self._rule is BATCH_NORMALIZATION}
        pad = padding.pad if padding else ()
        outputs = self._replayer.port.run_module(run.module.name, x, mode | dict(attributes), pad)
        if not outputs:
            return False
        kept: Any = (..., *(padding.crop if padding else ()))
        call = run.calls[-1]
        alignment = self._comparison.align(call, call.output, run.select_output(outputs)[kept])
        return alignment is not None and alignment.matches

    def _get_keras_input(self) -> Array | None:
        """Return Keras's input in the layout that the module takes."""
        keras = self._call.input
        run = self._run
        if keras is None or run.input is None:
            return None
        if self._rule.padding and self._call.config["data_format"] == "channels_last":
            return np.moveaxis(keras, -1, 1)
        if run.input_alignment is None:
            return None
        return run.input_alignment.layout.apply(keras, run.input.shape)

    def _report(self, cause: Cause, **fields: Any) -> Finding:
        return cause.report(self._build_evidence(), self._run.location, **fields)

    def _build_evidence(self) -> dict[str, Cell]:
        run = self._run
        call = run.calls[-1]
        evidence: dict[str, Cell] = {"keras": str(call), "torch": str(run.module)}
        if run.alignment:
            return evidence | {"relative gap": run.alignment.relative_error}
        shapes = f"keras {get_shape(call.output)}, torch {get_shape(run.output)}"
        return evidence | {"shapes": shapes}


def _as_attributes(options: Mapping[Option, Any]) -> dict[str, Any]:
    return {option.torch: value for option, value in options.items()}


def _is_different(keras: Any, torch: Any) -> bool:
    if isinstance(keras, float) and isinstance(torch, float):
        return not math.isclose(keras, torch, rel_tol=1e-3)
    return bool(keras != torch)
