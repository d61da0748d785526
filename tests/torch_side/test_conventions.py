"""Test that the optimizers, scheduler and batch normalization conform to torch's conventions."""

import copy

import pytest
import torch
from torch import nn

import parity
import torch_side
from parity.equivalents.optimizers import OPTIMIZERS

CASES = [(name, {}) for rule in OPTIMIZERS for name in rule.names]
CASES += [("SGD", {"momentum": 0.9}), ("SGD", {"momentum": 0.9, "nesterov": True})]
CASES += [("Adam", {"amsgrad": True}), ("Adam", {"clipvalue": 0.5}), ("Adam", {"clipnorm": 0.5})]


def train_weight(optimizer, convert=lambda grad: grad, shape=(3, 4, 2)):
    """Run six steps and return the weight. `convert` is applied to each gradient."""
    [weight] = optimizer.param_groups[0]["params"]
    generator = torch.Generator().manual_seed(0)
    for step in range(6):
        optimizer.param_groups[0]["lr"] = [0.1, 0.0, 0.01][step % 3]
        weight.grad = convert(torch.randn(shape, generator=generator, dtype=torch.float64))
        optimizer.step()
    return weight


def make_ones(shape=(3, 4, 2)):
    return torch.ones(shape, dtype=torch.float64)


def make_non_contiguous(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_steps_are_equal_across_dtypes_and_layouts(name, options):
    """Steps are equal for tensors that use torch's fused kernels and tensors that cannot."""

    def make_optimizer(weight):
        return getattr(torch_side, name)([weight], **options)

    expected = train_weight(make_optimizer(make_ones()))
    tolerances = {"rtol": 1e-14, "atol": 1e-14}
    pairs = train_weight(make_optimizer(torch.view_as_complex(make_ones())), torch.view_as_complex)
    torch.testing.assert_close(torch.view_as_real(pairs), expected, **tolerances)
    torch.testing.assert_close(
        train_weight(make_optimizer(make_non_contiguous(make_ones()))), expected, **tolerances
    )
    torch.testing.assert_close(
        train_weight(make_optimizer(make_ones()), make_non_contiguous), expected, **tolerances
    )
    torch.testing.assert_close(
        train_weight(make_optimizer(make_ones()), torch.Tensor.to_sparse), expected, **tolerances
    )

    large = (200, 200)
    in_float32 = train_weight(make_optimizer(make_ones(large).float()), torch.Tensor.float, large)
    expected = train_weight(make_optimizer(make_ones(large)), shape=large)
    torch.testing.assert_close(in_float32.double(), expected, rtol=0, atol=1e-6)


def test_autograd_detects_step_between_forward_and_backward():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    loss = weight.square().sum()
    torch_side.Adam([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["Adam", "Nadam", "Adamax"])
def test_per_group_beta_is_used(name):
    optimizer = getattr(torch_side, name)
    expected = train_weight(optimizer([make_ones()], beta_1=0.5))
    assert not torch.equal(train_weight(optimizer([make_ones()])), expected)
    assert torch.equal(
        train_weight(optimizer([{"params": [make_ones()], "beta_1": 0.5}])), expected
    )
    set_later = optimizer([{"params": [make_ones()], "name": "head"}])
    set_later.param_groups[0]["beta_1"] = 0.5
    assert torch.equal(train_weight(set_later), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 1.0}, "no option 'eps'. Use epsilon."),
        ({"learning_rate": 1.0}, "Use lr."),
        ({"momentum": 0.9}, "no option 'momentum'. It has lr, beta_1 and beta_2, epsilon"),
        ({"maximize": True}, "no option 'maximize'"),
        ({"beta_2": 1.0}, "beta_2 must be"),
        ({"clipnorm": 1, "clipvalue": 1}, "clipnorm and clipvalue are mutually exclusive"),
    ],
)
def test_invalid_option_is_named_in_the_error(options, message):
    with pytest.raises(parity.InputError, match=message):
        torch_side.Adam([make_ones()], **options)
    with pytest.raises(parity.InputError, match=message):
        torch_side.Adam([{"params": [make_ones()], **options}])


def test_the_plateau_callback_changes_a_tensor_rate_in_place():
    lr = torch.tensor(0.5)
    optimizer = torch.optim.Adam([{"params": [make_ones()]}, {"params": [make_ones()]}], lr)
    plateau = torch_side.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
    for _ in range(2):
        plateau.step({"val_loss": 1.0})
    assert all(group["lr"] is lr for group in optimizer.param_groups)
    assert lr == 0.25


def test_update_bn_weights_all_batches_equally():
    layer = torch_side.BatchNormalization(3)
    batches = torch.randn(4, 8, 3) * 5 + 10
    torch.optim.swa_utils.update_bn(batches, layer)
    torch.testing.assert_close(layer.running_mean, batches.mean((0, 1)))
    torch.testing.assert_close(layer.running_var, batches.var(1, correction=0).mean(0))
    assert layer.momentum == 0.99


def test_convert_sync_batchnorm_is_rejected():
    with pytest.raises(parity.InputError, match="synchronized=True"):
        nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(torch_side.BatchNormalization(3)))


def test_an_empty_batch_changes_no_statistics():
    layer = torch_side.BatchNormalization(3)
    before = copy.deepcopy(layer.state_dict())
    layer(torch.zeros(0, 3, 2, requires_grad=True)).sum().backward()
    torch.testing.assert_close(layer.state_dict(), before)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("options", [{}, {"scale": False, "center": False}])
def test_batch_normalization_supports_two_calls_per_step_under_autocast(options, rows):
    model = nn.Sequential(nn.Linear(3, 3), torch_side.BatchNormalization(3, **options))
    with torch.autocast("cpu"):
        (model(torch.randn(rows, 3)) * model(torch.randn(rows, 3))).sum().backward()
    assert model[1].running_var.dtype == torch.float32
    assert model[1].running_var.isfinite().all()


def test_batch_normalization_loads_torch_state_dict():
    builtin = nn.BatchNorm1d(3)
    builtin(torch.randn(4, 3))
    layer = torch_side.BatchNormalization(3)
    layer.load_state_dict(builtin.state_dict())
    assert torch.equal(layer.running_var, builtin.running_var)
    assert list(layer.state_dict()) == ["weight", "bias", "running_mean", "running_var"]
