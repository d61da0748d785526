"""Encode and decode records that contain NumPy arrays as MessagePack."""

from typing import Any, TypeVar

import msgspec
import numpy as np

from parity.core.arrays import Array

Target = TypeVar("Target")


def to_fields(array: Array) -> list[Any]:
    return [array.dtype.str, array.shape, array.tobytes()]


def from_fields(kind: Any, fields: Any) -> Array:
    dtype, shape, content = fields
    return np.frombuffer(content, dtype).reshape(shape)


def convert_record(value: Any, target: type[Target]) -> Target:
    """Convert `value` to `target`, a stored or in-memory class with the same field names."""
    return msgspec.convert(value, target, from_attributes=True, dec_hook=lambda kind, array: array)


def encode(content: Any) -> bytes:
    """Encode `content`. An array that occurs repeatedly is stored once, and referenced by index."""
    indices: dict[int, int] = {}
    arrays: list[Array] = []

    def get_index(array: Array) -> int:
        if id(array) not in indices:
            indices[id(array)] = len(arrays)
            arrays.append(array)
        return indices[id(array)]

    encoded = msgspec.Raw(msgspec.msgpack.encode(content, enc_hook=get_index))
    return msgspec.msgpack.encode([encoded, arrays], enc_hook=to_fields)


def decode(body: bytes, target: type[Target]) -> Target:
    content, arrays = msgspec.msgpack.decode(
        body, type=tuple[msgspec.Raw, list[Array]], dec_hook=from_fields
    )
    return msgspec.msgpack.decode(content, type=target, dec_hook=lambda kind, index: arrays[index])
