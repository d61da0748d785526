"""Decision points at which the values so far cannot distinguish two pairings."""

from collections.abc import Mapping
from typing import TypeVar

Option = TypeVar("Option")


class Choices:
    """The choices made in one forward pass, as a mapping from choice name to option key."""

    def __init__(self, requested: Mapping[str, str]) -> None:
        self._requested = requested
        self._reserved = set(requested.values())
        self.selected: dict[str, str] = {}
        self.alternatives: dict[str, list[str]] = {}
        """The option keys of each choice that had several, in execution order."""

    def select(self, name: str, options: Mapping[str, Option]) -> Option:
        """Return the requested entry of `options` for the choice `name`, or the first entry."""
        first = next(iter(options))
        key = self._requested.get(name, first)
        if key not in options:
            # An earlier choice consumed it. Selecting an unrequested option swaps the two.
            key = next((other for other in options if other not in self._reserved), first)
        self.selected[name] = key
        if len(options) > 1:
            self.alternatives[name] = list(options)
        return options[key]
