"""Test staged copies with CPU tensors and a mock stream. `tests/gpu` covers CUDA transfers."""

from types import SimpleNamespace

import pytest
import torch

from torch_side.tensor_copy import _copy_through_buffers, _split_into_chunks


@pytest.mark.parametrize("capacity", [1, 7, 24, 1000])
def test_chunks_cover_every_element_within_the_capacity(capacity):
    sources = [
        torch.randn(4, 6),
        torch.randn(()),
        torch.randn(0, 3),
        torch.randn(5, 3).t(),
        torch.randn(20)[3:],
        torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last),
    ]
    targets = [torch.full_like(source, torch.nan) for source in sources]
    pairs = list(zip(targets, sources, strict=True))
    for target_views, source_views in _split_into_chunks(pairs, capacity):
        assert 0 < sum(map(len, source_views)) <= capacity
        torch._foreach_copy_(target_views, source_views)
    torch.testing.assert_close(targets, sources, rtol=0, atol=0)


@pytest.mark.parametrize("is_deferred", [False, True])
def test_copy_is_exact_whether_transfers_finish_early_or_late(is_deferred, monkeypatch):
    original_copy = torch._foreach_copy_
    queue = []

    def enqueue_copy(targets, sources, non_blocking=False):
        if non_blocking and is_deferred:
            queue.append((targets, sources))
        else:
            original_copy(targets, sources)

    def record_event():
        copies = queue.copy()
        queue.clear()
        return SimpleNamespace(synchronize=lambda: [original_copy(*pair) for pair in copies])

    stream = SimpleNamespace(record_event=record_event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch, "_foreach_copy_", enqueue_copy)
    sources = [torch.randn(size) for size in (3, 50, 1, 9)]
    targets = [torch.full_like(source, torch.nan) for source in sources]
    buffers = [torch.zeros(32, dtype=torch.uint8) for _ in range(2)]
    _copy_through_buffers(list(zip(targets, sources, strict=True)), buffers)
    torch.testing.assert_close(targets, sources, rtol=0, atol=0)
