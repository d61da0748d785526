"""Run small scripts under the real hooks. Each runs in a fork, because the hooks are permanent."""

import ast
import importlib
import os
import pickle
import textwrap
import traceback
import warnings
from enum import Enum

import pytest
import torch
import torch._dynamo  # Optimizers import it lazily, which would take seconds in each fork.

from parity.protocol.scripts import UnsupportedScriptError
from torch_side._checks.script.hooks import Hooks
from torch_side._checks.script.run import ScriptRun
from torch_side._checks.script.tracer import ScriptTracer
from torch_side._checks.script.trainers import trace_trainers
from torch_side._checks.script.training import Training

SETUP = """
import torch
from torch import nn
model = nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.ones(4, 2)
def train_step():
    optimizer.zero_grad()
    model(x).mean().backward()
    optimizer.step()
"""
TWO_EPOCHS = """
for epoch in range(2):
    for batch in range(2):
        train_step()
    with torch.no_grad():
        model(x)
"""
EPOCH_EVENTS = ["step", "last step", "evaluation"]
TWO_EPOCH_EVENTS = ["begin", *EPOCH_EVENTS, "epoch", *EPOCH_EVENTS, "end"]


class EventRun(ScriptRun):
    def __init__(self):
        super().__init__(Training())
        self.events = []

    def on_training_begin(self):
        self.events.append("begin")

    def on_training_end(self):
        self.events.append("end")

    def on_epoch_begin(self):
        self.events.append("epoch")

    def on_step_end(self, tape, ends_epoch):
        self.events.append("last step" if ends_epoch else "step")

    def run_evaluation(self, call):
        self.events.append("evaluation")
        return call.run()

    def reject_script(self, error):
        raise error


def run_in_fork(function):
    """Return the result of `function`, or raise its exception."""
    read_end, write_end = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # For threads left by other tests.
        process_id = os.fork()
    if not process_id:
        try:
            torch.set_num_threads(1)
            os.write(write_end, pickle.dumps(function()))
        except Exception as error:
            traceback.print_exc()
            os.write(write_end, pickle.dumps(error))
        finally:
            os._exit(0)
    os.close(write_end)
    with os.fdopen(read_end, "rb") as pipe:
        result = pickle.load(pipe)
    os.waitpid(process_id, 0)
    if isinstance(result, Exception):
        raise result
    return result


@pytest.fixture
def trace_script(tmp_path):
    """Return a function that traces SETUP and `source`, and returns the script's `result`.

    The script has the globals `tracer`, `run` and `EventRun`. `result` defaults to the events.
    """

    def trace(source):
        path = tmp_path / "train.py"
        path.write_text(SETUP + textwrap.dedent(source))

        def execute():
            if getattr(torch.optim.SGD.step, "hooked", False):  # By an earlier test's optimizer.
                torch.optim.SGD.step = torch.optim.SGD.step.__wrapped__
            run = EventRun()
            tracer = ScriptTracer(run)
            tree = tracer.rewriter.transform(ast.parse(path.read_text()), str(path))
            code = compile(ast.fix_missing_locations(tree), str(path), "exec")
            namespace = {"tracer": tracer, "run": run, "EventRun": EventRun, "result": run.events}
            # torch wraps `step` once per class, and an earlier test may have created an SGD.
            if getattr(torch.optim.SGD.step, "hooked", False):
                torch.optim.SGD.step = torch.optim.SGD.step.__wrapped__
            namespace["__file__"] = str(path)
            trace_trainers(tracer)
            Hooks(tracer).install()
            exec(code, namespace)
            return namespace["result"]

        return run_in_fork(execute)

    return trace


def test_batch_loop_delimits_epochs(trace_script):
    assert trace_script(TWO_EPOCHS) == TWO_EPOCH_EVENTS


def test_evaluation_before_training_is_ignored(trace_script):
    source = "for batch in range(2):\n    with torch.no_grad():\n        model(x)"
    assert trace_script(source + TWO_EPOCHS) == TWO_EPOCH_EVENTS


def test_epoch_size_delimits_epochs_of_single_loop(trace_script):
    source = """
        run.training.loops.fit = run.training.loops.fit._replace(epoch_size=8)
        for step in range(4):
            train_step()
    """
    assert trace_script(source) == [
        "begin",
        "step",
        "last step",
        "epoch",
        "step",
        "last step",
        "end",
    ]


def test_max_epoch_steps_ends_batch_loop(trace_script):
    source = "run.max_epoch_steps = 2" + TWO_EPOCHS.replace("batch in range(2)", "_ in range(9)")
    assert trace_script(source) == TWO_EPOCH_EVENTS


def test_second_call_within_batch_loop_is_not_an_evaluation(trace_script):
    source = TWO_EPOCHS.replace(
        "train_step()", "train_step()\n        with torch.no_grad(): model(x)"
    )
    assert trace_script(source) == TWO_EPOCH_EVENTS


def test_named_loop_items_are_separate_evaluation_passes(trace_script):
    source = """
        for epoch in range(1):
            for batch in range(2):
                train_step()
            for split in ("validation", "test"):
                model(x)
            for batch in range(2):
                model(x[:3])
        result = [evaluation.sizes for evaluation in run.training.evaluations.passes.values()]
    """
    assert trace_script(source) == [[4], [4], [3, 3]]


RUN_PHASE = """
def run_phase(is_training):
    for batch in range(2):
        loss = model(x).mean()
        if is_training:
            loss.backward()
            optimizer.step()
for epoch in range(2):
"""


@pytest.mark.parametrize(
    "epoch_body",
    [
        "for phase in ['train', 'val']: run_phase(phase == 'train')",
        "for name, is_training in {'train': True, 'val': False}.items(): run_phase(is_training)",
        "for index in range(2): model.train(not index); run_phase(not index)",
        "run_phase(True); run_phase(False)",
    ],
)
def test_validation_may_share_the_call_of_the_step(trace_script, epoch_body):
    epoch = [*EPOCH_EVENTS, "evaluation"]
    assert trace_script(f"{RUN_PHASE}    {epoch_body}") == ["begin", *epoch, "epoch", *epoch, "end"]


def test_update_in_second_phase_is_rejected(trace_script):
    with pytest.raises(UnsupportedScriptError, match="two kinds of step"):
        trace_script(f"{RUN_PHASE}    for phase in ['train', 'val']: run_phase(True)")


def test_step_may_have_another_caller_in_a_later_epoch(trace_script):
    source = f"{RUN_PHASE}    run_phase(True) if epoch else run_phase(True)"
    assert trace_script(source).count("last step") == 2


# Sample n has the value n, and `result` lists the samples that the model receives.
RECORD_SAMPLES = """
x = torch.arange(8.0).repeat(2, 1).T
result = []
model.register_forward_pre_hook(lambda _, inputs: result.append(int(inputs[0][0, 0])))
"""
TRAINERS = {
    "skorch": """
from skorch import NeuralNetRegressor
from skorch.dataset import Dataset
from skorch.helper import predefined_split
split = predefined_split(Dataset(x + 10, x[:, :1]))
NeuralNetRegressor(model, batch_size=1, max_epochs=2, train_split=split).fit(x, x[:, :1])
""",
    "transformers.trainer": """
from transformers import Trainer, TrainingArguments
class Regressor(nn.Sequential):
    def forward(self, features, labels):
        return {"loss": nn.functional.mse_loss(self[0](features), labels)}
class OrderedTrainer(Trainer):
    def _get_train_sampler(self, *_):
        return range(len(x))
training, validation = ([{"features": r, "labels": r[:1]} for r in rows] for rows in (x, x + 10))
arguments = TrainingArguments(
    __file__ + ".output", num_train_epochs=2, per_device_train_batch_size=1,
    per_device_eval_batch_size=1, eval_strategy="epoch", save_strategy="no",
)
OrderedTrainer(Regressor(model), arguments, None, training, validation).train()
""",
}


@pytest.fixture(params=TRAINERS)
def trainer_source(request):
    importlib.import_module(request.param)  # Once for all forks.
    return RECORD_SAMPLES + TRAINERS[request.param]


@pytest.mark.slow
@pytest.mark.third_party_warnings
def test_trainer_skips_to_extra_batches(trace_script, trainer_source):
    limits = """
run.max_epoch_steps, run.extra_steps = 2, [4, 7]
run.max_pass_batches, run.extra_pass_batches = 1, [5]
"""
    assert trace_script(limits + trainer_source) == [0, 1, 4, 7, 10, 15] * 2


@pytest.mark.slow
@pytest.mark.third_party_warnings
def test_trainer_stops_after_epoch_on_request(trace_script, trainer_source):
    source = f"run.training.loops.request_stop(){trainer_source}result = run.events"
    expected = ["begin", *["step"] * 7, "last step", *["evaluation"] * 8, "end"]
    assert trace_script(source) == expected


@pytest.mark.slow
@pytest.mark.third_party_warnings
def test_transformers_evaluation_within_epoch_is_rejected(trace_script):
    source = TRAINERS["transformers.trainer"].replace('"epoch"', '"steps", eval_steps=3')
    with pytest.raises(UnsupportedScriptError, match="validates within its epochs"):
        trace_script(RECORD_SAMPLES + source)


@pytest.mark.slow
@pytest.mark.third_party_warnings
def test_transformers_accumulation_factor_is_excluded_from_loss(trace_script):
    source = TRAINERS["transformers.trainer"].replace(
        "num_train", "gradient_accumulation_steps=2, num_train"
    )
    record_ratios = """
ratios = set()
run.on_step_end = lambda tape, _: ratios.add(tape.loss_value / tape.backward_value)
"""
    assert trace_script(f"{record_ratios}{RECORD_SAMPLES}{source}result = ratios") == {2}


def test_loss_scaling_in_backward_call_is_excluded_from_loss(trace_script):
    source = """
        loss = model(x).mean()
        (loss / 4).backward()
        result = run.training.step.tape.loss_value, loss.item()
    """
    actual, expected = trace_script(source)
    assert actual == expected


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("model.weight.sum().backward()", "does not come from calling an nn.Module"),
        ("(model(x) * nn.Parameter(x)).sum().backward()", "belong to no module"),
        ("train_step(); model.weight.sum().backward()", "several backward passes"),
        ("train_step(); torch.optim.SGD(model.parameters()).step()", "two optimizers"),
    ],
)
def test_unsupported_step_is_rejected(trace_script, source, reason):
    with pytest.raises(UnsupportedScriptError, match=reason):
        trace_script(source)


def test_trained_model_is_smallest_module_with_all_used_parameters(trace_script):
    source = """
        head = nn.Linear(1, 1)
        both = nn.ModuleList([model, head])
        superset = nn.ModuleList([both, nn.Linear(1, 1)])
        optimizer = torch.optim.SGD(both.parameters())
        unrelated = torch.optim.SGD(superset[1].parameters())
        head(model(x)).mean().backward()
        trained = run.training.trained
        result = trained.model is both, trained.optimizer is optimizer
    """
    assert trace_script(source) == (True, True)


def test_called_modules_without_common_parent_form_the_model(trace_script):
    source = """
        head = nn.Linear(1, 1)
        head(model(x)).mean().backward()
        result = list(run.training.trained.model) == [model, head]
    """
    assert trace_script(source)


def test_new_training_is_traced_independently(trace_script):
    second_setup = "second = EventRun()\ntracer.set_run(second)" + SETUP
    summary = """
first_model = run.training.trained.model
result = run.events, second.events, run.training.epoch, first_model is second.training.trained.model
"""
    result = trace_script(TWO_EPOCHS + second_setup + TWO_EPOCHS + summary)
    assert result == (TWO_EPOCH_EVENTS, TWO_EPOCH_EVENTS, 2, False)


def test_trainings_share_no_mutable_state():
    def collect_mutable_ids(value):
        if isinstance(value, dict | list | set):
            return {id(value)}
        if not type(value).__module__.startswith("torch_side") or isinstance(value, Enum):
            return set()
        return {id(value)}.union(*map(collect_mutable_ids, vars(value).values()))

    first, second = Training(), Training()
    assert id(first.evaluations.passes) in collect_mutable_ids(first)
    assert collect_mutable_ids(first).isdisjoint(collect_mutable_ids(second))
