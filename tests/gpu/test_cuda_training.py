"""End-to-end training on CUDA: with autocast, `torch.compile`, NCCL and Lightning."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torch_side
from tests.torch_side.optimizer_cases import NAMES
from torch_side.rank_messages import exchange

pytestmark = [pytest.mark.gpu, pytest.mark.third_party_warnings]

VALIDATION_LOSSES = [3.0, 1.0, 2.0, 2.0, 0.5]


def train(model, batch, compile_step=False, **stopper_options):
    """Train `model` on `batch`, and assert that it stops at epoch 4 and restores epoch 2."""
    inputs, targets = (tensor.to(next(model.parameters()).device) for tensor in batch)
    optimizer = torch_side.Adam(model.parameters(), lr=0.01, global_clipnorm=0.5)
    step = torch.compile(optimizer.step) if compile_step else optimizer.step
    stopper = torch_side.EarlyStopping(
        model, patience=2, restore_best_weights=True, **stopper_options
    )
    with stopper:
        for val_loss in VALIDATION_LOSSES:
            for _ in range(3):
                optimizer.zero_grad()
                (model(inputs.double()) - targets).square().mean().backward()
                step()
            if stopper.step({"val_loss": val_loss}):
                break
    assert (stopper.outcome.stop_epoch, stopper.outcome.kept_epoch) == (4, 2)


def assert_matches_cpu_training(state, reference, batch):
    train(reference, batch)
    torch.testing.assert_close(
        dict(state), dict(reference.state_dict()), rtol=0, atol=1e-10, check_device=False
    )


@pytest.fixture
def reference(model):
    """Convert `model` to float64, and return a copy on the CPU."""
    return copy.deepcopy(model.double()).cpu()


@pytest.fixture
def nccl_group(tmp_path):
    dist.init_process_group("nccl", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_eager_training_matches_cpu(model, reference, batch):
    train(model, batch)
    assert_matches_cpu_training(model.state_dict(), reference, batch)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_training_matches_cpu(mode, model, reference, batch):
    torch.compiler.reset()
    train(torch.compile(model, fullgraph=True, mode=mode), batch, compile_step=True)
    assert_matches_cpu_training(model.state_dict(), reference, batch)


def test_ddp_with_nccl_matches_cpu(nccl_group, model, reference, batch):
    model[1].synchronized = True
    train(nn.parallel.DistributedDataParallel(model), batch, distributed=nccl_group)
    assert_matches_cpu_training(model.state_dict(), reference, batch)


def test_fully_shard_with_nccl_matches_cpu(nccl_group, model, reference, batch):
    from torch.distributed.fsdp import fully_shard

    train(fully_shard(model), batch, distributed=nccl_group)
    state = model.state_dict()
    state.update({name: state[name].full_tensor() for name, _ in model.named_parameters()})
    assert_matches_cpu_training(state, reference, batch)


def test_messages_pass_through_the_store_of_an_nccl_group(nccl_group):
    assert exchange({"val_loss": 0.5}, nccl_group, [0], timeout=10) == {0: {"val_loss": 0.5}}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_grad_scaler_unscales_and_skips_steps_that_overflow(name, dtype, model, batch):
    """A CPU optimizer gets the unscaled gradients of the steps that did not overflow."""
    inputs, targets = batch
    parameters = list(model.parameters())
    expected = [parameter.detach().cpu() for parameter in parameters]
    optimizer, cpu_optimizer = (
        getattr(torch_side, name)(weights, lr=0.01, clipnorm=0.5)
        for weights in (parameters, expected)
    )
    scaler = torch.amp.GradScaler(init_scale=256.0)
    for step in range(10):
        overflows = step in (0, 4)
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype):
            loss = nn.functional.mse_loss(model(inputs), targets)
        scaler.scale(loss * torch.inf if overflows else loss).backward()
        if not overflows:
            for weight, parameter in zip(expected, parameters, strict=True):
                weight.grad = parameter.grad.cpu() / scaler.get_scale()
            cpu_optimizer.step()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.param_groups[0]["iterations"] == 8
    torch.testing.assert_close(parameters, expected, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"scale": False}, {"scale": False, "center": False}])
@pytest.mark.parametrize("shape", [(1, 4), (16, 4), (8, 4, 5, 5)], ids=str)
def test_batch_normalization_matches_cpu(shape, options, dtype, forbid_synchronization):
    torch.manual_seed(0)
    inputs = torch.randn(shape).to(dtype)
    reference = torch_side.BatchNormalization(4, momentum=0.5, **options)
    layer = copy.deepcopy(reference).cuda()
    cuda_inputs = inputs.cuda()
    for is_training in (True, False):
        expected = reference.train(is_training)(inputs.float()).to(dtype)
        with torch.autocast("cuda", dtype, dtype != torch.float32), forbid_synchronization():
            actual = layer.train(is_training)(cuda_inputs)
        torch.testing.assert_close(actual.cpu(), expected)
    torch.testing.assert_close(layer.state_dict(), reference.state_dict(), check_device=False)


def test_lightning_restores_the_validated_weights(model, batch):
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from torch_side.lightning import KerasEarlyStopping

    validated_states = []

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return nn.functional.mse_loss(self.model(batch[0]), batch[1])

        def validation_step(self, batch):
            validated_states.append(copy.deepcopy(self.model.state_dict()))
            self.log("val_loss", VALIDATION_LOSSES[self.current_epoch])

        def configure_optimizers(self):
            return torch_side.Adam(self.parameters(), lr=0.01)

    callback = KerasEarlyStopping(patience=2, restore_best_weights=True)
    trainer = Trainer(
        accelerator="cuda",
        devices=1,
        precision="bf16-mixed",
        plugins=[LightningEnvironment()],  # Detecting a cluster would initialize MPI.
        max_epochs=5,
        callbacks=[callback],
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
    )
    loader = torch.utils.data.DataLoader(list(zip(*batch, strict=True)), batch_size=64)
    trainer.fit(Module(), loader, loader)
    assert callback.outcome.stop_epoch == 4
    torch.testing.assert_close(
        model.state_dict(), validated_states[1], rtol=0, atol=0, check_device=False
    )
