"""Convert the layers that combine several tensors. Their operands have one layout."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from parity.core.errors import UnconvertibleError
from parity.equivalents.converters.interface import Call, MergeConverter, Operand, Tensor
from parity.equivalents.sizes import Size, parenthesize

_OPERATORS = {"Add": "+", "Subtract": "-", "Multiply": "*", "Average": "+"}


def broadcast_operands(operands: Sequence[Operand]) -> Tensor:
    """Return the tensor that an elementwise operation on `operands` gives."""
    tensors = [operand.tensor for operand in operands]
    if len({len(tensor.shape) for tensor in tensors}) > 1:
        raise UnconvertibleError("its operands have different numbers of axes")
    axes = zip(*(tensor.shape for tensor in tensors), strict=True)
    shape = tuple(next((size for size in axis if size != Size(1)), axis[0]) for axis in axes)
    return replace(tensors[0], shape=shape, mask=None, holds_indices=False)


def _convert_arithmetic(layer: Call, operands: Sequence[Operand]) -> Operand:
    if any(operand.tensor.mask for operand in operands):
        raise UnconvertibleError(f"{layer.name} applies the masks of its inputs")
    operands = _align_ranks(operands)
    name = layer.name.capitalize()
    codes = [parenthesize(operand.code) for operand in operands]
    if name in ("Maximum", "Minimum"):
        code = reduce(lambda a, b: f"torch.{name.lower()}({a}, {b})", codes)
    else:
        code = f" {_OPERATORS[name]} ".join(codes)
    if name == "Average":
        code = f"({code}) / {len(codes)}"
    return Operand(code, broadcast_operands(operands))


def _align_ranks(operands: Sequence[Operand]) -> list[Operand]:
    """Insert axes after the batch axis, as Keras's merging layers do."""
    rank = max(len(operand.tensor.shape) for operand in operands)
    aligned = []
    for code, tensor in operands:
        if missing := rank - len(tensor.shape):
            code = f"{parenthesize(code)}[:{', None' * missing}]"
        aligned.append(Operand(code, replace(tensor, shape=(Size(1),) * missing + tensor.shape)))
    return aligned


def concatenate_operands(operands: Sequence[Operand], keras_axis: int) -> Operand:
    first = operands[0].tensor
    rank = len(first.shape)
    axis = keras_axis % (rank + 1)
    if not axis or any(operand.tensor.mask != first.mask for operand in operands):
        raise UnconvertibleError("it concatenates along the batch, or tensors with different masks")
    if first.mask and axis != rank:
        raise UnconvertibleError("it concatenates masked sequences along their time axis")
    shape = list(first.shape)
    shape[axis - 1] = sum((operand.tensor.shape[axis - 1] for operand in operands), Size())
    dim = axis % rank + 1 if first.is_channels_first else keras_axis
    code = f"torch.cat([{', '.join(operand.code for operand in operands)}], dim={dim})"
    return Operand(code, Tensor(tuple(shape), first.is_channels_first, first.mask))


def _convert_concatenate(layer: Call, operands: Sequence[Operand]) -> Operand:
    return concatenate_operands(operands, layer.get_value("axis"))


def _convert_dot(layer: Call, operands: Sequence[Operand]) -> Operand:
    axes = layer.get_value("axes")
    axes = [axes, axes] if isinstance(axes, int) else axes
    subscripts, codes, shape = [], [], []
    for (code, tensor), axis, free in zip(operands, axes, "ij", strict=True):
        rank = len(tensor.shape)
        if rank > 2 or tensor.mask or tensor.is_channels_first:
            raise UnconvertibleError("Dot has a converter only for vectors and matrices")
        index = axis % (rank + 1) - 1
        subscripts.append("b" + "".join("k" if i == index else free for i in range(rank)))
        shape += [size for i, size in enumerate(tensor.shape) if i != index]
        codes.append(f"F.normalize({code}, dim={axis})" if layer.get_value("normalize") else code)
    result = "b" + "".join(letter for letter in "ij" if letter in "".join(subscripts))
    code = f'torch.einsum("{",".join(subscripts)}->{result}", {", ".join(codes)})'
    return Operand(code if shape else f"{code}[:, None]", Tensor(tuple(shape or [Size(1)])))


def _convert_attention(layer: Call, operands: Sequence[Operand]) -> Operand:
    query, value, key = [*operands, operands[1]][:3]
    if any(operand.tensor.mask for operand in operands):
        raise UnconvertibleError("Attention with masks has no converter")
    code = f"F.scaled_dot_product_attention({query.code}, {key.code}, {value.code}, scale=1.0)"
    return Operand(code, Tensor((*query.tensor.shape[:-1], value.tensor.features)))


CONVERTERS: dict[str, MergeConverter] = {
    **dict.fromkeys([*_OPERATORS, "Maximum", "Minimum"], _convert_arithmetic),
    "Concatenate": _convert_concatenate,
    "Dot": _convert_dot,
    "Attention": _convert_attention,
}
KERAS_LAYOUT_ONLY = ("Dot", "Attention")
"""The layers whose operands must have their channels last."""
