"""Version checks, size limits and errors common to all stored formats."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from parity.core.errors import InputError
from parity.core.files import FilePath


def check_format_version(source: object, version: int, newest: int) -> None:
    if version > newest:
        raise InputError(
            f"{source} has format version {version}, and this release reads up to {newest}. "
            "Upgrade stop-parity."
        )


@dataclass(frozen=True)
class FileFormat:
    name: str
    version: int
    """The format version that this release writes. All earlier versions are readable."""
    max_bytes: int
    made_by: str

    @contextmanager
    def open(self, path: FilePath) -> Iterator[BinaryIO]:
        try:
            if Path(path).stat().st_size > self.max_bytes:
                raise InputError(self.describe_size_limit(path))
            with Path(path).open("rb") as file:
                yield file
        except OSError as error:
            raise InputError(
                f"Cannot read {path}: {error.strerror}. Run {self.made_by} to create a {self.name}."
            ) from error

    def describe_size_limit(self, path: FilePath) -> str:
        return f"{path} is over {self.max_bytes // 10**6:,} MB, the limit for a {self.name}."

    def create_corruption_error(self, path: FilePath, reason: object) -> InputError:
        return InputError(
            f"{path} is damaged or is not a {self.name} ({reason}). Restore it from version "
            f"control, or run {self.made_by} again."
        )
