import json
import os
import socket
import subprocess
import sys

import pytest

from tests.torch_side.distributed_job import CAN_SHARD

ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@pytest.mark.parametrize("store", ["tcp", "file"])
def test_two_gloo_ranks_agree_and_report_errors(tmp_path, store):
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        port = probe_socket.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}" if store == "tcp" else f"file://{tmp_path}/store"
    command = [sys.executable, "-m", "tests.torch_side.distributed_job"]
    processes = [
        subprocess.Popen([*command, str(rank), address, tmp_path], env=ENVIRONMENT)
        for rank in (0, 1)
    ]
    try:
        assert [process.wait(180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))

    for kind in ("ddp", "sharded") if CAN_SHARD else ("ddp",):
        outcome = first[kind]["outcome"]
        assert outcome == second[kind]["outcome"]
        assert (outcome["stop_epoch"], outcome["kept_epoch"], outcome["best_value"]) == (
            5,
            3,
            pytest.approx(3.0),
        )
        assert first[kind]["final"] == first[kind]["best"] == first[kind]["file"]
        assert first[kind]["local state"] is None
    assert first["ddp"]["final"] == second["ddp"]["final"]
    assert first["ddp"]["other state"] is None
    if CAN_SHARD:
        # Sharding leaves each rank its own buffers, during training too.
        assert second["sharded"]["final"] == second["sharded"]["best"]
        assert first["sharded"]["final"]["0.weight"] == second["sharded"]["final"]["0.weight"]
        assert "shards of rank 1 of 2" in first["sharded"]["other state"]

    assert first["one validates"] == second["one validates"] == 0.25
    assert "rank 1 val_loss of epoch 2" in first["out of step"]
    assert first["alone"] is None
    assert "Ranks [1] have not called step()" in first["timed out"]


def test_lightning_restores_in_two_processes():
    command = [sys.executable, "-m", "tests.torch_side.lightning_job"]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
