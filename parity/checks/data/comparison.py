"""Compare a script's samples, targets and batches with Keras's."""

import math
from collections.abc import Iterator

import numpy as np

from parity.checks import causes
from parity.checks.data.augmentation import diagnose_augmentation, diagnose_loading
from parity.checks.data.row_index import UNKNOWN, RowIndex, compute_match_fraction
from parity.checks.data.script_data import Samples, ScriptData
from parity.checks.data.shuffling import diagnose_shuffling
from parity.checks.data.splits import SplitEvidence
from parity.checks.findings import Cause, Finding
from parity.checks.scripts.locations import ScriptLocator
from parity.core.arrays import Array
from parity.protocol.augmentation import Augmentation
from parity.protocol.torch_records import SourceLocation

_MAX_STANDARD_ERRORS = 7
"""The maximum difference, in standard errors, between the means of equally distributed samples."""
_MIN_POPULATION_RATIO = 1.5
"""The population-to-subset size ratio below which two random subsets mostly overlap."""
_UNMEASURED_AUGMENTATION = "correlations between the random transforms, and the blur that they add"


class DataComparison:
    def __init__(
        self,
        data: ScriptData,
        locator: ScriptLocator,
        is_step_random: bool,
        has_unpaired_augmentation: bool = False,
    ) -> None:
        """Set `is_step_random` if Keras's model has a random op before its first weights.

        Set `has_unpaired_augmentation` if the port's step has no counterpart of that op.
        """
        self._has_unpaired_augmentation = has_unpaired_augmentation
        self.unseen: list[str] = []
        self._is_random = False
        """Whether the samples differ only because both scripts draw or split them at random."""
        self._data = data
        self._keras = data.fit.train
        self._train = data.train
        self._locator = locator
        self._is_step_random = is_step_random
        self._sizes = data.train.batch_sizes
        self._loader = locator.locate_loader(data.train.size)
        self._is_complete = data.collection.is_complete and self._keras.is_complete
        self._train_rows = data.matcher.train_rows
        self._validation_rows = data.matcher.validation_rows
        self._splits = SplitEvidence(data, locator.records.numpy_random_usage)

    def diagnose_data(self) -> Iterator[Finding]:
        keras = self._keras
        torch_size = max(self._sizes)
        keras_size = min(keras.batch_size, keras.epoch_size or keras.batch_size)
        is_one_batch = len(self._sizes) == 1 and keras_size == keras.epoch_size
        if torch_size != keras_size and not is_one_batch:
            yield causes.BATCH_SIZE.report({}, self._loader, keras=keras_size, torch=torch_size)
        if not self._is_complete and not keras.is_ragged:
            self.unseen.append(f"the training samples after the first {self._train.size:,}")
        findings = list(self._diagnose_samples())
        yield from findings
        if all(finding.cause.verdict != "different" for finding in findings):
            yield from self._diagnose_epoch_size()
        yield from self._diagnose_order()
        yield from diagnose_loading(self._data.fit.loading, self._loader)
        yield from self._diagnose_augmentations()

    def _has_other_randomness(self) -> bool:
        """Return whether the samples stay random although some transforms were disabled."""
        data = self._data
        if not data.has_disabled_transforms:
            return False
        may_be_random = data.collection.is_complete or not self._train.is_matched
        has_unknown_rows = (self._train.rows == UNKNOWN).any()
        is_port_random = may_be_random and has_unknown_rows and data.is_augmented()
        return bool(self._keras.is_augmented or is_port_random)

    def _diagnose_other_randomness(self) -> Iterator[Finding]:
        data = self._data
        keras, torch = data.fit.augmentations.train, data.collection.augmentations.train
        may_augment = self._keras.is_augmented or self._is_step_random or not self._is_complete
        if not (keras.transforms or may_augment):
            yield causes.EXTRA_AUGMENTATION.report({}, self._loader)
        elif not (torch.transforms or data.is_augmented()):
            yield causes.MISSING_AUGMENTATION.report({}, self._loader)
        else:
            yield causes.AUGMENTED.report({}, self._loader)

    def _diagnose_augmentations(self) -> Iterator[Finding]:
        """Compare the random transforms that were disabled for the comparison of the samples."""
        data = self._data
        keras, torch = data.fit.augmentations, data.collection.augmentations
        if not self._has_other_randomness():
            findings = diagnose_augmentation(keras.train, torch.train, "training", self._loader)
            # A transform in the step or in the model may make up for the difference.
            is_elsewhere = torch.augments_in_step or self._has_unpaired_augmentation
            for finding in findings:
                yield causes.AUGMENTED.report({}, finding.location) if is_elsewhere else finding
            if keras.train.transforms and torch.train.transforms:
                self.unseen.append(_UNMEASURED_AUGMENTATION)
        if (validation := data.validation) and data.fit.validation:
            actual = torch.evaluations.get(validation.key or (), Augmentation())
            location = self._locator.locate_loader(validation.size)
            yield from diagnose_augmentation(keras.validation, actual, "validation", location)

    def _diagnose_samples(self) -> Iterator[Finding]:
        data = self._data
        if self._keras.is_ragged:
            reason = "Keras pads each batch to another length"
            yield causes.LAYOUT.report({}, self._loader, reason=reason)
            return
        validation, keras = data.validation, data.fit.validation
        leak_count = self._count_leaks(validation) if validation and keras else 0
        if validation and leak_count:
            yield self._report_leak(validation, leak_count)
        if self._has_other_randomness():
            yield from self._diagnose_other_randomness()
        elif not self._train.is_matched or self._keras.is_augmented:
            yield from self._diagnose_unmatched_samples()
        elif not leak_count and not self._has_keras_samples():
            yield from self._diagnose_split(self._train)
            return
        if not validation or not keras or data.validates_on_keras_samples or leak_count:
            return
        if not data.collection.is_validation_complete or not keras.is_complete:
            self.unseen.append("the later validation samples")
        elif validation.is_matched or self._train.is_matched:
            yield from self._diagnose_split(validation)
        elif validation.size != len(self._validation_rows):
            yield self._report_counts(causes.SAMPLES, validation)

    def _has_keras_samples(self) -> bool:
        """Return whether both scripts use the same training set, except a dropped last batch."""
        rows, keras_rows = self._train.rows, self._train_rows
        slack = self._keras.batch_size - 1 if self._keras.drops_last else 0
        unknown = int((rows == UNKNOWN).sum())
        length = max(rows.max(), keras_rows.max()) + 1
        actual = np.bincount(self._train.known_rows, minlength=length)
        keras = np.bincount(keras_rows[keras_rows != UNKNOWN], minlength=length)
        if self._keras.is_complete and unknown > slack:
            return False
        if not self._is_complete or self._data.fit.options.steps_per_epoch:
            held_out = np.setdiff1d(self._validation_rows, keras_rows)
            return not np.isin(rows, held_out).any()
        # Keras's pass may have dropped one copy of a duplicated sample.
        extra = unknown + int(np.maximum(actual - keras, 0).sum())
        missing = int(np.maximum(keras - actual, 0).sum())
        may_drop = len(set(self._sizes)) == 1 and len(self._sizes) > 1
        max_missing = max(self._sizes) - 1 if may_drop else extra
        return extra <= slack and missing <= max_missing

    def _diagnose_split(self, samples: Samples) -> Iterator[Finding]:
        validation = self._data.validation
        slack = max(self._sizes) if len(set(self._sizes)) == 1 else 1
        has_equal_sizes = abs(self._train.size - len(self._train_rows)) <= slack
        if validation and self._data.fit.validation:
            has_equal_sizes &= abs(validation.size - len(self._validation_rows)) <= 1
        copies = self._count_keras_copies()
        has_repeats = (np.bincount(samples.known_rows, minlength=len(copies)) > copies).any()
        kind = self._splits.classify_splits() if has_equal_sizes and not has_repeats else "fixed"
        if kind == "random":
            self.unseen.append("which samples go where, as both scripts split them at random")
            self._is_random = True
            return
        may_be_random = self._is_port_random() or self._splits.have_permutations(self._train.size)
        if kind == "unknown" and may_be_random:
            self._is_random = True
            reason = "the two splits differ, and we found no evidence that both are random"
            yield causes.LAYOUT.report({}, self._locate_split(samples), reason=reason)
            return
        crosses = validation and np.isin(validation.rows, self._train_rows).any()
        if samples is self._train:
            crosses = crosses or np.isin(samples.rows, self._validation_rows).any()
        yield self._report_counts(causes.SPLIT if crosses else causes.SAMPLES, samples)

    def _report_counts(self, cause: Cause, samples: Samples) -> Finding:
        keras = self._train_rows if samples is self._train else self._validation_rows
        evidence = {
            f"{samples.name} samples": f"keras {len(keras):,}, torch {samples.size:,}",
            "distinct ones in both": f"{len(np.intersect1d(samples.rows, keras)):,}",
        }
        return cause.report(evidence, self._locate_split(samples), part=samples.name)

    def _locate_split(self, samples: Samples) -> SourceLocation | None:
        # Without validation data, a permutation of all samples is only the order of an epoch.
        permutation = self._splits.locate_permutation() if self._data.fit.validation else None
        return permutation or self._locator.locate_split(samples.size, self._train.size)

    def _count_keras_copies(self) -> Array:
        return np.bincount(np.concatenate([self._train_rows, self._validation_rows]))

    def _count_leaks(self, validation: Samples) -> int:
        """Count the `validation` samples in the training set, except leaks that Keras has too."""
        if validation.is_matched and self._train.is_matched:
            rows = validation.known_rows
            return int(np.isin(rows[self._count_keras_copies()[rows] == 1], self._train.rows).sum())
        if np.isin(self._validation_rows, self._train_rows).any():
            return 0
        index = RowIndex([self._train.extract_inputs()])
        return int((index.find_rows(validation.extract_inputs()) != UNKNOWN).sum())

    def _report_leak(self, validation: Samples, leak_count: int) -> Finding:
        location = self._loader
        if not self._data.validates_on_keras_samples:
            callers = validation.callers
            location = self._locator.locate_validation_data(callers, validation.size, location)
        evidence = {"validation samples also trained on": f"{leak_count:,} of {validation.size:,}"}
        return causes.LEAK.report(evidence, location)

    def _diagnose_unmatched_samples(self) -> Iterator[Finding]:
        is_augmented = self._data.is_augmented()
        keras_augments = self._keras.is_augmented or not self._keras.is_complete
        if is_augmented and (keras_augments or self._is_step_random):
            yield causes.AUGMENTED.report({}, self._loader)
        elif is_augmented:
            yield causes.EXTRA_AUGMENTATION.report({}, self._loader)
        elif self._keras.is_augmented:
            yield causes.MISSING_AUGMENTATION.report({}, self._loader)
        elif not self._is_complete:
            reason = "the two have few in common, among those that we read"
            yield causes.LAYOUT.report({}, self._loader, reason=reason)
        elif self._has_permuted_features():
            reason = "the port's have the same values in another order"
            yield causes.LAYOUT.report({}, self._loader, reason=reason)
        elif self._has_random_samples() and self._has_keras_distribution():
            self.unseen.append("the samples' values, as both scripts draw them at random")
            self._is_random = True
        else:
            yield self._report_counts(causes.SAMPLES, self._train)

    def _has_permuted_features(self) -> bool:
        def sort_features(array: Array) -> Array:
            return np.sort(array.reshape(len(array), -1))

        mapping = self._train.mapping
        keras = sort_features(self._keras.inputs[next(iter(mapping.inputs))])
        torch = sort_features(mapping.extract_inputs(self._train.batches[:8])[0])
        return compute_match_fraction(RowIndex([[keras]]).find_rows([torch])) > 0.5

    def _has_random_samples(self) -> bool:
        """Return whether both scripts generate their samples, or select a subset, at random."""
        is_generated, row_count = self._is_randomly_generated(), self._splits.row_count
        return is_generated or self._splits.have_permutations(_MIN_POPULATION_RATIO * row_count)

    def _is_port_random(self) -> bool:
        """Return whether the port uses random numbers that Keras's script cannot reproduce."""
        usage = self._locator.records.numpy_random_usage
        permutations = (item for item in usage.permutations if not item.is_reproducible)
        sizes = [self._locator.records.max_random_row_count]
        sizes += (len(permutation.indices) for permutation in permutations)
        return usage.is_unseeded or max(sizes) >= 0.9 * self._train.size

    def _is_randomly_generated(self) -> bool:
        """Return whether both scripts generate random samples, not both from a NumPy seed."""
        keras, torch = self._data.fit.numpy_random_usage, self._locator.records.numpy_random_usage
        uses_torch_rng = self._locator.records.max_random_row_count >= 0.9 * self._train.size
        is_unseeded = torch.is_unseeded or (keras.is_unseeded and torch.is_used)
        return keras.is_used and (uses_torch_rng or is_unseeded)

    def _has_keras_distribution(self) -> bool:
        if abs(self._train.size - len(self._train_rows)) >= max(self._sizes):
            return False
        keras = (self._keras.inputs[slot] for slot in self._train.mapping.inputs)
        return all(map(_is_same_distribution, keras, self._train.extract_inputs()))

    def _diagnose_epoch_size(self) -> Iterator[Finding]:
        keras = self._keras.epoch_size
        actual = self._train.size
        batch = max(self._sizes)
        if keras is None or keras == actual or not self._data.collection.is_complete:
            return
        if self._is_random and abs(actual - keras) <= 1:  # Splitters round fractions differently.
            return
        if 0 < keras - actual < batch and actual % batch == 0:
            sides = {"keeping": "Keras", "dropping": "the port", "drop_last": False}
            yield causes.DROP_LAST.report({}, self._loader, **sides)
        elif 0 < actual - keras < self._keras.batch_size and keras % self._keras.batch_size == 0:
            sides = {"keeping": "The port", "dropping": "Keras", "drop_last": True}
            yield causes.DROP_LAST.report({}, self._loader, **sides)
        else:
            steps = math.ceil(keras / self._keras.batch_size)
            yield causes.EPOCH_SIZE.report({}, self._loader, keras=keras, torch=actual, steps=steps)

    def _diagnose_order(self) -> Iterator[Finding]:
        if len(self._sizes) == 1 or self._keras.is_ragged or self._keras.is_augmented:
            return
        if not self._data.collection.second_epoch:
            self.unseen.append("whether it shuffles anew, as it has one epoch")
        has_random_order = self._splits.have_permutations(self._train.size)
        yield from diagnose_shuffling(self._data, self._loader, has_random_order)


def _is_same_distribution(keras: Array, torch: Array) -> bool:
    """Return whether each feature has the same first two moments in `keras` and `torch`."""
    for power in (1, 2):
        first = keras.reshape(len(keras), -1).astype(float) ** power
        second = torch.reshape(len(torch), -1).astype(float) ** power
        error = np.sqrt(first.var(0) / len(first) + second.var(0) / len(second))
        if (np.abs(first.mean(0) - second.mean(0)) > _MAX_STANDARD_ERRORS * error + 1e-6).any():
            return False
    return True
