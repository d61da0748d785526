"""Give the port's sparse gradients Keras's values, and track where their rows differ in structure.

A sparse gradient has one row for each occurrence of a token. An optimizer that squares or clips
these rows makes another update than one that receives their sum.
"""

import math
from collections.abc import Mapping

import numpy as np

from parity.checks.matching.pairing import Pairing
from parity.core.arrays import Array
from parity.protocol.keras_records import KerasModel, KerasStep, SparseRows
from parity.protocol.torch_records import TorchStep


def has_repeated_tokens(rows: SparseRows) -> bool:
    """Return whether a token has several nonzero rows. Masked padding has only zero rows."""
    tokens = rows.indices[rows.values.any(1)]
    return len(np.unique(tokens)) < len(tokens)


class RowTracker:
    """Records, by tensor name, what the compared steps showed about the sparse gradients."""

    def __init__(self, keras: KerasModel, pairing: Pairing) -> None:
        self.repeated: set[str] = set()
        """The tensors for which Keras or the port had several rows for one token."""
        self.regrouped: set[str] = set()
        """The tensors for which a token had another row count in the port than in Keras."""
        self.uncoalesced: set[str] = set()
        """The tensors whose gradient was sparse and uncoalesced at `optimizer.step()`."""
        self.mismatched: set[str] = set()
        """The tensors whose update differed from Keras's after one of their tokens repeated."""
        self._shapes = [weight.shape for weight in keras.weights]
        self._weight_indices = pairing.get_weight_indices()
        self._positions = {
            pair.module.get_tensor_name(role): positions
            for pair in pairing.fitting_pairs
            for role, positions in pair.positions.items()
        }
        self._row_maps: dict[tuple[str, int], Array] = {}

    def record_step(self, keras: KerasStep, torch: TorchStep) -> None:
        self.uncoalesced |= torch.uncoalesced
        repeated = {index for index, rows in keras.rows.items() if has_repeated_tokens(rows)}
        if repeated:
            by_name = self._weight_indices.items()
            self.repeated.update(name for name, indices in by_name if repeated & set(indices))

    def replace_rows(
        self, keras: KerasStep, scale: float, name: str, port: SparseRows, total: Array
    ) -> SparseRows:
        """Return the rows that replace `port`, the gradient of `name`, and that sum to `total`.

        A token gets its rows in `keras`, times `scale`, if the port has as many. Otherwise it keeps
        the port's rows, so that the update shows the effect of their different structure.
        """
        size = len(total)
        expected = self._convert_rows(keras.rows, name, port)
        is_nonzero = total.any(1)
        if not is_nonzero.any() and not len(expected.indices):
            return SparseRows(port.indices, np.zeros_like(port.values))
        counts, nonzero_counts = _count_rows(port, size)
        expected_counts, expected_nonzero_counts = _count_rows(expected, size)
        is_matched = (counts == expected_counts) | (nonzero_counts == expected_nonzero_counts)
        is_matched |= (counts == 0) | (not keras.calls)  # A recording may hold only some entries.
        is_matched &= expected_counts > 0
        if (nonzero_counts > 1).any():
            self.repeated.add(name)
        if keras.calls and (~is_matched & (counts + expected_counts > 1) & is_nonzero).any():
            self.regrouped.add(name)

        from_keras = is_matched[expected.indices]
        from_port = ~is_matched[port.indices]
        missing = np.flatnonzero(~is_matched & (counts == 0) & is_nonzero)
        own = _shift_rows(SparseRows(port.indices[from_port], port.values[from_port]), total)
        return SparseRows(
            np.concatenate([expected.indices[from_keras], own.indices, missing]),
            np.concatenate([expected.values[from_keras] * scale, own.values, total[missing]]),
        )

    def _convert_rows(
        self, keras: Mapping[int, SparseRows], name: str, port: SparseRows
    ) -> SparseRows:
        """Return the rows of `keras` that belong to the tensor `name`, with its row indices."""
        indices, values = [port.indices[:0]], [port.values[:0]]
        for index in keras.keys() & self._weight_indices[name]:
            if (name, index) not in self._row_maps:
                self._row_maps[name, index] = self._build_row_map(name, index)
            targets = self._row_maps[name, index][keras[index].indices]
            if (is_mapped := targets >= 0).any():
                indices.append(targets[is_mapped])
                values.append(keras[index].values[is_mapped])
        return SparseRows(np.concatenate(indices), np.concatenate(values))

    def _build_row_map(self, name: str, index: int) -> Array:
        """Return, for each row of Keras's weight `index`, the equal row of tensor `name`, or -1."""
        row_count, *row_shape = self._shapes[index]
        width = math.prod(row_shape)
        positions = self._positions[name] - sum(map(math.prod, self._shapes[:index]))
        positions = positions.reshape(len(positions), -1)
        row_map = np.full(row_count, -1)
        if positions.shape[1] == width:
            tokens = positions[:, 0] // width
            is_whole_row = (positions == tokens[:, None] * width + np.arange(width)).all(1)
            rows = np.flatnonzero(is_whole_row & (tokens >= 0) & (tokens < row_count))
            row_map[tokens[rows]] = rows
        return row_map


def _count_rows(rows: SparseRows, size: int) -> tuple[Array, Array]:
    """Return the number of rows, and of nonzero rows, for each of `size` tokens."""
    nonzero = rows.indices[rows.values.any(1)]
    return np.bincount(rows.indices, minlength=size), np.bincount(nonzero, minlength=size)


def _shift_rows(rows: SparseRows, total: Array) -> SparseRows:
    """Add an equal offset to the `rows` of each token, so that they sum to its row of `total`."""
    tokens, inverse, counts = np.unique(rows.indices, return_inverse=True, return_counts=True)
    means = np.zeros((len(tokens), total.shape[1]))
    np.add.at(means, inverse, rows.values / counts[inverse, None])
    values = rows.values - means[inverse] + (total[tokens] / counts[:, None])[inverse]
    return SparseRows(rows.indices, values.astype(total.dtype))
