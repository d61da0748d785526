import copy

import pytest
from torch import nn

from torch_side._checks.script.stamps import WeightStamps
from torch_side._checks.script.trained_model import TrainedModel


def create_stamps(model, epoch):
    stamps = WeightStamps(TrainedModel(model, set(model.parameters()), None, None, [model]))
    stamps.write_epoch(epoch)
    return stamps


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))


def test_copies_keep_their_epoch(model):
    stamps = create_stamps(model, 3)
    model_copy = copy.deepcopy(model)
    stamps.write_epoch(4)
    assert stamps.read_epochs(model) == (4, 4)
    assert stamps.read_epochs(nn.Sequential(model_copy)) == (3, 3)
    assert stamps.read_epochs({"epoch": 1, "model": model_copy.state_dict()}) == (3, 3)


def test_parameters_and_statistics_have_separate_epochs(model):
    stamps = create_stamps(model, 3)
    parameters = copy.deepcopy(dict(model.named_parameters()))
    stamps.write_epoch(4)
    model.load_state_dict(parameters, strict=False)
    assert stamps.read_epochs(model) == (3, 4)


def test_modified_parameters_have_no_epoch(model):
    stamps = create_stamps(model, 3)
    nn.init.zeros_(model[0].weight)
    assert stamps.read_epochs(model) == (None, 3)


def test_other_models_and_half_precision_are_not_read(model):
    stamps = create_stamps(model, 3)
    assert stamps.read_epochs(nn.Linear(2, 3)) is None
    assert stamps.read_epochs(model.half()) is None


def test_state_dict_without_data_parallel_prefix_is_read(model):
    stamps = create_stamps(nn.ModuleDict({"module": model}), 3)
    assert stamps.read_epochs(model.state_dict()) == (3, 3)
