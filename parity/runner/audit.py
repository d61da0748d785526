"""Dispatch Python's audit events from a single hook, since each hook slows down every event."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

_handlers: dict[str, Callable[..., None]] = {}


def add_audit_handlers(handlers: Mapping[str, Callable[..., None]]) -> None:
    """Register `handlers`, which maps audit event names to functions of the event's arguments."""
    if not _handlers:
        sys.addaudithook(_dispatch_event)
    _handlers.update(handlers)


def _dispatch_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _handlers:
        _handlers[event](*arguments)
