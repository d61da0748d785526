"""Exchange messages between ranks through the process group's key-value store.

A collective is unsafe: if one rank skipped it, the other ranks' call would be paired with that
rank's next gradient all-reduce, causing a hang or corrupt gradients. The store works with every
backend, and shows which ranks are missing.
"""

import json
import logging
import os
import time
import zlib
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from parity.core.errors import ParityError

WARNING_DELAY = 30.0
_MAX_POLL_INTERVAL = 0.05


class RanksOutOfStepError(ParityError, RuntimeError):
    """Raised when a rank misses a `step` call, or reports a different monitor or epoch."""


def exchange(
    message: Any, group: "ProcessGroup | None", members: list[int], timeout: float
) -> dict[int, Any]:
    """Send `message` to all `members`, and return the messages of all `members` by rank."""
    group = group or dist.group.WORLD
    assert group is not None
    # `ProcessGroup.get_group_store` came only with torch 2.9.
    store = dist.distributed_c10d._get_process_group_store(group)
    rank = group.rank()
    # torchrun's store outlives a restart of the workers.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    prefix = f"stop-parity/{restarts}/{zlib.crc32(repr(members).encode())}"
    sequence = store.add(f"{prefix}/exchanges of {rank}", 1)
    keys = {member: f"{prefix}/{sequence}/{member}" for member in members}
    store.set(keys[rank], json.dumps(message))
    _wait_for_keys(store, keys, timeout)
    messages = {member: json.loads(store.get(key)) for member, key in keys.items()}

    # The first rank may host the store, so it must not return, and exit, before all have read.
    ack_keys = {member: f"{key}/read" for member, key in keys.items()}
    store.set(ack_keys[rank], "")
    if rank == members[0]:
        _wait_for_keys(store, ack_keys, timeout)
        for key in (*keys.values(), *ack_keys.values()):
            store.delete_key(key)
    return messages


def _wait_for_keys(store: Any, keys: dict[int, str], timeout: float) -> None:
    """Poll `store` for `keys` until `timeout`, since `store.wait` errors differ by store type."""
    start = time.monotonic()
    has_warned = False
    while not store.check(list(keys.values())):
        elapsed = time.monotonic() - start
        should_warn = elapsed > WARNING_DELAY and not has_warned
        if elapsed > timeout or should_warn:
            missing = [rank for rank, key in keys.items() if not store.check([key])]
            message = (
                f"Ranks {missing} have not called step() after {elapsed:.0f} s. Call it on every "
                "rank, with None on a rank that does not validate. If they are only slow, pass a "
                "larger timeout. To use only this rank's values, pass distributed=False."
            )
            if missing and elapsed > timeout:
                raise RanksOutOfStepError(message)
            logging.getLogger(__name__).warning(message)
            has_warned = True
        time.sleep(min(elapsed / 8 + 1e-4, _MAX_POLL_INTERVAL))
