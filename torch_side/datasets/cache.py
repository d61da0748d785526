"""Keras's download cache."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit
from urllib.request import urlopen

from parity.core.errors import InputError
from parity.core.files import FilePath, atomic_write
from torch_side.datasets.archives import extract_archive

BASE_URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"

_TIMEOUT_SECONDS = 60
_CHUNK_SIZE = 2**20


def get_file(
    fname: FilePath | None = None,
    origin: str | None = None,
    untar: bool = False,
    md5_hash: str | None = None,
    file_hash: str | None = None,
    cache_subdir: FilePath = "datasets",
    hash_algorithm: str = "auto",
    extract: bool = False,
    archive_format: str | list[str] | None = "auto",
    cache_dir: FilePath | None = None,
    force_download: bool = False,
) -> str:
    """Download `origin` unless it is cached, as Keras 3's `keras.utils.get_file` does.

    Args:
        fname: the file's name in the cache. The default is the last segment of `origin`.
        origin: the URL.
        untar: the same as `extract`.
        md5_hash: the former name of `file_hash`.
        file_hash: the file's SHA-256 or MD5 digest. A cached file with another one is replaced.
        cache_subdir: the file's directory, relative to `cache_dir`.
        hash_algorithm: ignored, because the length of `file_hash` identifies the algorithm.
        extract: whether to extract the file, a tar or zip archive, on every call.
        archive_format: ignored, because the content identifies the format. `None` disables
            the extraction.
        cache_dir: the cache's root. The default is `$KERAS_HOME` or `~/.keras`.
        force_download: whether to replace a cached file.

    Returns:
        The path of the file, or that of the directory into which it was extracted.
    """
    if origin is None:
        raise InputError("origin is None. Pass the URL of the file.")
    name = os.fspath(fname or urlsplit(origin).path.rpartition("/")[2])
    if name in ("", "..") or name != Path(name).name:
        raise InputError(f"{name!r} is not a file name. Pass one as fname, and use cache_dir.")
    directory = _list_cache_roots(cache_dir)[0] / cache_subdir
    path = result = directory / name
    if (extract or untar) and fname and "." in name:
        result = directory / f"{name.partition('.')[0]}_extracted"
    elif extract or untar:
        path = directory / f"{name}_archive"
    checksum = file_hash or md5_hash
    if force_download or not path.exists() or not _matches_checksum(path, checksum):
        _download_file(origin, path, checksum)
    if untar or (extract and archive_format):
        with translate_read_errors(path):
            extract_archive(path, result)
    return str(result)


def find_cached(relative_path: FilePath, cache_dir: FilePath | None) -> Path | None:
    """Return the existing file or directory at `relative_path` in the dataset cache, if any."""
    paths = (root / "datasets" / relative_path for root in _list_cache_roots(cache_dir))
    return next(filter(Path.exists, paths), None)


def fetch_dataset_file(
    relative_path: FilePath, remote_name: str, checksum: str, cache_dir: FilePath | None = None
) -> Path:
    """Return the cached `relative_path`. If it is missing, download and verify `remote_name`."""
    path = find_cached(relative_path, cache_dir)
    if path is None:
        path = _list_cache_roots(cache_dir)[0] / "datasets" / relative_path
        _download_file(BASE_URL + remote_name, path, checksum)
    return path


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Raise any error of the block, which parses the cached `path`, as an `InputError`."""
    try:
        yield
    except Exception as error:  # The parsers raise a dozen unrelated types for a damaged file.
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.filename):
            raise
        raise InputError(
            f"Cannot read {path}: {str(error).rstrip('.')} ({type(error).__name__}). "
            "Delete it, and the next call downloads it again."
        ) from error


def _list_cache_roots(cache_dir: FilePath | None) -> list[Path]:
    """Return Keras 3's cache root, and then that of tf-keras, which ignores `KERAS_HOME`."""
    roots = [cache_dir] if cache_dir else [os.environ.get("KERAS_HOME"), "~/.keras"]
    return [Path(root).expanduser() for root in roots if root]


def _download_file(url: str, path: Path, checksum: str | None) -> None:
    """Write the content of `url` to `path` atomically, if it is complete and matches `checksum`."""
    print(f"Downloading data from {url}")
    with atomic_write(path) as file:
        try:
            _copy_response(url, file)
            file.flush()
            if not _matches_checksum(Path(file.name), checksum):
                raise ValueError(f"its checksum is not {checksum}")
        except (OSError, HTTPException, ValueError) as error:
            raise InputError(
                f"Cannot download {url}: {error}. Try again, or copy the file to {path}."
            ) from error


def _copy_response(url: str, file: BinaryIO) -> None:
    with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
        file.writelines(iter(partial(response.read, _CHUNK_SIZE), b""))
        expected_size = int(response.headers.get("Content-Length", 0))
    if file.tell() < expected_size:
        raise ValueError(f"the response ended after {file.tell()} of {expected_size} bytes")


def _matches_checksum(path: Path, checksum: str | None) -> bool:
    if checksum is None:
        return True
    digest = hashlib.new("sha256" if len(checksum) == 64 else "md5", usedforsecurity=False)
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_SIZE):
            digest.update(chunk)
    return digest.hexdigest() == checksum.lower()
