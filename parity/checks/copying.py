"""Copy a Keras model's weights into its PyTorch port."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from parity import sides
from parity.checks import causes
from parity.checks.diagnosis.forward import diagnose_forward
from parity.checks.findings import FUNCTION_TERMS
from parity.checks.matching.replayer import StepReplayer, check_mapping
from parity.checks.matching.search import SearchResult, find_pairing
from parity.checks.protocols import KerasSide, TorchSide
from parity.checks.report import PortReport, merge_findings
from parity.checks.stages.weights import diagnose_pairing
from parity.core.errors import InputError
from parity.protocol.batches import Data, as_arrays, map_arrays

_SAMPLE_COUNT = 8
_STAGES = ("weights", "forward")


def copy_weights(
    keras_model: Any,
    torch_model: Any,
    x: Data,
    *,
    forward: Callable[[Any], Any] | None = None,
    mapping: Mapping[str, str] | None = None,
) -> PortReport:
    """Copy the weights of `keras_model` into `torch_model`, pairing layers by a pass over `x`.

    If a layer cannot be paired, raise `InputError` and copy nothing. Warn if the models then give
    different outputs, or if the outputs cannot tell two pairings apart.

    Args:
        keras_model: the source model, compiled or not.
        torch_model: the destination model, whose weights are overwritten in place.
        x: a few input samples from the dataset, in the format that `keras_model` takes.
        forward: a function that runs the port on `x` as a tensor. Defaults to `torch_model(x)`.
        mapping: Keras layer names to torch module names, where the pairing is ambiguous.
    """
    x = map_arrays(lambda array: array[:_SAMPLE_COUNT], as_arrays("x", x))
    sides.require_frameworks("keras", "torch")
    keras_side: KerasSide = sides.load_module("keras", "probes")
    torch_side: TorchSide = sides.load_module("torch", "_checks.port")

    def run_forward(inputs: Any, targets: Any) -> float:
        if forward:
            forward(inputs)
        else:
            torch_model(*(inputs if isinstance(inputs, tuple) else [inputs]))
        return 0.0

    keras = keras_side.describe_model(keras_model, x)
    batch = x, np.zeros(1)
    with torch_side.open_port(torch_model, None, run_forward, run_forward, batch) as port:
        check_mapping(keras, port, mapping or {})
        replayer = StepReplayer(
            keras=keras,
            port=port,
            step=keras.step,
            batch=batch,
            restore=port.reset,
            mapping=mapping or {},
            takes_logarithms=True,  # The loss is unknown, so logits may replace probabilities.
            training=False,
        )
        search = find_pairing(replayer)
        result = diagnose_forward(replayer, search.comparison, lambda: None)
        unpaired = list(diagnose_pairing(keras, port.list_modules(), result))
    pairing = result.comparison.pairing
    notes = _describe_pairing(search)
    rendered = (finding.render(FUNCTION_TERMS) for finding in [*unpaired, *result.findings])
    report = PortReport(merge_findings(rendered), _STAGES, pairing.get_names(), notes=notes)
    if not pairing.is_complete or any(item.cause is not causes.EXTRA_BIAS for item in unpaired):
        raise InputError(f"No weights were copied.\n{report}")
    port.write_tensors(pairing.convert_weights(keras.own_weights))
    if result.findings or search.ambiguous_modules:
        guessed = "some layers were paired by a guess"
        problem = "the models still differ" if result.findings else guessed
        warnings.warn(f"The weights were copied, but {problem}.\n{report}", stacklevel=2)
    return report


def _describe_pairing(search: SearchResult) -> list[str]:
    pairs = search.comparison.pairing.get_names()
    if search.ambiguous_modules:
        guessed = {
            layer: module for layer, module in pairs.items() if module in search.ambiguous_modules
        }
        return [
            "Some layers have the same shapes and inputs, and the outputs do not show which module "
            f"belongs to which. Pass mapping= to pair them. The guess is mapping={guessed!r}."
        ]
    if search.by_position:
        return ["Some layers have the same shapes and inputs. They were paired in output order."]
    return []
