"""Instrumented conditions behave as written, and record how close they came to changing."""

import ast
import builtins
import datetime
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from parity.protocol.conditions import Branch
from parity.runner.condition_rewriting import HOOKS
from torch_side._checks.script.conditions import ConditionRecorder
from torch_side._checks.script.switch import HookSwitch
from torch_side._checks.script.training import Training


@pytest.fixture
def training():
    training = Training()
    training.epoch = 1
    training.trained = SimpleNamespace(optimizer=None)
    return training


@pytest.fixture
def run_source(training, monkeypatch):
    """Return a function that runs instrumented source, and returns its variable `result`."""
    monkeypatch.setattr(builtins, HOOKS, None, raising=False)
    recorder = ConditionRecorder(HookSwitch(), lambda: training)

    def run(source):
        tree = ast.fix_missing_locations(recorder.transform(ast.parse(source), "train.py"))
        namespace = {"np": np, "torch": torch, "datetime": datetime}
        exec(compile(tree, "train.py", "exec"), namespace)
        return namespace.get("result")

    return run


@pytest.mark.parametrize(
    "source",
    [
        "items = [3, 1]; result = 0 < items.pop() < items.pop() <= 2, items",
        "items = []; result = 0 < len(items) < items[0]",
        "result = [] or 'text' and None or 0.0",
        "result = [n for n in range(9) if n % 2 if not 2 < n < 6]",
        "result = min(1, 1.0), max(1, 1.0), min(float('nan'), 1) != 1, max(*[1, 2], 0)",
        "max = lambda a, b: a + b; result = max(1, 2)",
        "result = 3 in iter([1, 3]), 'a' not in 'abc', None is not None, 2 in {2: 0}",
        "class Options:\n    low = 1\n    valid = 0 < low < 2\nresult = Options.valid",
        "result = (torch.arange(3.0) > 1).tolist(), (np.zeros(0) > 0).tolist()",
        "result = 0\nwhile (result := result + 1) < 5 and True: pass",
    ],
)
def test_instrumented_code_has_the_original_result(run_source, source):
    namespace = {"np": np, "torch": torch}
    exec(source, namespace)
    assert repr(run_source(source)) == repr(namespace["result"])


@pytest.mark.parametrize(
    ("expression", "kind", "distance"),
    [
        ("3 >= 5", "integer", 2),
        ("3 > 5", "integer", 3),
        ("5 >= 5", "integer", 1),
        ("7 in (1, 9)", "integer", 2),
        ("4 % 3", "integer", 1),
        ("torch.tensor(0.5) < 2", "float", 1.5),
        ("datetime.timedelta(seconds=1) > datetime.timedelta(seconds=4)", "float", 3),
        ("(torch.ones(2) == 2).any()", "array", None),
        ("torch.isnan(torch.ones(()))", "flag", None),
        ("'cpu' == 'cuda'", "flag", None),
    ],
)
def test_trace_has_the_distance_to_the_other_outcome(
    run_source, training, expression, kind, distance
):
    run_source(f"if {expression}: pass")
    [trace] = [trace for trace in training.conditions.values() if trace.outcomes]
    assert trace.kind == kind
    assert [approach.distance for approach in trace.approaches.values()] == [distance] * bool(
        distance
    )


def test_forced_loop_condition_ends(run_source, training):
    source = "result = 0\nwhile result < 0: result += 1"
    assert run_source(source) == 0
    [condition] = training.conditions
    training.forced_branch = Branch(condition, True)
    assert run_source(source) == 64
