"""Replay one Keras step in the port, repeatedly and from the same weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from parity.checks import tolerances
from parity.checks.matching.forward import ComparisonSetup, ForwardComparison
from parity.checks.matching.outputs import match_outputs
from parity.checks.matching.pairing import Pairing, is_within
from parity.checks.protocols import TorchPort
from parity.core.arrays import Array
from parity.core.distances import compute_relative_error
from parity.core.errors import InputError
from parity.protocol.batches import Batch
from parity.protocol.keras_records import KerasModel, KerasStep


@dataclass(frozen=True)
class StepReplayer:
    """One Keras step, and the port state from which to replay it."""

    keras: KerasModel
    port: TorchPort
    step: KerasStep
    batch: Batch
    restore: Callable[[], None]
    mapping: Mapping[str, str]
    takes_logarithms: bool
    """Whether the loss takes logarithms. Logits and (log-)probabilities then count as equal."""
    training: bool | None = True
    """The training mode to set in the port; `None` leaves it unchanged."""

    def prepare(self, pairing: Pairing, weights: Array | None = None) -> None:
        """Reset the port's state and gradients, and write the Keras weights."""
        self.restore()
        self.port.zero_gradients()
        self.write_weights(pairing, self.step.before if weights is None else weights)
        if self.training is not None:
            self.port.set_training(self.training)

    def write_weights(self, pairing: Pairing, weights: Array) -> None:
        for pair in pairing.fitting_pairs:
            self.port.write_tensors(pair.to_torch(weights, scale=1))

    def compare(self, setup: ComparisonSetup, pairing: Pairing | None = None) -> ForwardComparison:
        """Compare the forward passes. If `pairing` is `None`, the pass builds one."""
        comparison = self._create_comparison(
            setup, pairing or Pairing(self.keras, self.mapping, setup.forms)
        )
        self.port.forward(self.batch, comparison)
        if not setup.outputs_not_compared:
            names = self.keras.output_names
            comparison.output_match = match_outputs(
                self.step.outputs, names, comparison.outputs, self.takes_logarithms
            )
        return comparison

    def has_matching_loss(self, comparison: ForwardComparison) -> bool:
        if self.step.loss is None:
            return False
        observer = self._create_comparison(comparison.setup, comparison.pairing)
        loss = self.port.step(self.batch, observer).loss
        return compute_relative_error(loss, self.step.loss, self.loss_floor) <= tolerances.LOSS

    @property
    def loss_floor(self) -> float:
        return tolerances.LOGARITHM_FLOOR if self.takes_logarithms else 0.0

    def _create_comparison(self, setup: ComparisonSetup, pairing: Pairing) -> ForwardComparison:
        self.prepare(pairing)
        return ForwardComparison(self.step, self.port, pairing, setup)


def check_mapping(keras: KerasModel, port: TorchPort, mapping: Mapping[str, str]) -> None:
    layers = list(dict.fromkeys(call.name for call in keras.step.calls if call.weights))
    modules = [module.name for module in port.list_modules()]
    for layer, module in mapping.items():
        if not any(is_within(path, layer) for path in layers):
            raise InputError(
                f"mapping names {layer!r}, which is not a Keras layer with weights. "
                f"Use one of: {', '.join(layers)}."
            )
        if module not in modules:
            raise InputError(
                f"mapping names {module!r}, which is not a torch module with weights. "
                f"Use one of: {', '.join(modules)}."
            )
