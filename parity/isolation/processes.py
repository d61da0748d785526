"""Read the process tree from Linux's /proc."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path


def get_ancestry(thread_id: int) -> tuple[int, ...]:
    """Return the process ID of `thread_id` and its ancestors, up to a child of this process.

    The result is empty if `thread_id` does not belong to a descendant of this process.
    """
    ancestry = []
    with suppress(OSError):
        process_id = _read_status_field(thread_id, "Tgid")
        while process_id > 1 and process_id != os.getpid():
            ancestry.append(process_id)
            process_id = _read_status_field(process_id, "PPid")
        if process_id == os.getpid():
            return tuple(ancestry)
    return ()


def list_descendants() -> list[int]:
    """Return the IDs of this process's descendants. Without /proc, the result is empty."""
    children = defaultdict(list)
    for directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            process_id = int(directory.name)
            children[_read_status_field(process_id, "PPid")].append(process_id)
    descendants = children[os.getpid()]
    for process_id in descendants:
        descendants += children.pop(process_id, [])
    return descendants


def _read_status_field(thread_id: int, name: str) -> int:
    status = Path(f"/proc/{thread_id}/status").read_bytes()
    return int(status.partition(f"\n{name}:".encode())[2].split()[0])
