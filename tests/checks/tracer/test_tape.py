from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence

from torch_side._checks.port.arrays import list_arrays
from torch_side._checks.port.containers import iterate_tensors, map_leaves
from torch_side._checks.script.run import extract_batches
from torch_side._checks.script.tape import Tape


def record_call(tape, function, *args):
    kind = "module" if isinstance(function, nn.Module) else "function"
    entry = tape.begin_entry(kind, function, args, {})
    result = function(*args)
    tape.end_entry(entry, result)
    return result


def record_loss(tape, model, x):
    return record_call(tape, functional.mse_loss, record_call(tape, model, x), torch.zeros(4, 1))


def replay_tape(tape):
    return tape.replay(lambda entry, args, kwargs: entry.function(*args, **kwargs))


@pytest.fixture
def model():
    model = nn.Linear(2, 1, bias=False)
    nn.init.ones_(model.weight)
    return model


def test_replay_uses_recorded_batch_and_current_weights(model):
    tape, x = Tape(), torch.ones(4, 2)
    tape.end_forward_pass(record_loss(tape, model, x))
    tape.close()
    x.zero_()
    assert replay_tape(tape) == tape.loss_value == 4
    nn.init.constant_(model.weight, 2)
    assert replay_tape(tape) == 16


def test_close_keeps_only_dependencies_of_loss_and_side_effects(model):
    tape = Tape()
    loss = record_loss(tape, model, torch.ones(4, 2))
    record_call(tape, torch.sqrt, loss)
    tape.end_forward_pass(loss)
    with torch.no_grad():
        record_call(tape, torch.Tensor.clamp_, model.weight, -1, 1)
    tape.close()
    assert [entry.name for entry in tape.entries] == ["", "mse_loss", "clamp_"]


def test_calls_before_first_step_are_dropped(model):
    tape = Tape()
    record_call(tape, model, torch.ones(1, 2))
    tape.end_forward_pass(record_loss(tape, model, torch.ones(4, 2)))
    tape.drop_earlier_passes()
    [batch] = extract_batches(tape)
    assert [array.shape for array in batch.inputs] == [(4, 2)]
    assert [array.shape for array in batch.targets.values()] == [(4, 1)]


@pytest.mark.parametrize("is_before_loss", [True, False])
def test_only_a_read_that_precedes_a_needed_entry_is_reported(model, is_before_loss):
    tape = Tape()
    output = record_call(tape, model, torch.ones(4, 2))
    if is_before_loss:
        record_call(tape, torch.Tensor.tolist, output)
    loss = record_call(tape, torch.mean, output)
    record_call(tape, torch.Tensor.item, loss)
    tape.end_forward_pass(loss)
    tape.close()
    assert tape.reads_values == is_before_loss


def test_traversal_enters_mappings_and_dataclasses():
    @dataclass
    class Output:
        logits: torch.Tensor

    value = [torch.tensor(1), OrderedDict(a=(torch.tensor(2), "text")), Output(torch.tensor(3))]
    assert [tensor.item() for tensor in iterate_tensors(value)] == [1, 2, 3]


def test_list_arrays_pads_packed_sequences_and_skips_mappings():
    packed = pack_sequence([torch.ones(3), torch.ones(1)])
    arrays = list_arrays((packed, {"a": torch.ones(5)}, [torch.ones(4)]))
    assert [array.shape for array in arrays] == [(2, 3), (4,)]


def test_map_leaves_preserves_container_types():
    pair = namedtuple("Pair", "first second")
    size = torch.Size([1, 2])
    mapped = map_leaves({"pair": pair(1.0, [2.0]), "size": size}, float, lambda value: -value)
    assert mapped["pair"].second == [-2.0]
    assert mapped["size"] is size
