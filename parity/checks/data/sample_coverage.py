"""The coverage of Keras's training or validation data by a script's batches."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from parity.checks.data.coverage import Coverage, CoverageItem
from parity.protocol.batches import Batch
from parity.protocol.scripts import KerasSamples, UnsupportedScriptError


@dataclass(frozen=True, eq=False)
class SampleCoverage:
    keras: KerasSamples
    output_width: int
    build_batch: Callable[[int], Batch]
    """Returns the script's collected batch with the given index, in Keras's form."""
    batch_count: int
    is_complete: bool
    """Whether the collected batches are a whole epoch or validation."""
    has_keras_split: bool

    @cached_property
    def batch_items(self) -> list[set[CoverageItem]]:
        """The items of each collected batch."""
        items: list[set[CoverageItem]] = [set() for _ in range(self.batch_count)]
        for index in range(self.batch_count):
            with suppress(UnsupportedScriptError):  # The data stage reports unknown samples.
                items[index] = self.find_items(self.build_batch(index))
        return items

    def list_epoch_items(self) -> list[set[CoverageItem]]:
        """Return `batch_items`, and what is known of the uncollected batches: the last's size."""
        full_count, remainder = divmod(self.keras.epoch_size or 0, self.keras.batch_size)
        if self.is_complete or not remainder or full_count < self.batch_count:
            return self.batch_items
        unknown: list[set[CoverageItem]] = [set()] * (full_count - self.batch_count)
        return [*self.batch_items, *unknown, {CoverageItem("batch size", remainder)}]

    def find_items(self, batch: Batch) -> set[CoverageItem]:
        return self._coverage.find_items(batch)

    def describe_missing(self, compared: Collection[CoverageItem]) -> list[str]:
        """Describe each required item that is not in `compared`."""
        expected = set().union(*self.list_epoch_items())
        if self.has_keras_split or not self.is_complete:
            expected |= self._coverage.items
        missing = [str(item) for item in sorted(expected.difference(compared)) if item.is_required]
        if self.keras.epoch_size is None:
            missing.append("the samples that were not read")
        return missing

    @cached_property
    def _coverage(self) -> Coverage:
        return Coverage(self.keras.data, self.output_width)
