"""`--seeds` with real processes. `tests/checks/seeds` tests the statistics and the report."""

import ast
import json
from dataclasses import replace
from pathlib import Path
from sys import executable

import pytest

import parity
from parity.checks.seeds import capacity
from parity.checks.seeds.pool import RunPool
from parity.protocol.scripts import FitShape, Request, Script
from parity.protocol.seeds import TrainingPlan
from parity.protocol.torch_records import SourceLocation
from parity.report.progress import ignore_progress
from tests.helpers.scripts import check_scripts, write_scripts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("preloaded")]

PLAN = TrainingPlan("val_loss", False, {}, FitShape(70, 10), None, True, torch_number=1)
SEPARABLE = {"X[:, 1] * X[:, 2] + rng.normal(size=100)": "X[:, 1]"}


def run_pool(paths, seed_count, plan=PLAN, timeout=120, show_progress=ignore_progress):
    keras, torch = (str(path.resolve()) for path in paths)
    request = Request(
        Script("keras", keras, []), Script("torch", torch, []), None, frozenset(), False
    )
    return RunPool(request, [plan], executable, timeout, show_progress).run_seeds(seed_count)


def test_correct_port_shows_no_difference_and_changes_no_file():
    saves = {
        "    val_loss, val": "    torch.save(model.state_dict(), 'last.pt')\n    val_loss, val"
    }
    report = check_scripts(torch=saves, seeds=3)
    assert report.verdict == "same"
    assert (report.seeds.differs, report.seeds.failures) == (False, [])
    for side in ("keras", "torch"):
        assert len(set(report.seeds.trainings[0].list_best_values(side))) == 3
    assert sorted(path.name for path in Path().iterdir()) == ["train_keras.py", "train_torch.py"]


def test_low_learning_rate_shows_a_worse_value(cli):
    paths = write_scripts(SEPARABLE, SEPARABLE | {"lr=0.1": "lr=0.01"})
    result = cli("check", *paths, "--seeds", 4, "--json", "--html", "report.html")
    document = json.loads(result.out)
    assert (result.code, document["verdict"]) == (1, "different")
    (training,) = document["seeds"]["trainings"]
    assert training["best_value_difference"]["low"] > 0
    assert [run["seed"] for run in training["torch"]] == [1, 2, 3, 4]
    assert "one curve for each seed: val_loss by epoch" in Path("report.html").read_text()


def test_each_training_has_the_curve_that_the_scripts_compute():
    """Zero weights and full batches remove all randomness, so both sides have equal curves."""
    keras = """\
import keras, numpy as np
x = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
y = x.sum(1, keepdims=True) + x[:, :1] ** 2
for rate in (0.1, 0.4):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(rate), "mse")
    stopper = keras.callbacks.EarlyStopping(patience=1, min_delta=0.05)
    model.fit(x[:16], y[:16], 16, 12, validation_data=(x[16:], y[16:]), callbacks=[stopper])
"""
    torch = """\
import torch, numpy as np
x = torch.tensor(np.random.default_rng(0).normal(size=(24, 3)).astype("float32"))
y = x.sum(1, keepdims=True) + x[:, :1] ** 2
for rate in (0.1, 0.4):
    model = torch.nn.Linear(3, 1)
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
    optimizer, best = torch.optim.SGD(model.parameters(), rate), float("inf")
    for epoch in range(12):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x[:16]), y[:16]).backward()
        optimizer.step()
        with torch.no_grad():
            total = ((model(x[16:]) - y[16:]) ** 2).sum().item()
        if total >= best - 0.4:
            break
        best = total
"""
    Path("original.py").write_text(keras)
    Path("port.py").write_text(torch)
    first, second = parity.check("original.py", "port.py", seeds=2).seeds.trainings
    for training in (first, second):
        assert training.curves["torch"][2] == pytest.approx(training.curves["keras"][1], rel=1e-4)
    assert first.list_stop_epochs("torch") != second.list_stop_epochs("torch")


SEEDED_KERAS = """\
import keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
seen = {"data": [float(tf.random.normal(())), float(keras.random.normal((), seed=1))]}
initializer = keras.initializers.GlorotUniform(seed=1)
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer=initializer)])
seen["weights"] = model.get_weights()[0].item()
dataset = tf.data.Dataset.range(20)
seen["split"] = [int(i) for i in dataset.shuffle(20, 1, reshuffle_each_iteration=False)]
seen["dataset order"] = [int(i) for i in dataset.shuffle(20, 1)]
dropout = keras.layers.Dropout(0.5, seed=1)

def record_batch(targets, outputs):
    seen["order"] = targets.numpy().tolist()
    seen["dropout"] = dropout(np.ones(30), training=True).numpy().tolist()
    return outputs * 0

model.compile("sgd", record_batch, run_eagerly=True)
model.fit(np.ones((20, 1)), np.arange(20))
seen["next split"] = np.random.permutation(20).tolist()
raise RuntimeError(seen)
"""

SEEDED_TORCH = """\
import random, numpy as np, torch
torch.manual_seed(0), np.random.seed(0), random.seed(0)
generator, rng = torch.Generator().manual_seed(1), np.random.default_rng(1)
seen = {"data": [torch.empty(()).normal_().item(), np.random.rand()]}
model = torch.nn.Sequential(torch.nn.Linear(1, 1))
model[0].bias.data.normal_()
seen["weights"], seen["bias"] = model[0].weight.item(), model[0].bias.item()
seen["split"] = torch.utils.data.random_split(range(20), [10, 10])[0].indices
loader = torch.utils.data.DataLoader(range(20), 20, shuffle=True, generator=generator)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(1):
    seen["global order"], seen["rng order"] = np.random.rand(), rng.random()
    seen["python order"] = random.random()
    seen["epoch order"] = np.random.default_rng(epoch).random()
    for batch in loader:
        seen["order"] = batch.tolist()
        seen["dropout"] = torch.nn.functional.dropout(torch.ones(30)).tolist()
        model(batch[:, None].float()).sum().backward()
        optimizer.step()
seen["next split"] = [torch.rand(()).item(), rng.random(), random.random(), np.random.rand()]
raise RuntimeError(seen)
"""


def test_seed_changes_the_training_of_a_seeded_script_and_not_its_data():
    paths = Path("original.py"), Path("port.py")
    paths[0].write_text(SEEDED_KERAS)
    paths[1].write_text(SEEDED_TORCH)
    line = SEEDED_TORCH.splitlines().index("for epoch in range(1):") + 1
    epoch_loop = SourceLocation(str(paths[1].resolve()), line)
    runs = run_pool(paths, 2, replace(PLAN, fit_number=2, torch_number=2, epoch_loop=epoch_loop))
    seen = [ast.literal_eval(run.error.partition("RuntimeError: ")[2].rstrip(".")) for run in runs]
    for first, second in (seen[:2], seen[2:]):
        equal = [name for name in first if first[name] == second[name]]
        assert equal == ["data", "split", "next split"]


def test_failed_and_hanging_runs_name_their_line_and_keep_the_other_runs(monkeypatch):
    monkeypatch.setattr(capacity, "count_cores", lambda: 1)
    fault = """\
        if seed == 1:
            raise ValueError("diverged")
        if seed == 2:
            threading.Event().wait()
        optimizer.step()"""
    read_seed = "import threading\nseed = __parity_value__.__self__.connection.request.seed\nbest,"
    paths = write_scripts(torch={"        optimizer.step()": fault, "\nbest,": f"\n{read_seed}"})
    lines = []
    *keras, raised, hung, finished = run_pool(paths, 3, timeout=5, show_progress=lines.append)
    assert all(run.curves and not run.error for run in (*keras, finished))
    assert '`raise ValueError("diverged")`, with ValueError: diverged' in raised.error
    line = paths[1].read_text().splitlines().index("            threading.Event().wait()") + 1
    assert f"waited for 5 seconds without progress at train_torch.py:{line}." in hung.error
    assert raised.curves == hung.curves == {}
    assert "real runs, 5 of 6 done: train_torch.py, seed 3, epoch 1" in lines
