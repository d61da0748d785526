"""Convert the layers that rearrange a tensor, and `Lambda`. They see Keras's layout."""

from collections.abc import Sequence

from parity.equivalents.converters.interface import Call, Chain, Converter, Step
from parity.equivalents.observed import LiveShape
from parity.equivalents.sizes import Size, compute_product

_INFERRED = Size(-1)


def match_live_shape(
    symbolic: Sequence[Size], live_input: LiveShape, live_output: LiveShape
) -> list[Size]:
    """Return `live_output`, with the sizes of `symbolic` for the axes that pass through."""
    known = dict(zip(live_input, symbolic, strict=False))
    if len(live_input) == len(live_output) == len(symbolic):
        axes = zip(symbolic, live_input, live_output, strict=True)
        return [size if before == after else Size.from_live(after) for size, before, after in axes]
    return [known.get(length, Size.from_live(length)) for length in live_output]


def _convert_flatten(layer: Call, chain: Chain) -> None:
    chain.move_channels(first=False)
    if chain.rank != 1:
        step = Step("nn.Flatten()", lambda x: f"{x}.flatten(1)")
        chain.append(step, [compute_product(chain.tensor.shape)])


def _convert_reshape(layer: Call, chain: Chain) -> None:
    chain.move_channels(first=False)
    target = layer.get_sizes("target_shape")
    given = compute_product(size for size in target if size != _INFERRED)
    inferred = compute_product(chain.tensor.shape) // given
    arguments = ", ".join(map(str, target))
    is_inferred = _INFERRED in target
    step = Step(
        f"Reshape({arguments})", None if is_inferred else lambda x: f"{x}.reshape(-1, {arguments})"
    )
    chain.append(step, [inferred if size == _INFERRED else size for size in target])


def _convert_permute(layer: Call, chain: Chain) -> None:
    chain.move_channels(first=False)
    axes = layer.get_value("dims")
    arguments = ", ".join(map(str, [0, *axes]))
    step = Step(f"Permute({arguments})", lambda x: f"{x}.permute({arguments})")
    chain.append(step, [chain.tensor.shape[axis - 1] for axis in axes])


def _convert_repeat_vector(layer: Call, chain: Chain) -> None:
    count = layer.get_size("n")
    step = Step(f"Repeat({count})", lambda x: f"{x}.unsqueeze(1).expand(-1, {count}, -1)")
    chain.append(step, [count, chain.tensor.features])


def _convert_lambda(layer: Call, chain: Chain) -> None:
    layer.ignore("output_shape")
    chain.move_channels(first=False)
    step = Step(f"Apply({layer.get_code('function')})")
    chain.append(step, match_live_shape(chain.tensor.shape, *layer.get_live_shapes()))


CONVERTERS: dict[str, Converter] = {
    "Flatten": _convert_flatten,
    "Reshape": _convert_reshape,
    "Permute": _convert_permute,
    "RepeatVector": _convert_repeat_vector,
    "Lambda": _convert_lambda,
}
