"""Match the torch script's samples with Keras's, and build equivalent Keras batches."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity.checks.data import representations
from parity.checks.data.representations import InputRepresentation
from parity.checks.data.row_index import UNKNOWN, RowIndex, compute_match_fraction
from parity.core.arrays import Array
from parity.protocol.batches import Batch, as_array, is_text, list_arrays, map_arrays
from parity.protocol.scripts import KerasFit, ScriptBatch, UnsupportedScriptError

_MAX_COMBINATIONS = 48
_PROBE_ROW_COUNT = 256
_SCALING_ROW_COUNT = 4096

Batches = Sequence[ScriptBatch]
TargetSource = tuple[str, int]
"""The key of a tensor, and an index into its target representations."""


@dataclass(frozen=True, eq=False)
class SampleMapping:
    """A mapping from the script's training or evaluation batches to Keras's samples."""

    inputs: dict[int, InputRepresentation]
    """The representation of each Keras input, by input index."""
    targets: dict[int, TargetSource]

    @property
    def is_scaled(self) -> bool:
        return any(view.is_scaled for view in self.inputs.values())

    def is_applicable(self, batch: ScriptBatch) -> bool:
        try:
            for view in self.inputs.values():
                view.apply_layout(batch.inputs)
        except (ValueError, IndexError):
            return False
        return True

    def count_rows(self, batch: ScriptBatch) -> int:
        return len(next(iter(self.inputs.values())).apply_layout(batch.inputs))

    def extract_inputs(self, batches: Batches) -> list[Array]:
        views = self.inputs.values()
        return [np.concatenate([view.decode(batch.inputs) for batch in batches]) for view in views]

    def with_scaling(self, other: "SampleMapping") -> "SampleMapping":
        inputs = {
            slot: replace(view, factor=other.inputs[slot].factor, shift=other.inputs[slot].shift)
            for slot, view in self.inputs.items()
        }
        return replace(self, inputs=inputs)


@dataclass(frozen=True, eq=False)
class RowMatches:
    rows: Array
    """The first Keras row (training, then validation) with each sample's inputs, or `UNKNOWN`."""
    labelled_rows: Array
    """The Keras row with each sample's inputs and targets, or `UNKNOWN`."""

    @property
    def size(self) -> int:
        return len(self.rows)

    @property
    def known_rows(self) -> Array:
        return np.asarray(self.rows[self.rows != UNKNOWN])

    @property
    def is_matched(self) -> bool:
        return compute_match_fraction(self.rows) >= 0.5

    @property
    def mislabelled_count(self) -> int:
        return int(((self.rows != UNKNOWN) & (self.labelled_rows == UNKNOWN)).sum())


class SampleMatcher:
    def __init__(self, fit: KerasFit, first: ScriptBatch) -> None:
        self._fit = fit
        self._is_ragged = fit.train.is_ragged
        self._parts = [fit.train]
        if fit.validation and not fit.validation.is_ragged and not self._is_ragged:
            self._parts.append(fit.validation)
        usable = (n for n, array in enumerate(fit.train.inputs) if not is_text(array))
        self._inputs = [n for n in usable if self._list_representations(first, n)]
        if not self._inputs:
            keras = [array.shape[1:] for array in fit.train.inputs]
            torch = [array.shape[1:] for array in first.inputs]
            raise UnsupportedScriptError(
                f"its model takes samples of the shapes {torch}, and Keras's {keras}"
            )
        self._index = RowIndex([[part.inputs[n] for n in self._inputs] for part in self._parts])
        self._labelled_indexes: dict[tuple[int, ...], RowIndex] = {}
        self.train_rows, self.validation_rows = np.split(
            self._index.canonical_rows, [len(fit.train.inputs[0])]
        )

    def infer_mapping(
        self, batches: Batches, template: SampleMapping | None = None
    ) -> SampleMapping | None:
        """Return the best mapping for `batches`, with the scaling of `template` as fallback."""
        options = [self._list_representations(batches[0], slot) for slot in self._inputs]
        combinations = itertools.product(*options)
        distinct = (row for row in combinations if len({view.position for view in row}) == len(row))
        mappings = [
            SampleMapping(dict(zip(self._inputs, row, strict=True)), {})
            for row in itertools.islice(distinct, _MAX_COMBINATIONS)
        ]
        # A square batch can also be read with its time axis first, but a shorter one cannot.
        applicable = [mapping for mapping in mappings if mapping.is_applicable(batches[-1])]
        mappings = applicable or mappings
        if not mappings:
            return None
        probe = _take_first_rows(batches, _PROBE_ROW_COUNT)

        def score_mapping(mapping: SampleMapping) -> float:
            return compute_match_fraction(self._find_rows(mapping, probe))

        fallback = mappings[0].with_scaling(template) if template else mappings[0]
        best = max([fallback, *mappings], key=score_mapping)
        if score_mapping(best) < 0.5 and not self._is_ragged:
            rescaled = (self._fit_scaling(mapping, batches) for mapping in mappings[:2])
            best = next((mapping for mapping in rescaled if score_mapping(mapping) >= 0.5), best)
        return replace(best, targets=self._select_targets(best, batches))

    def match_rows(self, mapping: SampleMapping, batches: Batches) -> RowMatches:
        rows = self._find_rows(mapping, batches)
        targets = self._extract_targets(mapping, batches, len(rows))
        if not targets or self._is_ragged:
            return RowMatches(rows, rows)
        slots = tuple(targets)
        if slots not in self._labelled_indexes:
            arrays = [self._get_keras_targets(slot) for slot in slots]
            self._labelled_indexes[slots] = RowIndex([[self._index.canonical_rows, *arrays]])
        return RowMatches(rows, self._labelled_indexes[slots].find_rows([rows, *targets.values()]))

    def has_renumbered_classes(self, mapping: SampleMapping, batches: Batches, rows: Array) -> bool:
        """Return whether the targets are Keras's classes under an increasing integer function."""
        known = rows != UNKNOWN
        for slot, (key, _) in mapping.targets.items():
            actual = _flatten_targets(batches, key)
            expected = self._get_keras_targets(slot)[rows]
            if expected.size > actual.size:
                expected = expected.argmax(-1)
            if actual.dtype.kind not in "iu" or actual.size != expected.size:
                return False
            classes = (array.reshape(len(rows), -1)[known].ravel() for array in (actual, expected))
            ranks, keras_ranks = (np.unique(array, return_inverse=True)[1] for array in classes)
            if not np.array_equal(ranks, keras_ranks):
                return False
        return True

    def build_keras_batch(
        self, mapping: SampleMapping, batches: Batches, matches: RowMatches | None = None
    ) -> Batch:
        """Convert `batches` to one Keras batch, using Keras's samples for the matched rows."""
        matches = matches or self.match_rows(mapping, batches)
        rows = np.where(matches.labelled_rows == UNKNOWN, matches.rows, matches.labelled_rows)
        converted = self._convert_to_keras(mapping, batches, len(rows)) if UNKNOWN in rows else None
        parts = [list_arrays(part.data) for part in self._parts]
        size = len(self.train_rows)
        columns = []
        for slot, in_training in enumerate(parts[0]):
            if self._is_ragged and converted:
                columns.append(converted[slot].astype(in_training.dtype))
                continue
            column = in_training[np.clip(rows, 0, size - 1)]
            column = column.astype(object) if is_text(column) else column
            if rows.max() >= size:
                has_array = slot < len(parts[1])
                column[rows >= size] = parts[1][slot][rows[rows >= size] - size] if has_array else 1
            if converted:
                values = converted[slot][rows == UNKNOWN]
                is_float = column.dtype.kind == "f"
                column[rows == UNKNOWN] = values if is_float else np.round(values * 1.0)
            columns.append(as_array(column))
        remaining = iter(columns)
        return tuple(map_arrays(lambda _: next(remaining), self._fit.train.data))

    def _list_representations(self, batch: ScriptBatch, slot: int) -> list[InputRepresentation]:
        keras = self._fit.train.inputs[slot]
        if self._is_ragged:
            shape = (-1, *keras.shape[2:])[: keras.ndim - 1]
            positions = (n for n, array in enumerate(batch.inputs) if array.ndim == keras.ndim)
            return [InputRepresentation(position, "unchanged", shape) for position in positions]
        return list(representations.generate_for_input(batch.inputs, keras.shape[1:]))

    def _find_rows(self, mapping: SampleMapping, batches: Batches) -> Array:
        if self._is_ragged:
            return np.full(sum(map(mapping.count_rows, batches)), UNKNOWN)
        try:
            return self._index.find_rows(mapping.extract_inputs(batches))
        except (ValueError, IndexError):
            reason = "its samples change their shape from batch to batch"
            raise UnsupportedScriptError(reason) from None

    def _fit_scaling(self, mapping: SampleMapping, batches: Batches) -> SampleMapping:
        """Return `mapping` with the scaling of each input fitted independently to `batches`."""
        views = dict(mapping.inputs)
        sampled = _take_first_rows(batches[:: len(batches) // 128 + 1], _SCALING_ROW_COUNT)
        for slot, view in mapping.inputs.items():
            keras = [part.inputs[slot] for part in self._parts]
            index = self._index if len(views) == 1 else RowIndex([[array] for array in keras])
            torch = np.concatenate([view.apply_layout(batch.inputs) for batch in sampled])
            for candidate in representations.generate_scalings(view, torch, keras):
                unscaled = (torch[:_PROBE_ROW_COUNT] - candidate.shift) / candidate.factor
                if compute_match_fraction(index.find_rows([unscaled])) >= 0.5:
                    views[slot] = candidate
                    break
        return SampleMapping(views, {})

    def _get_keras_targets(self, slot: int) -> Array:
        arrays = [list_arrays(part.data[1])[slot] for part in self._parts]
        return np.concatenate([array.reshape(len(array), *arrays[0].shape[1:]) for array in arrays])

    def _select_targets(self, mapping: SampleMapping, batches: Batches) -> dict[int, TargetSource]:
        """Select for each Keras target the script's tensor with the most equal values."""
        data = self._fit.train.data
        rows = self._find_rows(mapping, batches)
        known = rows != UNKNOWN
        chosen = {}
        for slot, template in enumerate(list_arrays(data[1]) if len(data) > 1 else []):
            if is_text(template):
                continue
            expected = self._get_keras_targets(slot)[rows[known][:_PROBE_ROW_COUNT]]
            scores = {}
            for key in dict.fromkeys(key for batch in batches for key in batch.targets):
                for view, values in enumerate(_list_targets(batches, key, len(rows), template)):
                    is_equal = np.isclose(values[known][:_PROBE_ROW_COUNT], expected, 1e-4, 1e-6)
                    scores[key, view] = int(is_equal.sum())
            if scores:
                chosen[slot] = max(scores, key=scores.__getitem__)
        return chosen

    def _extract_targets(
        self, mapping: SampleMapping, batches: Batches, rows: int
    ) -> dict[int, Array]:
        targets = {}
        for slot, (key, view) in mapping.targets.items():
            template = list_arrays(self._fit.train.data[1])[slot]
            views = _list_targets(batches, key, rows, template)
            if view < len(views):
                targets[slot] = views[view]
        return targets

    def _convert_to_keras(self, mapping: SampleMapping, batches: Batches, rows: int) -> list[Array]:
        train = self._fit.train
        inputs = mapping.extract_inputs(batches)
        targets = self._extract_targets(mapping, batches, rows)
        x, y, weights = (list_arrays(item) for item in (*train.data, None, None)[:3])
        is_looked_up = len(train.inputs) != len(x) or any(
            processed.shape != raw.shape or processed.dtype != raw.dtype
            for processed, raw in zip(train.inputs, x, strict=True)
        )
        if len(inputs) < len(x) or len(targets) < len(y) or is_looked_up:
            raise UnsupportedScriptError(
                "some of its samples are not Keras's, and we cannot give them Keras's form"
            )
        unit_weights = (np.ones((rows, *array.shape[1:])) for array in weights)
        return [*inputs, *targets.values(), *unit_weights]


def _flatten_targets(batches: Batches, key: str) -> Array:
    arrays = [batch.targets[key].ravel() for batch in batches if key in batch.targets]
    return np.concatenate(arrays) if arrays else np.empty(0)


def _list_targets(batches: Batches, key: str, row_count: int, template: Array) -> list[Array]:
    """Return the representations of the tensors with `key` that have the shape of `template`."""
    flat = _flatten_targets(batches, key)
    return list(representations.generate_for_target(flat, row_count, template))


def _take_first_rows(batches: Batches, row_count: int) -> Batches:
    return batches[: row_count // len(batches[0].inputs[0]) + 1]
