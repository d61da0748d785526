"""The recording file: JSON with one epoch or case per line, for readable diffs."""

import json
from typing import Annotated, Any, Literal

import msgspec

from parity.core.errors import InputError
from parity.core.files import FilePath, atomic_write
from parity.core.formats import FileFormat, check_format_version
from parity.protocol.problem import Dtype
from parity.report.jsontext import encode_non_finite
from parity.stopping.settings import Settings

FORMAT = "stop-parity recording"
FILE = FileFormat("recording", version=1, max_bytes=100_000_000, made_by="`parity record`")

Number = float | Literal["nan", "inf", "-inf"]
EpochNumber = Annotated[int, msgspec.Meta(ge=1)]


class Epoch(msgspec.Struct, forbid_unknown_fields=True):
    logs: Annotated[dict[str, Number], msgspec.Meta(min_length=1)]
    weights: Annotated[list[Number], msgspec.Meta(min_length=1)]
    """The result of `compute_sketch` for the epoch's weights."""


class Case(msgspec.Struct, forbid_unknown_fields=True):
    settings: dict[str, str | bool | int | float | None]
    """The arguments that differ from Keras's defaults."""
    stop_epoch: EpochNumber
    stopped_early: bool
    best_epoch: EpochNumber | None
    best_value: Number | None
    kept_epoch: EpochNumber
    direct: bool

    def as_settings(self) -> Settings:
        arguments: dict[str, Any] = self.settings
        return Settings(**arguments)


class RecordedProblem(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    built_in: bool
    seed: int | None
    dtype: Dtype
    fingerprint: str
    epochs: list[Epoch]
    cases: Annotated[list[Case], msgspec.Meta(min_length=1)]

    def __post_init__(self) -> None:
        for case in self.cases:
            monitor = case.as_settings().monitor
            if max(case.stop_epoch, case.kept_epoch, case.best_epoch or 0) > len(self.epochs):
                raise ValueError(f"a case refers to an epoch after the last, {len(self.epochs)}")
            best = case.best_epoch and self.epochs[case.best_epoch - 1].logs.get(monitor)
            if str(case.best_value) != str(best):  # Compare strings, so that NaN equals NaN.
                raise ValueError(f"best_value is {case.best_value}, but best_epoch logged {best}")


class Header(msgspec.Struct):
    format: str
    format_version: int


class Recording(Header, forbid_unknown_fields=True):
    release: Annotated[str, msgspec.Meta(pattern=r"^(tf-)?keras-\d")]
    """The recorded Keras release, as a value of `like`."""
    versions: dict[str, str]
    problems: Annotated[list[RecordedProblem], msgspec.Meta(min_length=1)]

    def __post_init__(self) -> None:
        if len({problem.name for problem in self.problems}) < len(self.problems):
            raise ValueError("problems contains a duplicate name")


def write_recording(recording: Recording, path: FilePath, overwrite: bool = True) -> None:
    with atomic_write(path, overwrite=overwrite) as file:
        file.write(f"{_to_json(encode_non_finite(msgspec.to_builtins(recording)), 0)}\n".encode())


def read_recording(path: FilePath) -> Recording:
    with FILE.open(path) as file:
        content = file.read(FILE.max_bytes)
    try:
        # An editor may have changed the encoding.
        text = content.decode(json.detect_encoding(content))
        # Typed decoding rejects a corrupt file before it exhausts the memory.
        header = msgspec.json.decode(text, type=Header)
        if header.format != FORMAT:
            raise ValueError(f"format is {header.format!r}, expected {FORMAT!r}")
        check_format_version(path, header.format_version, FILE.version)
        return msgspec.json.decode(text, type=Recording)
    except InputError:
        raise
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise FILE.create_corruption_error(path, error) from error


def _to_json(value: Any, depth: int) -> str:
    """Serialize `value` as indented JSON, with each epoch and case (`depth` 4) on one line."""
    if depth == 4 or not isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, dict):
        items = [f"{json.dumps(key)}: {_to_json(item, depth + 1)}" for key, item in value.items()]
        opening, closing = "{", "}"
    else:
        items = [_to_json(item, depth + 1) for item in value]
        opening, closing = "[", "]"
    indent = "\n" + " " * depth
    body = ",".join(f"{indent} {item}" for item in items)
    return f"{opening}{body}{indent}{closing}"
