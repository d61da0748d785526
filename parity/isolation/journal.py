"""An append-only log of sandbox events, written by all processes of one script."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, TypeVar, get_args

Resource = Literal["network", "file", "program", "process"]


@dataclass(frozen=True)
class Denial:
    resource: Resource
    target: str
    """The address, path, command or process ID that the operation accessed."""
    file: str | None = None
    line: int | None = None
    process_ids: tuple[int, ...] = ()
    """The IDs of the calling process and its ancestors, for a denial by the kernel."""


@dataclass(frozen=True)
class Launch:
    """A program that the script started."""

    process_id: int
    command: str
    file: str | None
    line: int | None


@dataclass(frozen=True)
class Dependency:
    """Records that the script requires the blocked operation at `file` and `line`."""

    file: str | None
    line: int | None


@dataclass(frozen=True)
class OverlayFailure:
    """Records that an operation failed, possibly because of the `MountOverlay`."""


@dataclass(frozen=True)
class ProgramFailure:
    """Records that a program exited with an error status, possibly because of the overlay."""


@dataclass(frozen=True)
class Protection:
    """The isolation mechanisms that the kernel provides for one script."""

    has_mount_overlay: bool
    restricts_writes: bool
    intercepts_syscalls: bool


Event = Denial | Launch | Dependency | OverlayFailure | ProgramFailure | Protection
_EventType = TypeVar("_EventType", bound=Event)
_EVENT_TYPES = {event_type.__name__: event_type for event_type in get_args(Event)}


class Journal:
    """An event log file. Each event is one line of JSON, written in one atomic append."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._offset = 0
        self._events: dict[Event, None] = {}

    def append(self, event: Event) -> None:
        if event not in self.read(type(event)):
            line = json.dumps([type(event).__name__, asdict(event)])
            os.write(self._descriptor, f"{line}\n".encode())

    def read(self, event_type: type[_EventType]) -> list[_EventType]:
        """Return the distinct events of `event_type` from all processes, oldest first."""
        offset = self._offset
        data = os.pread(self._descriptor, os.fstat(self._descriptor).st_size - offset, offset)
        complete_lines = data[: data.rfind(b"\n") + 1]
        for line in complete_lines.splitlines():
            type_name, fields = json.loads(line)
            values = (tuple(value) if type(value) is list else value for value in fields.values())
            self._events[_EVENT_TYPES[type_name](*values)] = None
        self._offset = offset + len(complete_lines)
        return [event for event in list(self._events) if isinstance(event, event_type)]

    def close(self) -> None:
        os.close(self._descriptor)
