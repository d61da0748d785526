"""Findings for side effects of custom Keras callbacks, which the port's epoch loop may match."""

from parity.checks import causes
from parity.checks.findings import Finding
from parity.protocol.keras_records import CallbackSideEffect

TARGET_DESCRIPTIONS = {
    "rate": "the learning rate",
    "weights": "the weights",
    "variables": "a variable",
    "logs": "the logs",
    "stop": "when training stops",
}


def report_side_effect(side_effect: CallbackSideEffect, when: dict[str, str]) -> Finding:
    what = TARGET_DESCRIPTIONS[side_effect.target]
    return causes.CALLBACK.report(when, callback=side_effect.callback, what=what)
