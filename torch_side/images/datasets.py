"""Map-style datasets with the order, split, resizing and labels of Keras's image iterators.

A sample is `(image, target)`, or `image` alone if there are no targets.
"""

import itertools
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import Dataset

from parity.core.errors import InputError
from parity.core.files import FilePath
from torch_side.choices import validate_choice
from torch_side.images.transforms import ImagePipeline, Pixels
from torch_side.preprocessing import img_to_array, load_img

_SUFFIXES = ("png", "jpg", "jpeg", "bmp", "ppm", "tif", "tiff")
_CLASS_MODES = ("categorical", "binary", "sparse")


class ImageArrays(Dataset[Any]):
    """The samples of `ImageDataGenerator.flow`."""

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike | None = None,
        *,
        transform: ImagePipeline,
        subset: str | None = None,
    ) -> None:
        x = np.asarray(x, np.float32)
        if x.ndim != 4:
            raise InputError(f"x must have 4 dimensions, not shape {x.shape}.")
        if y is not None and (row_count := len(np.asarray(y))) != len(x):
            raise InputError(f"x has {len(x)} rows, but y has {row_count}.")
        rows = transform.select_subset(len(x), subset)
        self.x = x[rows]
        self.y = None if y is None else np.asarray(y)[rows]
        self.transform = transform

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> Any:
        image = _to_tensor(self.transform(self.x[index].copy()))
        return image if self.y is None else (image, torch.tensor(self.y[index]))


class _ImageFiles(Dataset[Any]):
    """The base of the datasets that read files. A subclass sets the annotated attributes."""

    filenames: list[str]
    class_indices: dict[str, int]
    labels: Any

    def __init__(
        self,
        directory: FilePath,
        *,
        transform: ImagePipeline,
        target_size: Sequence[int] = (256, 256),
        color_mode: str = "rgb",
        class_mode: str | None = "categorical",
        interpolation: str = "nearest",
        keep_aspect_ratio: bool = False,
    ) -> None:
        if class_mode is not None:
            validate_choice("class_mode", class_mode, (*_CLASS_MODES, "input", "raw"))
        channel_counts = {"grayscale": 1, "rgb": 3, "rgba": 4}
        validate_choice("color_mode", color_mode, channel_counts)
        self.directory = directory
        self.transform = transform
        self.target_size = tuple(target_size)
        self.image_shape = (*target_size, channel_counts[color_mode])
        self.color_mode = color_mode
        self.class_mode = class_mode
        self.interpolation = interpolation
        self.keep_aspect_ratio = keep_aspect_ratio

    @property
    def filepaths(self) -> list[str]:
        return [str(Path(self.directory, name)) for name in self.filenames]

    def __len__(self) -> int:
        return len(self.filenames)

    def __getitem__(self, index: int) -> Any:
        path = Path(self.directory, self.filenames[index])
        options = self.color_mode, self.target_size, self.interpolation, self.keep_aspect_ratio
        image = _to_tensor(self.transform(img_to_array(load_img(path, *options))))
        match self.class_mode:
            case None:
                return image
            case "input":
                return image, image
            case "raw":
                return image, torch.tensor(self.labels[index])
            case "categorical":
                target = torch.zeros(len(self.class_indices))
                target[self.labels[index]] = 1
                return image, target
        return image, torch.tensor(float(self.labels[index]))


class ImageDirectory(_ImageFiles):
    """The samples of `flow_from_directory`, whose arguments `options` are, without the batching."""

    def __init__(
        self,
        directory: FilePath,
        *,
        classes: Sequence[str] | None = None,
        subset: str | None = None,
        follow_links: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(directory, **options)
        classes = classes or sorted(item.name for item in os.scandir(directory) if item.is_dir())
        self.class_indices = _index_classes(classes)
        self.filenames = []
        labels = []
        for name, label in self.class_indices.items():
            paths = _list_images(Path(directory, name), follow_links)
            paths = paths[self.transform.select_subset(len(paths), subset)]
            self.filenames += [os.path.relpath(path, directory) for path in paths]
            labels += [label] * len(paths)
        self.labels = np.array(labels, np.int32)


class ImageTable(_ImageFiles):
    """The samples of `flow_from_dataframe`, whose arguments `options` are, without the batching."""

    def __init__(
        self,
        dataframe: Any,
        directory: FilePath | None = None,
        *,
        x_col: str = "filename",
        y_col: str | list[str] | None = "class",
        classes: Sequence[str] | None = None,
        subset: str | None = None,
        validate_filenames: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(directory or "", **options)
        if validate_filenames:
            is_valid = [self._is_image_file(name) for name in dataframe[x_col]]
            if invalid_count := is_valid.count(False):
                message = f"Ignoring {invalid_count} invalid filenames in x_col={x_col!r}."
                warnings.warn(message, stacklevel=2)
            dataframe = dataframe[is_valid]
        names = dataframe[x_col].tolist()
        labels: Any = dataframe[y_col].to_numpy() if self.class_mode == "raw" else []
        if self.class_mode in _CLASS_MODES:
            cells = dataframe[y_col].tolist()
            found = {name for cell in cells for name in _list_classes(cell)}
            self.class_indices = _index_classes(classes or sorted(found))
            labels = [self._encode_classes(cell) for cell in cells]
            is_known = [label is not None or not classes for label in labels]
            names = list(itertools.compress(names, is_known))
            labels = [[] if item is None else item for item in itertools.compress(labels, is_known)]
        rows = self.transform.select_subset(len(names), subset)
        self.filenames, self.labels = names[rows], labels[rows]

    def _is_image_file(self, name: str) -> bool:
        return name.lower().endswith(_SUFFIXES) and Path(self.directory, name).is_file()

    def _encode_classes(self, cell: str | Sequence[str]) -> int | list[int] | None:
        """Return the index or the indices of the known classes in `cell`, or `None` for none."""
        if isinstance(cell, str):
            return self.class_indices.get(cell)
        return [self.class_indices[name] for name in cell if name in self.class_indices] or None


def _list_classes(cell: object) -> Sequence[str]:
    if not isinstance(cell, str | list | tuple):
        raise InputError(f"y_col must hold strings or lists of strings, not {cell!r}.")
    return [cell] if isinstance(cell, str) else cell


def _index_classes(names: Iterable[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(dict.fromkeys(names))}


def _list_images(directory: Path, follow_links: bool) -> list[Path]:
    return [
        Path(parent, name)
        for parent, _, names in sorted(os.walk(directory, followlinks=follow_links))
        for name in sorted(names)
        if name.lower().endswith(_SUFFIXES)
    ]


def _to_tensor(image: Pixels) -> torch.Tensor:
    return torch.from_numpy(np.array(image, np.float32, order="C"))
