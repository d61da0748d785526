"""Metric averaging over the ranks of a `torch.distributed` job that train one model."""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from parity.core.errors import InputError
from torch_side import fsdp
from torch_side.rank_messages import RanksOutOfStepError, exchange
from torch_side.weights import Weights, is_sharded, sample_tensor

TIMEOUT = 300.0
"""The default `timeout` in seconds, short enough to expire before the backends' timeouts."""
_SAMPLED_TENSORS = 32
_FINGERPRINT_TOLERANCE = 1e-6

Fingerprint = list[float]
"""A few numbers that are equal on the ranks that train one model, and differ between models."""


def fingerprint_of(weights: Weights) -> Fingerprint:  # Pickled callbacks refer to this name.
    if weights.ddp_wrappers:
        ranks = dist.get_process_group_ranks(weights.ddp_wrappers[0].process_group)
        return [float(rank) for rank in ranks]
    return compute_fingerprint([param for _, param in weights.named_parameters()])


def compute_fingerprint(parameters: list[Tensor]) -> Fingerprint:
    if any(is_sharded(param) or fsdp.is_flattened(param) for param in parameters):
        return []  # Shards differ from rank to rank, yet they are one model.
    trainable = [param for param in parameters if param.requires_grad] or parameters
    sampled = trainable[:: len(trainable) // _SAMPLED_TENSORS + 1]
    return [entry for param in sampled for entry in sample_tensor(param)]


def get_distributed_arguments(world_size: int) -> dict[str, Any]:
    """Return the `EarlyStopping` arguments for `world_size` ranks that train one model."""
    return {"distributed": dist.group.WORLD} if world_size > 1 and dist.is_initialized() else {}


class _Report(NamedTuple):
    """The message that one rank sends to the others in each `step`."""

    topic: str
    weight: float
    metrics: dict[str, float]
    fingerprint: Fingerprint
    file: str | None


class Ranks:
    """The group of ranks that average their metrics. It is empty outside a distributed job."""

    def __init__(
        self,
        distributed: "bool | ProcessGroup",
        timeout: float,
        fingerprint: Callable[[], Fingerprint] | None,
    ) -> None:
        self._enabled = distributed is not False and dist.is_available()
        self._group = None if isinstance(distributed, bool) else distributed
        self._timeout = timeout
        self._fingerprint = fingerprint
        self._has_warned = False
        self.file: str | None = None
        """The path that the first rank writes, used to detect two models writing the same file."""

    @cached_property
    def members(self) -> list[int]:
        """The ranks in the group, computed lazily because `dist` may be initialized later."""
        if not self._enabled or not dist.is_initialized():
            return []
        return list(range(dist.get_world_size(self._group)))

    def reset_members(self) -> None:
        """Clear the cached `members`, because a new run may use another process group or none."""
        vars(self).pop("members", None)

    def is_first(self) -> bool:
        return len(self.members) < 2 or dist.get_rank(self._group) == self.members[0]

    def describe_rank(self) -> str:
        """Return this process's global rank and the world size, as text."""
        if not (dist.is_available() and dist.is_initialized()):
            return "a single process"
        return f"rank {dist.get_rank()} of {dist.get_world_size()}"

    def exchange(self, message: Any) -> dict[int, Any]:
        if len(self.members) < 2:
            return {0: message}
        return exchange(message, self._group, self.members, self._timeout)

    def average(
        self, metrics: dict[str, float], weight: float, monitor: str, epoch: int
    ) -> dict[str, float]:
        """Average each of `metrics` over the ranks that report it, weighted by `weight`."""
        topic = f"{monitor} of epoch {epoch}"
        local = _Report(topic, float(weight), metrics, self._get_local_fingerprint(), self.file)
        reports = {rank: _Report(*fields) for rank, fields in self.exchange(local).items()}
        if _may_be_independent(list(reports.values()), monitor):
            self._warn_if_no_model()
            reports = self._filter_same_model(local, reports)
        _check_reports(reports)
        weighted_values: dict[str, list[tuple[float, float]]] = {}
        for report in reports.values():
            if not report.weight:
                continue
            for name, value in report.metrics.items():
                weighted_values.setdefault(name, []).append((value, report.weight))
        return {name: _compute_weighted_mean(pairs) for name, pairs in weighted_values.items()}

    def _get_local_fingerprint(self) -> Fingerprint:
        """Return the model's fingerprint, or `[]` without a model or with an explicit group."""
        if self._group is not None or self._fingerprint is None:
            return []
        return self._fingerprint()

    def _warn_if_no_model(self) -> None:
        if self._fingerprint or self._group is not None or self._has_warned:
            return
        self._has_warned = True
        logging.getLogger(__name__).warning(
            "The ranks report different values, and this stopper has no model, so it assumes that "
            "they train one model and averages the values. Pass it the model or, if each rank "
            "trains its own, distributed=False."
        )

    def _filter_same_model(self, local: _Report, reports: dict[int, _Report]) -> dict[int, _Report]:
        matching = {rank: other for rank, other in reports.items() if _is_same_model(local, other)}
        if len(matching) == len(reports):
            return reports
        other_files = [report.file for rank, report in reports.items() if rank not in matching]
        if local.file and local.file in other_files:
            raise InputError(
                f"The ranks train different models, and would all write {local.file}. Pass a "
                "separate filepath for each model."
            )
        self.members = list(matching)
        logging.getLogger(__name__).warning(
            "The ranks have different weights, so ranks %s decide independently. If all hold "
            "parts of one model, pass distributed=torch.distributed.group.WORLD.",
            self.members,
        )
        return matching


def _check_reports(reports: dict[int, _Report]) -> None:
    first_rank, first = next(iter(reports.items()))
    for rank, report in reports.items():
        if report.topic != first.topic:
            raise RanksOutOfStepError(
                f"Rank {first_rank} reports {first.topic}, and rank {rank} {report.topic}. Make "
                "the same step() calls on every rank, and load any saved state on each."
            )
        if not 0 <= report.weight < float("inf"):
            raise InputError(
                f"weight must be a count of samples, but rank {rank} gave {report.weight}."
            )


def _may_be_independent(reports: list[_Report], monitor: str) -> bool:
    """Return whether every rank has a value for `monitor`, and the values are not all equal.

    The condition excludes pipeline parallelism, where the ranks have different weights but either
    only the last rank has a value or all ranks have the same value.
    """
    values = [report.metrics.get(monitor) if report.weight else None for report in reports]
    return None not in values and len(set(map(repr, values))) > 1


def _is_same_model(first: _Report, second: _Report) -> bool:
    if len(first.fingerprint) != len(second.fingerprint):
        return False
    return np.allclose(first.fingerprint, second.fingerprint, _FINGERPRINT_TOLERANCE, atol=1e-9)


def _compute_weighted_mean(pairs: list[tuple[float, float]]) -> float:
    values = {value for value, _ in pairs}
    if len(values) == 1:  # Already reduced by the caller: keep it bit-exact.
        return values.pop()
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)
