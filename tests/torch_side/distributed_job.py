"""One rank of a two-process gloo job: `python -m ... RANK ADDRESS DIRECTORY`."""

import json
import sys
import time
from pathlib import Path
from unittest import TestCase

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import parity
import torch_side
from torch_side import EarlyStopping, ModelCheckpoint, rank_messages

# Alone, rank 0 would stop at 3 and rank 1 never. Weighted 1 to 3, the best is epoch 3.
VALUES = [[1.0, 2.0, 3.0, 4.0, 7.0, 7.0], [5.0, 4.0, 3.0, 2.9, 2.8, 2.7]]
WEIGHTS = [1, 3]
# The oldest torch that we support cannot run `fully_shard` on a CPU.
CAN_SHARD = hasattr(torch.cpu.Stream, "record_event")


def get_full_state(model):
    state = {
        name: tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        for name, tensor in model.state_dict().items()
    }
    return {name.removeprefix("module."): tensor.tolist() for name, tensor in state.items()}


def train(wrap, rank, directory):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1)))
    optimizer, by_epoch = torch.optim.SGD(model.parameters(), 0.1), {}
    checkpoint = ModelCheckpoint(model, directory / "best.pt")
    torch.manual_seed(rank)
    with EarlyStopping(model, patience=2, restore_best_weights=True) as stopper:
        for epoch in stopper.epochs(6):
            optimizer.zero_grad()
            model(torch.randn(4, 3)).square().mean().backward()
            optimizer.step()
            by_epoch[epoch] = get_full_state(model)
            logs = {"val_loss": VALUES[rank][epoch - 1]}
            checkpoint.step(logs, weight=WEIGHTS[rank])
            stopper.step(logs, weight=WEIGHTS[rank])

    torch.save(stopper.state_dict(), directory / f"state-{rank}.pt")
    dist.barrier()
    results = {
        "outcome": stopper.outcome.as_dict(),
        "final": get_full_state(model),
        "best": by_epoch[3],
    }
    results["file"] = {
        name: tensor.tolist()
        for name, tensor in torch.load(directory / "best.pt", weights_only=True).items()
    }
    for key, source in (("local state", rank), ("other state", 1 - rank)):
        resumed = EarlyStopping(model, patience=2, restore_best_weights=True)
        results[key] = get_error_message(
            resumed.load_state_dict, torch.load(directory / f"state-{source}.pt", weights_only=True)
        )
    dist.barrier()
    return results


def get_error_message(function, *arguments):
    try:
        function(*arguments)
    except parity.ParityError as error:
        return str(error)
    return None


def make_small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def wrap_in_fsdp(model, **options):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def train_and_predict(model, optimizer_class=torch_side.SGD, **options):
    optimizer = optimizer_class(model.parameters(), 0.05, **options)
    torch.manual_seed(1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().sum().backward()
        optimizer.step()
    with torch.no_grad():
        return model(torch.ones(1, 4))


def check_clipping():
    for options in ({"clipnorm": 0.1}, {"global_clipnorm": 0.1, "momentum": 0.5}):
        expected = train_and_predict(make_small_model(), **options)
        models = [wrap_in_fsdp(make_small_model(), use_orig_params=True)]
        if CAN_SHARD:
            models += [fully_shard(make_small_model()), make_small_model()]
            fully_shard(models[-1][0])
        for model in models:
            torch.testing.assert_close(train_and_predict(model, **options), expected)
    torch.testing.assert_close(
        train_and_predict(wrap_in_fsdp(make_small_model()), **options), expected
    )
    flattened = wrap_in_fsdp(make_small_model())
    assert "use_orig_params" in get_error_message(
        lambda: train_and_predict(flattened, clipnorm=0.1)
    )


def check_adam_under_fully_shard():
    """Assert that Adam's `foreach` path (sharded) matches its fused kernel (unsharded)."""
    for options in ({}, {"amsgrad": True, "weight_decay": 0.1, "global_clipnorm": 0.1}):
        expected = train_and_predict(make_small_model(), torch_side.Adam, **options)
        sharded = train_and_predict(fully_shard(make_small_model()), torch_side.Adam, **options)
        torch.testing.assert_close(sharded, expected)


def check_module_wrapped_after_construction():
    inner = make_small_model()
    with EarlyStopping(inner, restore_best_weights=True) as stopper:
        wrapper = wrap_in_fsdp(inner)
        best = train_and_predict(wrapper)
        stopper.step({"val_loss": 1})
        assert not torch.equal(train_and_predict(wrapper), best)
    assert torch.equal(wrapper(torch.ones(1, 4)), best)


def check_checkpoint_exists_on_every_rank(rank, directory):
    class Slow(nn.Linear):
        def state_dict(self):
            time.sleep(0.3 * (rank == 0))
            return super().state_dict()

    assert ModelCheckpoint(Slow(1, 1), directory / "slow.pt").step({"val_loss": 1})
    assert (directory / "slow.pt").exists()
    assert "not a regular file" in get_error_message(
        ModelCheckpoint(Slow(1, 1), directory).step, {"val_loss": 1}
    )


def check_independent_models(rank, directory):
    def find_best_epoch(model, **options):
        with EarlyStopping(model, patience=2, **options) as stopper:
            for epoch in stopper.epochs(6):
                stopper.step({"val_loss": VALUES[rank][epoch - 1]}, weight=WEIGHTS[rank])
        return stopper.outcome.best_epoch

    torch.manual_seed(rank)
    local_model = nn.Linear(2, 2)
    assert find_best_epoch(local_model) == [1, 6][rank]
    assert find_best_epoch(local_model, distributed=dist.group.WORLD) == 3
    assert find_best_epoch(make_small_model()) == 3
    with TestCase().assertLogs("torch_side.ranks") as warnings:
        assert find_best_epoch(None) == 3
    assert ["has no model" in message for message in warnings.output] == [True]
    error_message = get_error_message(
        ModelCheckpoint(local_model, directory / "one.pt").step, {"val_loss": rank}
    )
    assert "separate filepath" in error_message
    assert ModelCheckpoint(local_model, directory / f"{rank}.pt").step({"val_loss": rank})
    assert torch.equal(torch.load(directory / f"{rank}.pt")["bias"], local_model.bias)


def check_synchronized_statistics(rank):
    torch.manual_seed(0)
    x = torch.randn(7, 3, 2, dtype=torch.float64, requires_grad=True)
    factors = torch.randn_like(x)
    rows = [slice(2), slice(2, None)][rank]
    unsynchronized = torch_side.BatchNormalization(3, 0.5).double()
    synchronized_layer = torch_side.BatchNormalization(3, 0.5, synchronized=True).double()
    outputs = unsynchronized(x), synchronized_layer(x[rows])
    [expected] = torch.autograd.grad(outputs[0], x, factors)
    [gradient] = torch.autograd.grad(outputs[1], x, factors[rows])
    torch.testing.assert_close((outputs[1], gradient[rows]), (outputs[0][rows], expected[rows]))
    torch.testing.assert_close(synchronized_layer.state_dict(), unsynchronized.state_dict())


def check_delayed_rank(rank):
    rank_messages.WARNING_DELAY = 0.1
    with EarlyStopping() as stopper:
        time.sleep(1.5 * (rank == 0))
        stopper.step({"val_loss": 0.5} if rank == 0 else None)
    assert stopper.outcome.best_value == 0.5


def main(rank, address, directory):
    dist.init_process_group("gloo", address, rank=rank, world_size=2)
    results = {
        "ddp": train(nn.parallel.DistributedDataParallel, rank, directory),
        "sharded": train(fully_shard, rank, directory) if CAN_SHARD else None,
    }
    check_clipping()
    if CAN_SHARD:
        check_adam_under_fully_shard()
    check_module_wrapped_after_construction()
    check_checkpoint_exists_on_every_rank(rank, directory)
    check_independent_models(rank, directory)
    check_synchronized_statistics(rank)
    check_delayed_rank(rank)
    with EarlyStopping() as stopper:
        stopper.step({"val_loss": 0.25} if rank == 0 else None)
    results["one validates"] = stopper.outcome.best_value
    with EarlyStopping() as stopper:
        results["out of step"] = get_error_message(
            lambda: stopper.step({"val_loss": 1}, epoch=1 + rank)
        )
    if rank == 0:
        with (
            EarlyStopping(distributed=False) as local_stopper,
            EarlyStopping(timeout=1) as waiting_stopper,
        ):
            results["alone"] = get_error_message(local_stopper.step, {"val_loss": 1})
            results["timed out"] = get_error_message(waiting_stopper.step, {"val_loss": 1})
    dist.barrier()
    (directory / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
