"""The conditions for merging micro-batches, and for loading batches without a worker."""

import os
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from torch_side._checks.script.loaders import create_iterator
from torch_side._checks.script.microbatches import has_independent_rows
from torch_side._checks.script.tape import Tape


class CenterRows(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class ProcessIds(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return os.getpid()


def record_call(model, x):
    tape = Tape()
    tape.end_entry(tape.begin_entry("module", model, (x,), {}), model(x))
    return tape


@pytest.mark.parametrize(
    ("layer", "expected"),
    [(nn.Dropout(0.5), True), (nn.BatchNorm1d(3), False), (CenterRows(), False)],
    ids=["dropout", "batch normalization", "custom statistics"],
)
def test_rows_are_independent_only_without_batch_statistics(layer, expected):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), layer)
    tapes = [record_call(model, x) for x in torch.randn(2, 4, 3)]
    buffers = [buffer.clone() for buffer in model.buffers()]
    assert has_independent_rows(tapes) is expected
    assert all(map(torch.equal, buffers, model.buffers()))


@pytest.mark.third_party_warnings
@pytest.mark.parametrize(
    ("limit", "options", "expected"),
    [(None, {}, 2), (1, {}, 1), (0, {}, 0), (0, {"worker_init_fn": abs}, 1)],
)
def test_worker_count_follows_the_limit_unless_a_worker_is_needed(limit, options, expected):
    run, rewriter = SimpleNamespace(max_loader_workers=limit), SimpleNamespace(sites=[])
    tracer = SimpleNamespace(run=run, rewriter=rewriter)
    loader = DataLoader(ProcessIds(), num_workers=2, collate_fn=sum, **options)
    process_ids = set(create_iterator(tracer, DataLoader._get_iterator, loader))
    assert len(process_ids - {os.getpid()}) == expected
    assert loader.num_workers == 2
