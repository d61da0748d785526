"""Read and write recordings: a header line with the version and checksum, then MessagePack."""

import hashlib
import re
from typing import Any, NoReturn

import msgspec

from parity.core.errors import InputError
from parity.core.files import FilePath, atomic_write
from parity.core.formats import FileFormat, check_format_version
from parity.protocol.workload import FitOptions, Workload
from parity.recording import arrays, schema, version_1
from parity.recording.playback import Playback
from parity.recording.recorder import compute_data_digest

FILE = FileFormat(
    "port recording", version=3, max_bytes=4_000_000_000, made_by="parity.record_port"
)
_HEADER = re.compile(rb"stop-parity port recording, format (\d+), sha256 ([0-9a-f]{64})\n")


def write(recording: schema.Recording, path: FilePath, overwrite: bool = True) -> None:
    body = arrays.encode(recording)
    if len(body) > FILE.max_bytes:
        raise InputError(f"{FILE.describe_size_limit(path)} Record fewer epochs.")
    checksum = hashlib.sha256(body).hexdigest()
    with atomic_write(path, overwrite=overwrite) as file:
        header = f"stop-parity port recording, format {FILE.version}, sha256 {checksum}\n"
        file.write(header.encode())
        file.write(body)


def read(
    path: FilePath, train: Any, validation: Any, sample_weight: Any
) -> Playback | version_1.Playback:
    version, body = _read_body(path)
    try:
        recorded = version_1.decode(body) if version == 1 else arrays.decode(body, schema.Recording)
    except (msgspec.DecodeError, RecursionError, IndexError) as error:
        raise FILE.create_corruption_error(path, error) from error
    if isinstance(recorded, version_1.Recording):
        options = FitOptions(recorded.batch_size, recorded.epochs)
    else:
        options = arrays.convert_record(recorded.options, FitOptions)
    workload = Workload(train, validation, options, reject_stream, sample_weight)
    if compute_data_digest(workload) != recorded.data:
        raise InputError(
            f"{path} was recorded on other data. Pass the same arrays, with the same dtypes, or "
            "record it again."
        )
    if isinstance(recorded, version_1.Recording):
        return version_1.Playback(recorded, workload)
    return Playback(recorded, workload, version)


def reject_stream(name: str, data: Any) -> NoReturn:
    raise InputError(
        f"A recording does not hold the data, so {name} must be arrays that can be passed again, "
        f"not a {type(data).__name__}. Pass some of its samples as (x, y)."
    )


def _read_body(path: FilePath) -> tuple[int, bytes]:
    with FILE.open(path) as file:
        header = _HEADER.fullmatch(file.readline(200))
        if not header:
            raise FILE.create_corruption_error(path, "its first line is not the header")
        version = int(header[1])
        check_format_version(path, version, FILE.version)
        body = file.read()
    if hashlib.sha256(body).hexdigest() != header[2].decode():
        raise FILE.create_corruption_error(path, "its checksum does not match")
    return version, body
