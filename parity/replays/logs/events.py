"""Parse TensorBoard event files directly, because importing TensorBoard is slower than a replay.

A file is a series of records, each a length, a protocol buffer and their checksums. The field
numbers are those of TensorBoard's `event.proto`, `summary.proto` and `tensor.proto`.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from parity.core.errors import InputError
from parity.replays.logs.log_table import LogTable, build_columns
from parity.stopping.phases import find_phase

_FORMAT = "TensorBoard events"
_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_EVENT_STEP = 2
_EVENT_SUMMARY = 5
_SUMMARY_VALUE = 1
_VALUE_TAG = 1
_VALUE_SIMPLE = 2
_VALUE_TENSOR = 8
_TENSOR_DTYPE = 1
_TENSOR_CONTENT = 4
_SCALAR_TYPES = {1: (struct.Struct("<f"), 5), 2: (struct.Struct("<d"), 6)}
"""Maps a tensor dtype to its struct format and the field used if `tensor_content` is absent."""


class Scalar(NamedTuple):
    step: int
    tag: str
    value: float


def looks_like_events(content: bytes) -> bool:
    return b"brain.Event:" in content[:64]


def read_scalars(content: bytes) -> Iterator[Scalar]:
    try:
        for record in _read_records(content):
            event = dict(_parse_fields(record))
            for number, value in _parse_fields(event.get(_EVENT_SUMMARY, b"")):
                fields = dict(_parse_fields(value)) if number == _SUMMARY_VALUE else {}
                scalar = _decode_scalar(fields)
                if scalar is not None:
                    yield Scalar(event.get(_EVENT_STEP, 0), fields[_VALUE_TAG].decode(), scalar)
    except (struct.error, LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"The event file is corrupt: {error}. Pass an intact copy.") from error


def build_table(writers: list[tuple[str, list[Scalar]]]) -> LogTable:
    """Merge one run's `writers`, each a phase (or "") and its scalars, into a table."""
    tags = {scalar.tag for _, scalars in writers for scalar in scalars}
    has_phase_tags = any(find_phase(tag) for tag in tags if not tag.startswith("evaluation_"))
    first_phase = writers[0][0]
    if "epoch_loss" in tags and (first_phase or not has_phase_tags):
        return _build_keras_table(writers)
    all_rows: list[dict[str, float | None]] = []
    for phase, scalars in writers:
        all_rows += group_rows(_add_phase_prefix(scalar, phase) for scalar in scalars)
    return LogTable(_FORMAT, build_columns(all_rows))


def _build_keras_table(writers: list[tuple[str, list[Scalar]]]) -> LogTable:
    """Return a table of the Keras `epoch_*` scalars in `writers`, whose step is the epoch index."""
    by_fit_and_epoch: dict[tuple[int, int], dict[str, float | None]] = {}
    for phase, scalars in writers:
        is_val = phase == "val" or any(scalar.tag.startswith("evaluation_") for scalar in scalars)
        prefix = "val_" if is_val else ""
        latest: dict[str, tuple[int, int]] = {}
        for epoch, tag, value in scalars:
            if not tag.startswith("epoch_"):
                continue
            fit, previous_epoch = latest.get(tag, (0, -1))
            if epoch <= previous_epoch:
                fit += 1
            latest[tag] = fit, epoch
            row = by_fit_and_epoch.setdefault((fit, epoch), {"epoch": epoch})
            row[prefix + tag.removeprefix("epoch_")] = value
    sorted_rows = (by_fit_and_epoch[key] for key in sorted(by_fit_and_epoch))
    return LogTable(_FORMAT, build_columns(sorted_rows), first_epoch=0)


def _add_phase_prefix(scalar: Scalar, phase: str) -> Scalar:
    is_renamed = phase in ("val", "test") and not find_phase(scalar.tag)
    return scalar._replace(tag=f"{phase}_{scalar.tag}") if is_renamed else scalar


def group_rows(scalars: Iterable[Scalar]) -> Iterator[dict[str, float | None]]:
    """Group `scalars` into rows in write order, since tags may use different step counters."""
    row: dict[str, float | None] = {}
    for step, tag, value in scalars:
        if row and (step != row["step"] or tag in row):
            yield row
            row = {}
        row["step"] = step
        row[tag] = value
    yield row


def _read_records(content: bytes) -> Iterator[bytes]:
    from google_crc32c import value as crc32c

    offset = 0

    def verify_checksum(data: bytes, checksum_offset: int) -> bool:
        crc = crc32c(data)
        masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF  # As TFRecord stores it.
        return bool(masked == _CHECKSUM.unpack_from(content, checksum_offset)[0])

    while offset + _HEADER.size <= len(content):
        start = offset + _HEADER.size
        end = start + _HEADER.unpack_from(content, offset)[0]
        if end + _CHECKSUM.size > len(content):
            if verify_checksum(content[offset : start - _CHECKSUM.size], start - _CHECKSUM.size):
                return  # Skip the partial record of a killed process, as TensorBoard does.
            raise ValueError(f"invalid record length at offset {offset}")
        record = content[start:end]
        if not verify_checksum(record, end):
            raise ValueError(f"checksum mismatch at offset {offset}")
        yield record
        offset = end + _CHECKSUM.size


def _parse_fields(message: bytes) -> list[tuple[int, Any]]:
    """Return the (field number, integer or bytes) pairs of `message`. Keys must be one byte."""
    fields: list[tuple[int, Any]] = []
    offset = 0
    size = len(message)
    while offset < size:
        key = message[offset]  # The field's number, and three bits for its wire type.
        offset += 1
        if key & 1:  # A fixed32 or fixed64 field.
            length = 4 if key & 4 else 8
        else:  # A varint follows, with 7 bits a byte. It is the value itself, or a length.
            length = 0
            shift = 0
            while message[offset] & 0x80:
                length |= (message[offset] & 0x7F) << shift
                shift += 7
                offset += 1
            length |= message[offset] << shift
            offset += 1
            if not key & 2:
                fields.append((key >> 3, length))
                continue
        fields.append((key >> 3, message[offset : offset + length]))
        offset += length
    return fields


def _decode_scalar(fields: dict[int, Any]) -> float | None:
    if _VALUE_SIMPLE in fields:
        tensor = {_TENSOR_DTYPE: 1, _TENSOR_CONTENT: fields[_VALUE_SIMPLE]}
    else:
        tensor = dict(_parse_fields(fields.get(_VALUE_TENSOR, b"")))
    if tensor.get(_TENSOR_DTYPE) not in _SCALAR_TYPES:
        return None
    layout, field = _SCALAR_TYPES[tensor[_TENSOR_DTYPE]]
    content = tensor.get(_TENSOR_CONTENT) or tensor.get(field, b"")
    return layout.unpack(content)[0] if len(content) == layout.size else None
