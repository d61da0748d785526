"""Match all outputs of the two models, in any order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from parity.checks.matching.layouts import generate_layouts, is_equivalent
from parity.core.arrays import Array
from parity.equivalents.losses import generate_probability_forms


@dataclass(frozen=True)
class OutputMatch:
    compared: bool = False
    differing: tuple[int, ...] = ()
    """The indices of the Keras outputs that equal no output of the port."""
    exact_count: int = 0
    """The number of outputs that match without a conversion from logits to probabilities."""
    same_key_count: int = 0
    """The number of outputs that match at the same index or key."""


def match_outputs(
    keras: Sequence[Array],
    names: Sequence[str],
    torch: Mapping[str | int, Array],
    logits_allowed: bool,
) -> OutputMatch:
    if not keras or not torch:
        return OutputMatch()
    differing = []
    exact = same_key_count = 0
    for index, output in enumerate(keras):
        equal = [key for key, array in torch.items() if is_equivalent(output, array)]
        if equal:
            exact += 1
        elif logits_allowed:
            equal = [key for key, array in torch.items() if _is_logits_pair(output, array)]
        if not equal:
            differing.append(index)
        position_and_name = {index, *names[index : index + 1]}
        if position_and_name.intersection(equal):
            same_key_count += 1
    return OutputMatch(True, tuple(differing), exact, same_key_count)


def _is_logits_pair(keras: Array, torch: Array) -> bool:
    """Return whether `keras` is the logits of `torch`, or the reverse."""
    if keras.size != torch.size or not any(generate_layouts(keras.shape, torch.shape, None)):
        return False
    keras = keras.astype(float)
    torch = torch.astype(float)
    if any(is_equivalent(keras, form) for form in generate_probability_forms(torch)):
        return True
    return any(is_equivalent(form, torch) for form in generate_probability_forms(keras))
