"""Convert the sandbox journals to the report's list of blocked operations."""

from collections.abc import Iterator, Sequence

from parity.checks.scripts.report import BlockedOperation
from parity.checks.scripts.workers import Worker
from parity.isolation.journal import Denial, Launch, Protection


def list_blocked_operations(workers: Sequence[Worker]) -> list[BlockedOperation]:
    """Return the blocked operations of `workers`, one per resource and line (or else target)."""
    operations = [operation for worker in workers for operation in _read_operations(worker)]
    located = {operation.description for operation in operations if operation.line}
    distinct: dict[object, BlockedOperation] = {}
    for operation in operations:
        if operation.line or operation.description not in located:
            key = operation.file, operation.resource, operation.line or operation.target
            distinct.setdefault(key, operation)
    return list(distinct.values())


def describe_missing_protection(protections: Sequence[Protection]) -> list[str]:
    """Return a note if the kernel could not confine a script's native libraries."""
    if all(protection.restricts_writes for protection in protections):
        return []
    return [
        "This kernel cannot restrict writes, so the scripts could start no program, and native "
        "libraries wrote to a copy of the current directory."
    ]


def _read_operations(worker: Worker) -> Iterator[BlockedOperation]:
    launches = {launch.process_id: launch for launch in worker.journal.read(Launch)}
    for denial in worker.journal.read(Denial):
        sources = (launches[pid] for pid in denial.process_ids if pid in launches)
        source = next(sources, denial)
        file = source.file or worker.script.path
        yield BlockedOperation(denial.resource, denial.target, file, source.line)
