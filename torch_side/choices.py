"""Validation of an argument that selects one of several options."""

from collections.abc import Collection

from parity.core.errors import InputError


def validate_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `InputError` unless `value`, the argument `name`, is one of `choices`."""
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
