import numpy as np
import pytest
import torch

from parity.protocol.scripts import ScalarKey
from parity.protocol.simulations import MetricOverride
from torch_side._checks.script.numbers import NumberRecorder, as_number

KEY, OTHER_KEY = ScalarKey(0), ScalarKey(1)


def create_recorder(**override_options):
    recorder = NumberRecorder()
    override = MetricOverride("loss", **override_options)
    recorder.set_overrides({KEY: override, OTHER_KEY: override}, {"loss": 0.25})
    return recorder


@pytest.mark.parametrize("value", ["1", None, np.ones(2), torch.ones(1, 1), torch.tensor(1j)])
def test_non_scalars_are_not_numbers(value):
    assert as_number(value) is None


def test_take_numbers_returns_and_clears_recorded_values():
    recorder = NumberRecorder()
    assert [recorder.record_value(KEY, value, value) for value in (1.0, 2.0)] == [1, 2]
    assert recorder.take_numbers() == {KEY: [1, 2]}
    assert recorder.take_numbers() == {}


@pytest.mark.parametrize("value", [3.0, np.float32(3), np.array([3.0]), torch.tensor(3.0)])
def test_override_is_scaled_and_keeps_type(value):
    result = create_recorder(scale=-100, shift=100).record_value(KEY, 3.0, value)
    assert type(result) is type(value)
    assert as_number(result) == 75


def test_override_keeps_autograd_graph():
    loss = torch.ones(2, requires_grad=True).sum()
    assert create_recorder().record_value(KEY, 2.0, loss) is loss
    assert loss.item() == 0.25


def test_value_derived_from_earlier_override_is_unchanged():
    recorder = create_recorder()
    recorder.set_overrides(dict.fromkeys([KEY, OTHER_KEY], MetricOverride("loss")), {"loss": 0.5})
    assert recorder.record_value(KEY, 9.0, 9.0) == 0.5
    assert recorder.record_value(OTHER_KEY, 0.25, 0.25) == 0.25


def test_tensor_recorded_before_overrides_is_overwritten():
    recorder, loss = NumberRecorder(), torch.tensor(3.0)
    recorder.record_value(KEY, 3.0, loss)
    recorder.set_overrides({KEY: MetricOverride("loss")}, {"loss": 0.25})
    assert loss.item() == 0.25
