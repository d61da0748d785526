"""The header of each callback's `state_dict()`: its class, format version and arguments."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from parity.core.errors import InputError
from parity.core.formats import check_format_version

FORMAT_VERSION = 2


def pack(kind: str, arguments: Mapping[str, Any], **content: Any) -> dict[str, Any]:
    return {"kind": kind, "format_version": FORMAT_VERSION, "arguments": dict(arguments), **content}


@contextmanager
def validate_state(
    kind: str, arguments: Mapping[str, Any], saved: Mapping[str, Any]
) -> Iterator[None]:
    """Raise `InputError` if `saved` is corrupt, too new, or has other `kind` or `arguments`."""
    if not isinstance(saved, Mapping) or saved.get("kind") != kind:
        raise InputError(f"saved['kind'] is not {kind!r}. Pass the result of {kind}.state_dict().")
    try:
        check_format_version("This state", saved["format_version"], FORMAT_VERSION)
        changes = [
            f"{name}={saved['arguments'][name]!r} (now {value!r})"
            for name, value in arguments.items()
            if saved["arguments"][name] != value
        ]
        if changes:
            raise InputError(
                f"This state was saved with {', '.join(changes)}. Resume with the same settings, "
                "or start without the state."
            )
        yield
    except (KeyError, TypeError) as error:
        raise InputError(
            f"This {kind} state is damaged ({error!r}). Load an earlier checkpoint."
        ) from error
