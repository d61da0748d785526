"""Extraction of tar and zip archives that writes only regular files, inside one directory."""

import shutil
import tarfile
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO


def extract_archive(path: Path, output_directory: Path) -> None:
    """Extract the archive at `path` into `output_directory`.

    A link to a file in the archive becomes a copy. Other links, special files and members outside
    `output_directory` are skipped with a warning. So is a `path` that is not an archive.
    """
    with path.open("rb") as file:
        has_zip_signature = file.read(2) == b"PK"  # `is_zipfile` misses a truncated archive.
    if tarfile.is_tarfile(path):
        members = _iterate_tar_members(path)
    elif has_zip_signature or zipfile.is_zipfile(path):
        members = _iterate_zip_members(path)
    else:
        warnings.warn(f"{path} is not a tar or zip archive, and was not extracted.", stacklevel=3)
        return
    root = output_directory.resolve()
    root.mkdir(parents=True, exist_ok=True)
    for name, is_directory, content in members:
        target = (root / name).resolve()
        if not target.is_relative_to(root) or not (is_directory or content):
            warnings.warn(f"Skipped the unsafe member {name!r} of {path}.", stacklevel=3)
        elif content is None:
            target.mkdir(parents=True, exist_ok=True)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            with content, target.open("wb") as output_file:
                shutil.copyfileobj(content, output_file)


def _iterate_tar_members(path: Path) -> Iterator[tuple[str, bool, IO[bytes] | None]]:
    """Yield each member's name, whether it is a directory, and its content if it has any."""
    with tarfile.open(path) as archive:
        for member in archive:
            try:
                content = archive.extractfile(member)
            except (KeyError, RecursionError):  # A link to a missing member, or a cycle.
                content = None
            yield member.name, member.isdir(), content


def _iterate_zip_members(path: Path) -> Iterator[tuple[str, bool, IO[bytes] | None]]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            content = None if member.is_dir() else archive.open(member)
            yield member.filename, member.is_dir(), content
