"""Copy many tensors at once. Copies from CUDA to the CPU go through two pinned staging buffers.

The GPU fills one buffer while the CPU empties the other. So the pinned memory has a fixed size,
and the targets are ordinary tensors that a caller may keep.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from torch_side import cuda_fast_paths

STAGING_BYTES = 2**25
"""The size of each staging buffer. torch's pinned allocator caches the buffers between calls."""

_Pair = tuple[Tensor, Tensor]
"""A `(target, source)` pair of tensors."""
_BatchKey = tuple[torch.device, torch.dtype] | None
"""The key that batches copies: the device and dtype of a CUDA source, or `None` for any other."""


class _Transfer(NamedTuple):
    """An asynchronous copy into a staging buffer."""

    targets: list[Tensor]
    staged: list[Tensor]
    completion: torch.cuda.Event


def copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each of `sources` into the tensor of `targets` with the same index, shape and dtype.

    CPU targets are complete on return. Copies within a GPU are queued on its current stream.
    """
    direct: dict[_BatchKey, list[_Pair]] = defaultdict(list)
    staged: dict[_BatchKey, list[_Pair]] = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        key = (source.device, source.dtype) if source.is_cuda else None
        can_stage = source.is_cuda and target.is_cpu and _have_same_dense_layout(target, source)
        (staged if can_stage else direct)[key].append((target, source))
    buffers = _allocate_staging_buffers() if staged and cuda_fast_paths.enabled else []
    for key, pairs in staged.items():
        if buffers:
            _copy_through_buffers(pairs, buffers)
        else:
            direct[key].extend(pairs)
    for pairs in direct.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def _have_same_dense_layout(target: Tensor, source: Tensor) -> bool:
    """Return whether `source` has the memory layout of `target`, which must be dense."""
    is_contiguous = target.is_contiguous() and source.is_contiguous()
    return is_contiguous or target.stride() == source.stride()


def _allocate_staging_buffers() -> list[Tensor]:
    """Return two pinned buffers, or an empty list if the system cannot pin memory."""
    try:
        return [
            torch.empty(STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            for _ in range(2)
        ]
    except RuntimeError:
        return []


def _copy_through_buffers(pairs: list[_Pair], buffers: list[Tensor]) -> None:
    """Copy `pairs` through the pinned `buffers`. All sources must have one device and dtype."""
    first_source = pairs[0][1]
    stream = torch.cuda.current_stream(first_source.device)
    typed_buffers = [buffer.view(first_source.dtype) for buffer in buffers]
    chunks = _split_into_chunks(pairs, len(typed_buffers[0]))
    previous = None
    for (targets, sources), buffer in zip(chunks, cycle(typed_buffers)):
        sizes = [source.numel() for source in sources]
        staged = list(buffer[: sum(sizes)].split_with_sizes(sizes))
        torch._foreach_copy_(staged, sources, non_blocking=True)
        current = _Transfer(targets, staged, stream.record_event())
        if previous:
            _finish_transfer(previous)
        previous = current
    if previous:
        _finish_transfer(previous)


def _finish_transfer(transfer: _Transfer) -> None:
    transfer.completion.synchronize()
    torch._foreach_copy_(transfer.targets, transfer.staged)


def _split_into_chunks(
    pairs: list[_Pair], capacity: int
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Yield flat `(targets, sources)` views of `pairs`, at most `capacity` elements at a time."""
    targets: list[Tensor] = []
    sources: list[Tensor] = []
    free = capacity
    for target, source in pairs:
        start = 0
        while start < source.numel():
            length = min(source.numel() - start, free)
            targets.append(_slice_storage(target, start, length))
            sources.append(_slice_storage(source, start, length))
            start += length
            free -= length
            if not free:
                yield targets, sources
                targets, sources, free = [], [], capacity
    if targets:
        yield targets, sources


def _slice_storage(tensor: Tensor, start: int, length: int) -> Tensor:
    """Return `length` elements of a dense `tensor` in memory order, from element `start`."""
    return tensor.as_strided((length,), (1,), tensor.storage_offset() + start)
