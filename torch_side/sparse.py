"""Read the uncoalesced gradient of `nn.Embedding(sparse=True)`, which has a row per occurrence.

It is the equivalent of TensorFlow's `IndexedSlices`. Most torch operations would coalesce it.
"""

import torch
from torch import Tensor


def has_rows(grad: Tensor) -> bool:
    return grad.is_sparse and not grad.is_complex()


def get_values(grad: Tensor) -> Tensor:
    """Return the rows of `grad` without summing repeated indices, or all of it if it has none."""
    return grad._values() if has_rows(grad) else grad.to_dense()


def replace_values(grad: Tensor, values: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(grad._indices(), values, grad.shape, check_invariants=False)


def compute_row_norms(grad: Tensor, order: int) -> Tensor:
    """Return the dense elementwise L1 or L2 norm over the rows of `grad` that share an index."""
    values = grad._values().to(torch.promote_types(grad.dtype, torch.float32))
    sums = replace_values(grad, values.abs().pow_(order)).to_dense()
    return sums.pow_(1 / order).to(grad.dtype)
