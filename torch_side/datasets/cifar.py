"""What CIFAR-10 and CIFAR-100 share: pickled batches of 32x32 color images, in a tar archive."""

import os
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from parity.core.files import FilePath
from torch_side.datasets.arrays import Split, pair_arrays
from torch_side.datasets.cache import fetch_dataset_file, find_cached, translate_read_errors
from torch_side.datasets.pickles import parse_pickle


@dataclass(frozen=True)
class CifarArchive:
    """An archive named `remote_name`, whose `directory` holds the files `batch_names`."""

    remote_name: str
    checksum: str
    directory: str
    batch_names: tuple[str, ...]

    def load_batches(self, label_key: str, cache_dir: FilePath | None) -> list[Split]:
        """Return each batch's images, with channels last, and its `label_key` as a column."""
        path = self._fetch_source(cache_dir)
        with translate_read_errors(path):
            batches = {
                name: _parse_batch(content, label_key) for name, content in self._read_files(path)
            }
            if missing_names := [name for name in self.batch_names if name not in batches]:
                raise ValueError(f"it has no file {missing_names[0]}")
        return [batches[name] for name in self.batch_names]

    def _fetch_source(self, cache_dir: FilePath | None) -> Path:
        """Return the extracted directory or else the archive, in Keras 3's or tf-keras's layout."""
        for name in (f"{self.directory}-target/{self.directory}", self.directory):
            path = find_cached(name, cache_dir)
            if path and all((path / batch_name).exists() for batch_name in self.batch_names):
                return path
        archive_name = f"{self.directory}-target_archive"
        return (
            find_cached(archive_name, cache_dir)
            or find_cached(f"{self.directory}.tar.gz", cache_dir)
            or fetch_dataset_file(archive_name, self.remote_name, self.checksum, cache_dir)
        )

    def _read_files(self, path: Path) -> Iterator[tuple[str, bytes]]:
        """Yield the name and content of each batch file in the directory or archive `path`."""
        if path.is_dir():
            yield from ((name, (path / name).read_bytes()) for name in self.batch_names)
            return
        with tarfile.open(path) as archive:
            for member in archive:
                name = Path(member.name).name
                if name in self.batch_names and (file := archive.extractfile(member)):
                    yield name, file.read()


def _parse_batch(content: bytes, label_key: str) -> Split:
    fields = {os.fsdecode(key): value for key, value in parse_pickle(content).items()}
    images = fields["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return pair_arrays(images, np.reshape(fields[label_key], (-1, 1)))
