"""The PyTorch side of `parity run`. `keras_side/trainer.py` is its counterpart."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from parity.core.arrays import Array
from parity.protocol.problem import Dtype, Problem
from parity.protocol.trace import DirectFit, Logs, Trace, Weights
from parity.stopping.settings import Settings
from torch_side import loop
from torch_side._checks.stopper_group import StopperGroup
from torch_side.model import KERAS_AXES, Model, build_model, build_optimizer, read_weights
from torch_side.stopper import EarlyStopping


def get_versions() -> dict[str, str]:
    return {"torch": str(torch.__version__)}


@contextmanager
def open_trainer(problem: Problem, dtype: Dtype, like: str) -> Iterator["Trainer"]:
    """Yield a `Trainer` for `problem` whose stoppers emulate the Keras release `like`."""
    with torch.enable_grad():
        yield Trainer(problem, dtype, like)


class Trainer:
    def __init__(self, problem: Problem, dtype: Dtype, like: str) -> None:
        self._problem = problem
        self._dtype = dtype
        self._like = like

    def make_stoppers(self, settings: Sequence[Settings]) -> StopperGroup:
        return StopperGroup(self._make_stopper, settings)

    def train(self, should_stop: Callable[[Logs], bool]) -> Trace:
        return self._fit(build_model(self._problem, self._dtype), should_stop)

    def train_directly(self, settings: Settings) -> DirectFit:
        model = build_model(self._problem, self._dtype)
        with self._make_stopper(model, settings) as stopper:
            trace = self._fit(model, stopper.step)
        evaluation = loop.validate(model, self._problem, self._dtype)
        return DirectFit(trace, stopper.outcome, read_weights(model), evaluation)

    def retrain(
        self,
        epochs: int,
        states: Sequence[dict[str, Weights]] = (),
        perturb: Callable[[Array], Array] | None = None,
    ) -> tuple[list[Logs], list[dict[str, Weights]]]:
        def perturb_weights(*_: object) -> None:
            if perturb and model.training:
                for parameter in model.parameters():
                    values = parameter.detach().numpy()
                    values[...] = perturb(values)

        def end_epoch(logs: Logs) -> bool:
            history.append(logs)
            epoch_end_states.append(_read_state(model, optimizer))
            if states:
                _write_state(model, optimizer, states[len(history) - 1])
            return len(history) == epochs

        history: list[Logs] = []
        epoch_end_states: list[dict[str, Weights]] = []
        model = build_model(self._problem, self._dtype)
        model.register_forward_pre_hook(perturb_weights)
        optimizer = build_optimizer(self._problem, model)
        loop.fit(model, optimizer, self._problem, self._dtype, end_epoch)
        return history, epoch_end_states

    def _fit(self, model: Model, should_stop: Callable[[Logs], bool]) -> Trace:
        def record_epoch(logs: Logs) -> bool:
            trace.history.append(logs)
            trace.weights.append(read_weights(model))
            return should_stop(logs)

        trace = Trace()
        loop.fit(
            model, build_optimizer(self._problem, model), self._problem, self._dtype, record_epoch
        )
        return trace

    def _make_stopper(self, model: nn.Module, settings: Settings) -> EarlyStopping:
        return EarlyStopping(
            model,
            **settings.as_dict(),
            like=self._like,
            validation_freq=self._problem.validation_freq,
            distributed=False,
        )


def _read_state(model: Model, optimizer: Optimizer) -> dict[str, Weights]:
    views = _get_state_views(model, optimizer)
    state = {
        name: [view.numpy() - _get_state_offset(optimizer, name) for view in views[name]]
        for name in views
    }
    return state | {"learning_rate": [np.array(optimizer.param_groups[0]["lr"])]}


def _write_state(model: Model, optimizer: Optimizer, state: dict[str, Weights]) -> None:
    for name, views in _get_state_views(model, optimizer).items():
        if name in state:
            for view, array in zip(views, state[name], strict=True):
                view.copy_(torch.tensor(array + _get_state_offset(optimizer, name)))
    optimizer.param_groups[0]["lr"] = float(state["learning_rate"][0])


def _get_state_offset(optimizer: Optimizer, name: str) -> float:
    """Return the offset of slot `name` from Keras's value: `epsilon` for `square_sum`, else 0."""
    return float(optimizer.defaults["epsilon"]) if name == "square_sum" else 0


def _get_state_views(model: Model, optimizer: Optimizer) -> dict[str, list[Tensor]]:
    """Return views of the weights and their optimizer variables, in Keras's layout."""
    tensors = {"weights": list(model.state_dict().values())}
    for parameter in model.parameters():
        for name, tensor in optimizer.state[parameter].items():
            if tensor.shape == parameter.shape:
                tensors.setdefault(name, []).append(tensor)
    return {
        name: [tensor.permute(KERAS_AXES[tensor.ndim]) for tensor in tensors[name]]
        for name in tensors
    }
