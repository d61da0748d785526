"""Detect a recording of version 1 or 2 that differs from the user's real Keras training.

Those versions made Keras sum the gradients of a repeated token before its update.
"""

from dataclasses import replace

from parity.protocol.keras_records import KerasProbes, ReferenceLimit


def add_summation_limit(probes: KerasProbes, unsummed: list[str], release: str) -> KerasProbes:
    """Return `probes`, with a limit if the summation may have changed the update of a weight.

    `unsummed` is the recording's list of such weights. It was measured with one step on two equal
    rows, which shows nothing for Adamax or at a learning rate of 0.
    """
    names = set(unsummed)
    update = probes.update
    if update and update.optimizer != "SGD" and release.startswith("keras-3"):
        starts_at_zero = update.rates is None or not update.rates[0]
        if update.optimizer == "Adamax" or starts_at_zero:
            calls = (call for call in probes.model.step.calls if call.kind == "Embedding")
            weights = (probes.model.weights[i] for call in calls for i in call.weights.values())
            names.update(weight.name for weight in weights if weight.is_trained)
    if not names:
        return probes
    return replace(probes, limits=[ReferenceLimit("old-recording", ", ".join(sorted(names)))])
