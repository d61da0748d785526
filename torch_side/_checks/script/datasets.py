"""Track which dataset supplies each batch, to attribute the disabled random transforms."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from parity.core.patching import intercept_calls
from parity.protocol.augmentation import Augmentation, ImageLoading, PortAugmentations, Transform
from torch_side._checks.script.augmentation import TransformHooks


class DatasetLog:
    """The map-style datasets that the script's loaders have read, once it imports transforms."""

    def __init__(self) -> None:
        self.hooks = TransformHooks()
        self.datasets: dict[int, Any] = {}
        self._latest: Any = None

    def install(self) -> None:
        self.hooks.install()
        intercept_calls(_BaseDataLoaderIter, "__next__", self._record_batch)

    def clear(self) -> None:
        self.datasets.clear()
        self.hooks.disabled.clear()

    def take_latest(self) -> Any:
        """Return the dataset of the latest batch, or `None` if it was already taken."""
        latest, self._latest = self._latest, None
        return latest

    def describe_loading(self) -> ImageLoading:
        if self._latest is not None:
            with suppress(Exception):  # The dataset takes other keys than integers.
                return self.hooks.describe_loading(self._latest)
        return ImageLoading()

    def _record_batch(self, original: Any, iterator: Any) -> Any:
        batch = original(iterator)
        dataset = iterator._dataset
        if self.hooks.is_used and not isinstance(dataset, IterableDataset):
            self._latest = self.datasets[id(dataset)] = dataset
        return batch


DATASET_LOG = DatasetLog()


class DatasetRoles:
    """The datasets of one training and of its evaluations. Create it in the first step."""

    def __init__(self) -> None:
        self._earlier_datasets = list(DATASET_LOG.datasets.values())
        self._earlier_transforms = list(DATASET_LOG.hooks.disabled)
        self._train = DATASET_LOG.take_latest()
        self._is_read_again = False
        self._evaluations: dict[tuple[int, ...], Any] = {}

    def record_forward(self) -> None:
        self._is_read_again |= DATASET_LOG.take_latest() is self._train

    def record_evaluation(self, key: tuple[int, ...]) -> None:
        if (dataset := DATASET_LOG.take_latest()) is not None:
            self._evaluations[key] = dataset

    def measure_augmentations(self, step_count: int) -> PortAugmentations:
        # A script that stores its batches repeats one draw of the transforms in every epoch.
        is_live = self._train is not None and (self._is_read_again or step_count == 1)
        datasets = {
            id(item): item for item in [*self._evaluations.values(), *[self._train] * is_live]
        }
        measured = {key: _measure_dataset(dataset) for key, dataset in datasets.items()}
        train = measured[id(self._train)] if is_live else Augmentation()
        evaluations = {key: measured[id(dataset)] for key, dataset in self._evaluations.items()}
        if stored := self._find_stored_transforms(measured.values()):
            train = Augmentation(limit=f"it applies {stored[0].name} before the training")
        return PortAugmentations(train, evaluations, DATASET_LOG.hooks.augments_in_step)

    def _find_stored_transforms(self, known: Iterable[Augmentation]) -> list[Transform]:
        """Return the disabled transforms that ran before the training, and are not in `known`."""
        attributed = {transform for item in known for transform in item.transforms}
        transforms = list(self._earlier_transforms)
        for dataset in self._earlier_datasets:  # Their transforms may have run in other processes.
            with suppress(Exception):
                transforms += DATASET_LOG.hooks.list_random_transforms(dataset)
        return [transform for transform in transforms if transform not in attributed]


def _measure_dataset(dataset: Any) -> Augmentation:
    try:
        return DATASET_LOG.hooks.measure_dataset(dataset)
    except Exception as error:
        if not DATASET_LOG.hooks.has_random_transforms:
            return Augmentation()
        return Augmentation(limit=f"its dataset cannot be read by integer index ({error})")
