import collections
import csv
import functools
import io
import itertools
import json
import logging
import os
import random
import sys
import threading
import types
from os import remove

import numpy as np
import pytest
import torch

import torch_side
from parity.core.ownership import is_user_code
from parity.isolation.reachable_state import ReachableState
from parity.isolation.scratch_files import isolate_files


class Tensors:
    def is_supported(self, value):
        return isinstance(value, torch.Tensor)

    def save_value(self, value):
        copy = value.detach().clone()
        return lambda: value.data.copy_(copy)


def assert_repeats(step, calls=3):
    """Assert that `step`, which returns the state that it changed, repeats after a restore."""
    state = ReachableState([step], [Tensors()])
    first = [step() for _ in range(calls)]
    assert first[0] != first[-1]
    for _ in range(2):
        state.restore()
        assert [step() for _ in range(calls)] == first


def run_script(source, **names):
    exec(source, names)
    return names


COUNTERS = {
    "list": "n = [0]\ndef step(): n[0] += 1; return n[0]",
    "global": "n = 0\ndef step():\n global n; n += 1; return n",
    "globals()": "n = 0\ndef step(): globals()['n'] += 1; return globals()['n']",
    "new global": "def step():\n global n; n = globals().get('n', 0) + 1; return n",
    "nested code": "n = []\ndef step(): return (lambda: n.append(1) or len(n))()",
    "nonlocal": "def f(n):\n def step():\n  nonlocal n; n += 1; return n\n return step\n"
    "step = f(0)",
    "class": "class C: n = 0\ndef step(): C.n += 1; return C.n",
    "new in class": "class C: pass\ndef step(): C.n = getattr(C, 'n', 0) + 1; return C.n",
    "base class": "class B: n = []\nclass C(B): pass\nc = C()\n"
    "step = lambda: c.n.append(1) or c.n[:]",
    "property": "n = []\nclass C:\n @property\n def p(s): n.append(1); return len(n)\n"
    "c = C()\nstep = lambda: c.p",
    "slots": "class C:\n __slots__ = 'n'\n def __call__(s): s.n = getattr(s, 'n', 0) + 1; "
    "return s.n\nstep = C()",
    "function attribute": "def step(): step.n += 1; return step.n\nstep.n = 0",
    "default": "def step(n=[], *, m=[]): n.append(1); m.append(1); return len(n), len(m)",
    "decorated": "n = []\n@torch.no_grad()\ndef step(): n.append(1); return len(n)",
    "built-in method": "pop = [1, 2, 3].pop\nstep = lambda: pop()",
    "count": "n = itertools.count()\nstep = lambda: next(n)",
    "count as default": "def step(n=itertools.count()): return next(n)",
    "generator": "def g(): yield from range(9)\nn = {'g': g()}\nstep = lambda: next(n['g'])",
    "list iterator": "n = [iter([1, 2, 3])]\nstep = lambda: next(n[0])",
    "array": "n = np.array([0, np.nan])\ndef step(): n[0] += 1; return float(n[0])",
    "random": "step = functools.partial(random.Random(0).random)",
    "generator of numpy": "r = np.random.default_rng(0)\nstep = lambda: r.normal()",
    "random state": "r = np.random.RandomState(0)\nstep = lambda: r.normal()",
    "deque": "n = collections.deque(maxlen=5)\ndef step(): n.append(1); return len(n)",
    "set": "n = set()\ndef step(): n.add(len(n)); return len(n)",
    "defaultdict": "n = collections.defaultdict(int)\ndef step(): n[0] += 1; return n[0]",
    "StringIO": "n = io.StringIO()\ndef step(): n.write('x'); return n.getvalue()",
}


@pytest.mark.parametrize("name", COUNTERS)
def test_restore_resets_a_counter(name):
    libraries = [collections, functools, io, itertools, random, torch]
    names = run_script(
        COUNTERS[name], np=np, __name__="script", **{m.__name__: m for m in libraries}
    )
    assert_repeats(names["step"])


def test_restore_resets_a_user_module(monkeypatch):
    config = types.ModuleType("my_config")
    config.step = 0
    monkeypatch.setitem(sys.modules, "my_config", config)
    assert_repeats(run_script("def step(): c.step += 1; return c.step", c=config)["step"])
    assert_repeats(
        run_script("def step(): import my_config as c; c.step += 1; return c.step")["step"]
    )


def create_training(lr=0.1):
    model = torch.nn.Linear(2, 1)
    return model, torch.optim.Adam(model.parameters(), lr=lr)


def step_scheduler(scheduler):
    scheduler.optimizer.step()
    scheduler.step()
    return float(scheduler.optimizer.param_groups[0]["lr"]), scheduler.last_epoch


@pytest.mark.parametrize("tensor_lr", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda scheduler: lambda: step_scheduler(scheduler),
        lambda scheduler: functools.partial(step_scheduler, scheduler),
        lambda scheduler: types.MethodType(step_scheduler, scheduler),
        lambda scheduler: run_script(
            "h = lambda: a(s)\nf = lambda: h()", a=step_scheduler, s=scheduler
        )["f"],
    ],
    ids=["lambda", "partial", "bound method", "global helper"],
)
def test_restore_resets_a_scheduler(wrap, tensor_lr):
    _, optimizer = create_training(torch.tensor(0.1) if tensor_lr else 0.1)
    assert_repeats(wrap(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)))


def test_restore_resets_an_averaged_model_and_a_scaler():
    model, optimizer = create_training()
    averaged = torch.optim.swa_utils.AveragedModel(model)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)

    def step():
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(2)).square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        averaged.update_parameters(model)
        return averaged.module.bias.item(), int(averaged.n_averaged), scaler.get_scale()

    assert_repeats(step)


def test_restore_resets_torch_side_callbacks(tmp_path):
    model, optimizer = create_training()
    plateau = torch_side.ReduceLROnPlateau(optimizer, patience=1)
    stopper = torch_side.EarlyStopping(model, patience=2, restore_best_weights=True)
    checkpoint = torch_side.ModelCheckpoint(model, tmp_path / "best.pt")
    stopper.begin()

    def step():
        logs = {"val_loss": 1.0}
        plateau.step(logs)
        return optimizer.param_groups[0]["lr"], stopper.step(logs), checkpoint.step(logs)

    assert_repeats(step)


def test_a_lazy_module_can_be_called_again():
    model = torch.nn.LazyLinear(1)
    state = ReachableState([model], skip=torch.is_tensor)
    first = model(torch.ones(2))
    state.restore()
    assert model(torch.ones(2)) == first


def test_nested_states_restore_shared_iterators():
    counter = itertools.count()
    holder = types.SimpleNamespace(a=counter, b=counter)
    outer = ReachableState([holder])
    assert [next(holder.a), next(holder.b)] == [0, 1]
    inner = ReachableState([holder])
    assert next(holder.a) == 2
    inner.restore()
    assert next(holder.b) == 2
    outer.restore()
    assert [next(holder.a), next(holder.b)] == [0, 1]


def test_a_generator_still_supports_send():
    def echo():
        value = None
        while True:
            value = yield value

    holder = [echo()]
    next(holder[0])
    ReachableState([holder])
    assert holder[0].send(3) == 3


@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
def test_order_is_restored(cls):
    mapping = cls(a=1, b=2)
    state = ReachableState([mapping])
    mapping["a"] = mapping.pop("a")
    state.restore()
    assert list(mapping) == ["a", "b"]


def test_restore_calls_no_overridden_method():
    class Guarded(dict):
        def fail(self, *_):
            raise AssertionError("a hook ran")

        __setattr__ = __getattr__ = __setitem__ = __eq__ = __iter__ = clear = fail

    guarded = Guarded(a=1)
    state = ReachableState([[guarded]])
    vars(guarded)["new"] = 1
    dict.update(guarded, a=2, b=3)
    state.restore()
    assert (vars(guarded), list(guarded.items())) == ({}, [("a", 1)])


def test_excluded_objects_are_not_traversed():
    service = types.SimpleNamespace(lock=threading.Lock(), calls=[])
    foreign = types.SimpleNamespace(calls=[])
    logger = logging.Logger("not entered")
    large = np.zeros(11)
    data = [[]] + [0] * 100_000
    roots = [service, foreign, logger, large, data]
    state = ReachableState(roots, skip=lambda value: value is foreign, largest_array=10)
    for changed in (service.calls, foreign.calls, logger.filters, data[0], data):
        changed.append(1)
    large[0] = 1
    state.restore()
    assert service.calls == foreign.calls == logger.filters == data[0] == [1]
    assert large[0] == 1
    assert len(data) == 100_001


def test_deep_nesting_lists_each_value_once():
    tensor = torch.zeros(1)
    chain = [tensor]
    for _ in range(5000):
        chain = [chain, tensor]
    assert list(map(id, ReachableState([chain], [Tensors()]).values)) == [id(tensor)]


def test_writable_files_are_listed_and_read_offsets_restored(tmp_path):
    handler = logging.FileHandler(tmp_path / "log")
    (tmp_path / "input").write_text("a\nb\n")
    with (
        (tmp_path / "rows").open("w") as rows,
        (tmp_path / "input").open() as source,
        open(os.devnull, "w") as device,  # noqa: PTH123
    ):
        state = ReachableState([csv.DictWriter(rows, ["a"]), source, device, sys.stdout])
        assert set(state.open_files) == {rows, handler.stream}
        source.readline()
        state.restore()
        assert source.readline() == "a\n"
    handler.close()


def test_restoring_does_not_undo_the_redirection_of_files(tmp_path):
    path = tmp_path / "best.pt"
    path.touch()

    def step():
        remove(path)  # noqa: PTH107

    state = ReachableState([step])
    with isolate_files() as scratch, scratch.active():
        state.restore()
        step()
    assert path.exists()


def test_is_user_code_excludes_libraries():
    for subject in (Tensors, Tensors().is_supported, step_scheduler, __file__, "<stdin>"):
        assert is_user_code(subject), subject
    libraries = (json, sys, json.dumps, dict, len, torch.nn.Linear, torch._C._nn, torch.ops)
    for subject in (*libraries, torch_side.Adam, ReachableState, np.__file__, "<frozen os>"):
        assert not is_user_code(subject), subject


def test_package_that_pip_installed_into_a_target_directory_is_no_user_code(tmp_path):
    (tmp_path / "plots-1.0.dist-info").mkdir()
    (tmp_path / "plots-1.0.dist-info/RECORD").write_text("plots/core.py,sha256=a,1\nsix.py,,\n")
    names = "plots/core.py", "six.py", "train.py", "models/core.py"
    assert [is_user_code(tmp_path / name) for name in names] == [False, False, True, True]
