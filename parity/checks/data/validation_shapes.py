"""Match validation samples whose shape differs from the training's, as in sequence length."""

from dataclasses import replace

import numpy as np

from parity.checks.data.row_index import UNKNOWN
from parity.checks.data.sample_matcher import Batches, RowMatches, SampleMapping, SampleMatcher
from parity.core.arrays import Array
from parity.protocol.batches import Batch
from parity.protocol.scripts import KerasFit, KerasSamples, ScriptBatch


def create_matcher(fit: KerasFit, first: ScriptBatch) -> SampleMatcher:
    """Return the matcher for `fit`, whose port starts with the batch `first`."""
    train, validation = fit.train, fit.validation
    if not validation or train.is_ragged or validation.is_ragged:
        return SampleMatcher(fit, first)
    if _list_sample_sizes(train) == _list_sample_sizes(validation):
        return SampleMatcher(fit, first)
    return _TwoShapeMatcher(fit, validation, first)


class _TwoShapeMatcher(SampleMatcher):
    """Delegates the batches with the shape of `validation` to a second matcher."""

    def __init__(self, fit: KerasFit, validation: KerasSamples, first: ScriptBatch) -> None:
        super().__init__(replace(fit, validation=None), first)
        batch = ScriptBatch([validation.inputs[slot][:1] for slot in self._inputs], {})
        self._delegate = SampleMatcher(replace(fit, train=validation, validation=None), batch)
        self._delegated: set[SampleMapping] = set()
        self._offset = len(self.train_rows)
        self.validation_rows = self._delegate.train_rows + self._offset

    def infer_mapping(
        self, batches: Batches, template: SampleMapping | None = None
    ) -> SampleMapping | None:
        if template and (mapping := self._delegate.infer_mapping(batches, template)):
            self._delegated.add(mapping)
            return mapping
        return super().infer_mapping(batches, template)

    def match_rows(self, mapping: SampleMapping, batches: Batches) -> RowMatches:
        if mapping not in self._delegated:
            return super().match_rows(mapping, batches)
        return _shift_matches(self._delegate.match_rows(mapping, batches), self._offset)

    def has_renumbered_classes(self, mapping: SampleMapping, batches: Batches, rows: Array) -> bool:
        if mapping not in self._delegated:
            return super().has_renumbered_classes(mapping, batches, rows)
        rows = _shift_rows(rows, -self._offset)
        return self._delegate.has_renumbered_classes(mapping, batches, rows)

    def build_keras_batch(
        self, mapping: SampleMapping, batches: Batches, matches: RowMatches | None = None
    ) -> Batch:
        if mapping not in self._delegated:
            return super().build_keras_batch(mapping, batches, matches)
        matches = matches and _shift_matches(matches, -self._offset)
        return self._delegate.build_keras_batch(mapping, batches, matches)


def _list_sample_sizes(samples: KerasSamples) -> list[int]:
    return [array[:1].size for array in samples.inputs]


def _shift_rows(rows: Array, offset: int) -> Array:
    return np.where(rows == UNKNOWN, UNKNOWN, rows + offset)


def _shift_matches(matches: RowMatches, offset: int) -> RowMatches:
    return RowMatches(_shift_rows(matches.rows, offset), _shift_rows(matches.labelled_rows, offset))
