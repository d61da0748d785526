"""Convert between tensors and NumPy arrays, without a copy where possible."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from parity.core.arrays import Array
from parity.protocol.keras_records import SparseRows
from torch_side._checks.port.containers import iterate_leaves


def to_array(tensor: Tensor) -> Array:
    """Return `tensor` as a NumPy array, which may alias its memory."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def assign_values(tensor: Tensor, values: Array) -> None:
    """Write `values` into `tensor`, keeping its autograd version so that `backward` still works."""
    if tensor.is_cpu and tensor.dtype != torch.bfloat16:
        np.copyto(tensor.detach().numpy(), values, casting="unsafe")
    else:
        tensor.data.copy_(torch.tensor(values))


def create_like(tensor: Tensor, values: Array) -> Tensor:
    """Return `values` as a tensor with the dtype, device and memory layout of `tensor`."""
    new = torch.empty_like(tensor, requires_grad=False)
    assign_values(new, values)
    return new


def to_rows(gradient: Tensor) -> SparseRows:
    """Return the rows of `gradient`, which has one sparse dimension, without coalescing it."""
    values = to_array(gradient._values())
    width = gradient.shape[1:].numel()
    return SparseRows(to_array(gradient._indices()[0]), values.reshape(len(values), width))


def create_sparse_like(tensor: Tensor, rows: SparseRows) -> Tensor:
    """Return `rows` as an uncoalesced tensor with the shape, dtype and device of `tensor`."""
    indices = torch.tensor(rows.indices[None], dtype=torch.int64, device=tensor.device)
    values = tensor.new_tensor(rows.values).reshape(len(rows.values), *tensor.shape[1:])
    return torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False)


def list_arrays(value: Any) -> list[Array]:
    """Return the tensors nested in `value`'s tuples and lists as arrays. Pad packed sequences."""
    leaves = iterate_leaves(value, Tensor | PackedSequence, lambda v: isinstance(v, tuple | list))
    padded = (x if isinstance(x, Tensor) else pad_packed_sequence(x, True)[0] for x in leaves)
    return list(map(to_array, padded))
