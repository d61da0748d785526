"""Start the worker processes of a script's `DataLoader`, and load its batches."""

from typing import Any

import torch.multiprocessing
from torch.utils.data import DataLoader, IterableDataset

from parity.core.patching import patched
from torch_side._checks.script.tracer import ScriptTracer


def create_iterator(tracer: ScriptTracer, original: Any, loader: DataLoader[Any]) -> Any:
    """Return an iterator over `loader` whose workers are forks, which inherit the GPU emulation."""
    context = torch.multiprocessing.get_context("fork")
    with patched(
        loader,
        num_workers=_count_workers(tracer, loader),
        timeout=0,  # A timeout would depend on the machine's load.
        _DataLoader__multiprocessing_context=context,
    ):
        return original(loader)


def load_batch(tracer: ScriptTracer, original: Any, iterator: Any) -> Any:
    """Return the next batch of a loader's `iterator`, and record the kind of its sampler."""
    batch = original(iterator)
    sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
    replacement = getattr(sampler, "replacement", False)
    tracer.training.step.sampler = f"{type(sampler).__name__}({replacement=})"
    return batch


def _count_workers(tracer: ScriptTracer, loader: DataLoader[Any]) -> int:
    """Return `num_workers`, reduced to the run's `max_loader_workers` where `loader` allows it."""
    limit = tracer.run.max_loader_workers
    # An `IterableDataset` may shard by worker, so its length depends on their count.
    if limit is None or limit >= loader.num_workers or isinstance(loader.dataset, IterableDataset):
        return loader.num_workers
    needs_worker = (
        loader.persistent_workers
        or loader.worker_init_fn is not None
        or any("get_worker_info" in site.location.text for site in tracer.rewriter.sites)
    )
    return max(limit, int(needs_worker))
