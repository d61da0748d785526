"""A script's training and validation samples, matched with Keras's samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parity.checks.data.coverage import select_extra_batches
from parity.checks.data.input_columns import regroup_inputs
from parity.checks.data.row_index import UNKNOWN, RowIndex
from parity.checks.data.sample_coverage import SampleCoverage
from parity.checks.data.sample_matcher import Batches, RowMatches, SampleMapping
from parity.checks.data.validation_shapes import create_matcher
from parity.core.arrays import Array
from parity.core.budget import estimate_evaluation_cost
from parity.protocol.batches import ArraySource, Batch, concatenate_batches, take_rows
from parity.protocol.scripts import KerasFit, SampleCollection, ScriptBatch, UnsupportedScriptError
from parity.protocol.torch_records import SourceLocation

_VALIDATION_BUDGET = 3000
_MIN_BATCH_COUNT = 2


@dataclass(frozen=True, eq=False)
class Samples(RowMatches):
    """The script's training samples, or the samples of one evaluation pass."""

    batches: Batches
    mapping: SampleMapping
    key: tuple[int, ...] | None = None
    callers: Sequence[SourceLocation] = ()
    """The call stack of an evaluation pass. `key` and `callers` are unset for training samples."""
    can_skip_batches: bool = False

    @property
    def name(self) -> str:
        return "training" if self.key is None else "validation"

    @property
    def location(self) -> SourceLocation | None:
        return self.callers[-1] if self.callers else None

    @property
    def batch_sizes(self) -> list[int]:
        return list(map(self.mapping.count_rows, self.batches))

    @cached_property
    def _batch_ends(self) -> Array:
        return np.cumsum([0, *self.batch_sizes])

    def get_row_slice(self, batch_index: int) -> slice:
        return slice(*self._batch_ends[batch_index : batch_index + 2])

    def extract_inputs(self) -> list[Array]:
        return self.mapping.extract_inputs(self.batches)


class ScriptData:
    def __init__(self, fit: KerasFit, collection: SampleCollection, full: bool) -> None:
        self.full = full
        self.collection = collection
        batches = [step.batch for step in collection.steps]
        self.fit = fit = regroup_inputs(fit, batches)
        self.matcher = create_matcher(fit, batches[0])
        mapping = self.matcher.infer_mapping(batches)
        if mapping is None:
            raise UnsupportedScriptError("its model takes other inputs than Keras's")
        self.train = self._match_samples(mapping, batches)
        self.validation = validation = self._select_validation_pass()
        if validation and validation.is_matched and not self.train.is_matched:
            self.train = self._match_samples(mapping.with_scaling(validation.mapping), batches)
        if validation and self._has_unscored_samples(validation):
            reason = "it validates by predicting more samples than it scores"
            raise UnsupportedScriptError(reason, validation.location)
        self.validation_limit = None if full else self._compute_validation_limit()
        """The number of leading batches of each validation, or `None` if it is not shortened."""

    def is_augmented(self) -> bool:
        second = self.collection.second_epoch
        if not second:
            return False
        mapping = self.train.mapping
        rows = RowIndex([self.train.extract_inputs()]).find_rows(mapping.extract_inputs(second))
        new = int((rows == UNKNOWN).sum())
        return new >= mapping.count_rows(self.train.batches[0]) or new > len(rows) / 2

    @property
    def has_disabled_transforms(self) -> bool:
        sides = self.fit.augmentations, self.collection.augmentations
        return any(side.train.transforms for side in sides)

    def is_accumulation_equivalent(self, keras_period: int) -> bool:
        """Return whether a port update covers as many samples as `keras_period` Keras batches."""
        period, remainder = divmod(
            self.fit.train.batch_size * keras_period, max(self.train.batch_sizes)
        )
        step_count, update_count = len(self.collection.steps), len(self.collection.rates)
        return not remainder and abs(update_count - step_count / period) < 1

    def match_rows(self, batch: ScriptBatch) -> RowMatches:
        return self.matcher.match_rows(self.train.mapping, [batch])

    def build_keras_batch(self, batch: ScriptBatch, matches: RowMatches | None = None) -> Batch:
        return self.matcher.build_keras_batch(self.train.mapping, [batch], matches)

    @cached_property
    def held_out_rows(self) -> Array:
        """The script's validation rows that neither script trains on in epoch 1."""
        has_keras_split = np.isin(self.train.rows, self.matcher.train_rows).all()
        trained = self.matcher.train_rows if has_keras_split else self.train.rows
        return np.setdiff1d(self.validation.known_rows if self.validation else [], trained)

    @property
    def validates_on_keras_samples(self) -> bool:
        samples = self.validation
        return samples is not None and is_same_set(samples.rows, self.matcher.validation_rows)

    @property
    def evaluation_cost(self) -> float:
        """The cost of one batch of each evaluation pass."""
        collection = self.collection
        return estimate_evaluation_cost(collection.evaluation_size) * max(len(collection.passes), 1)

    @cached_property
    def train_coverage(self) -> SampleCoverage:
        return SampleCoverage(
            self.fit.train,
            self.collection.output_width,
            lambda index: self._build_collected_batch(self.train, index),
            len(self.train.batches),
            self.collection.is_complete,
            has_keras_split=bool(np.isin(self.train.rows, self.matcher.train_rows).all()),
        )

    @cached_property
    def extra_validation_indices(self) -> list[int]:
        """The indices of the later batches that a shortened validation includes for coverage."""
        coverage = self._validation_coverage
        if not (coverage and self.validation and self.validation.can_skip_batches):
            return []
        return select_extra_batches(coverage.batch_items, self.validation_limit or 0)

    @property
    def validation_indices(self) -> list[int]:
        """The indices of the validation batches that are compared."""
        indices = range(len(self.validation.batches) if self.validation else 0)
        return [*indices[: self.validation_limit], *self.extra_validation_indices]

    def describe_uncovered_validation(self) -> list[str]:
        """Describe each required `CoverageItem` that a shortened validation omits."""
        if not (coverage := self._validation_coverage):
            return []
        compared = (coverage.batch_items[index] for index in self.validation_indices)
        return coverage.describe_missing(set().union(*compared))

    def build_validation_batches(self) -> list[Batch] | None:
        """Return batches that replace Keras's validation data, to make the metrics comparable."""
        if not self.validation or not self.fit.validation:
            return None
        if self.validates_on_keras_samples and not self.validation_limit:
            return None
        batches = list(map(self._build_validation_batch, self.validation_indices))
        if self.fit.train.is_ragged:
            return batches
        merged = concatenate_batches(batches)
        return ArraySource(merged, self.fit.validation.batch_size).list_batches()

    @cached_property
    def _validation_coverage(self) -> SampleCoverage | None:
        """The coverage of the validation data, or `None` unless the validation is shortened."""
        if not (self.validation and self.fit.validation and self.validation_limit):
            return None
        return SampleCoverage(
            self.fit.validation,
            self.collection.output_width,
            self._build_validation_batch,
            len(self.validation.batches),
            self.collection.is_validation_complete,
            self.validates_on_keras_samples,
        )

    @cached_property
    def _validates_in_keras_order(self) -> bool:
        assert self.validation
        rows = self.validation.rows
        is_prefix = np.array_equal(rows, self.matcher.validation_rows[: len(rows)])
        return is_prefix and UNKNOWN not in rows

    def _build_validation_batch(self, index: int) -> Batch:
        samples, keras = self.validation, self.fit.validation
        assert samples
        assert keras
        if self._validates_in_keras_order:  # Exact also for duplicates, and for sample weights.
            return take_rows(keras.data, samples.get_row_slice(index))
        return self._build_collected_batch(samples, index)[: len(keras.data)]

    def _build_collected_batch(self, samples: Samples, index: int) -> Batch:
        rows = samples.get_row_slice(index)
        matches = RowMatches(samples.rows[rows], samples.labelled_rows[rows])
        return self.matcher.build_keras_batch(samples.mapping, [samples.batches[index]], matches)

    def _match_samples(self, mapping: SampleMapping, batches: Batches) -> Samples:
        matches = self.matcher.match_rows(mapping, batches)
        return Samples(matches.rows, matches.labelled_rows, batches, mapping)

    def _has_unscored_samples(self, samples: Samples) -> bool:
        keras = self.matcher.validation_rows
        has_more = samples.size > len(keras) > 0 and np.isin(keras, samples.rows).all()
        return bool(has_more and self.train.mapping.targets and not samples.mapping.targets)

    def _compute_validation_limit(self) -> int | None:
        collection = self.collection
        max_batches = max((len(evaluation.batches) for evaluation in collection.passes), default=0)
        limit = max(int(_VALIDATION_BUDGET / self.evaluation_cost), _MIN_BATCH_COUNT)
        if not collection.is_validation_complete:
            return min(limit, max_batches)
        return limit if max_batches > 2 * limit else None

    def _select_validation_pass(self) -> Samples | None:
        """Return the evaluation pass that is most similar to Keras's validation data."""
        passes = []
        for evaluation in self.collection.passes:
            if mapping := self.matcher.infer_mapping(evaluation.batches, self.train.mapping):
                samples = self._match_samples(mapping, evaluation.batches)
                passes.append(
                    replace(
                        samples,
                        key=evaluation.key,
                        callers=evaluation.callers,
                        can_skip_batches=evaluation.can_skip_batches,
                    )
                )
        keras = self.matcher.validation_rows

        def score_similarity(samples: Samples) -> tuple[bool, float, float]:
            is_training = samples.is_matched and is_same_set(samples.rows, self.train.rows)
            overlap = np.isin(samples.rows, keras).mean().round(1)
            return not is_training, overlap, -abs(samples.size - len(keras))

        return max(passes, key=score_similarity, default=None)


def is_same_set(rows: Array, others: Array) -> bool:
    return np.array_equal(np.sort(rows), np.sort(others))
