"""Check ports that a library trains, and ports whose phases or inputs differ in form."""

import pytest

from tests.helpers.scripts import TORCH, apply_edits, check_scripts, get_finding_ids

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("preloaded")]

EPOCH_LOOP = TORCH[TORCH.index("best, wait, kept") :]
SKORCH = """\
from skorch import NeuralNetClassifier, callbacks
from skorch.dataset import ValidSplit
NeuralNetClassifier(
    model, criterion=criterion, lr=0.1, batch_size=16, max_epochs=10,
    iterator_train__shuffle=True, train_split=ValidSplit([(range(70), range(70, 100))]),
    callbacks=[
        callbacks.EarlyStopping(patience=3, threshold=0),
        callbacks.Checkpoint(load_best=True),
        callbacks.LRScheduler("ReduceLROnPlateau", "valid_loss", patience=1, threshold=0),
    ],
).fit(X, Y)
"""
SKORCH_ORIGINAL = {
    "patience=2, min_delta=1e-3, restore_best_weights=True)": (
        "patience=3, restore_best_weights=True), "
        "keras.callbacks.ReduceLROnPlateau(patience=2, min_delta=0)"
    ),
    "x_train, y_train, validation_data=(x_val, y_val)": "X, Y, validation_split=0.3",
}
TRANSFORMERS = """\
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments
class Classifier(nn.Sequential):
    def forward(self, features, labels):
        logits = self[0](features)
        return {"loss": criterion(logits, labels), "logits": logits}
rows = [{"features": features, "labels": int(label)} for features, label in zip(X, Y)]
arguments = TrainingArguments(
    "output", num_train_epochs=10, per_device_train_batch_size=16, optim="sgd", learning_rate=0.1,
    max_grad_norm=0, lr_scheduler_type="constant",
    eval_strategy="epoch", save_strategy="epoch", load_best_model_at_end=True,
)
stopper = EarlyStoppingCallback(2)
Trainer(Classifier(model), arguments, None, rows[:70], rows[70:], callbacks=[stopper]).train()
"""
NO_MIN_DELTA = {"min_delta=1e-3, ": ""}


def test_skorch_net_with_callbacks_and_internal_split_passes():
    report = check_scripts(SKORCH_ORIGINAL, {EPOCH_LOOP: SKORCH})
    assert report.verdict == "same", report


def test_skorch_fixes_pass_as_printed():
    original = SKORCH_ORIGINAL | {"SGD(0.1)": "Adam(0.1)"}
    optimizer, stopper = "optimizer=torch.optim.Adam", "patience=5, threshold=0"
    faults = {"patience=3, threshold=0": stopper, "iterator_train__shuffle=True": optimizer}
    port = apply_edits(SKORCH, faults | {"callbacks.Checkpoint(load_best=True),": ""})
    report = check_scripts(original, {EPOCH_LOOP: port})
    findings = {finding.name: finding for finding in report.findings}
    assert sorted(findings) == ["epsilon-placement", "no-restore", "patience", "shuffle"], report
    shuffling = findings["shuffle"].fix.split()[1]
    fixes = {
        optimizer: f"{findings['epsilon-placement'].snippet}, {shuffling}",
        stopper: findings["patience"].snippet,
    }
    check_scripts(original, {EPOCH_LOOP: apply_edits(port, fixes)}).assert_passed()


def test_transformers_trainer_passes():
    report = check_scripts(NO_MIN_DELTA, {EPOCH_LOOP: TRANSFORMERS})
    assert report.verdict == "same", report


def test_transformers_default_clipping_and_schedule_are_reported():
    edits = {
        '    max_grad_norm=0, lr_scheduler_type="constant",\n': "",
        ", load_best_model_at_end=True": "",
        "EarlyStoppingCallback(2)": "KerasEarlyStopping(patience=2, restore_best_weights=True)",
        "stopper = ": "from torch_side.transformers import KerasEarlyStopping\nstopper = ",
    }
    report = check_scripts(NO_MIN_DELTA, {EPOCH_LOOP: apply_edits(TRANSFORMERS, edits)})
    assert sorted(get_finding_ids(report)) == ["update/clipping", "update/schedule"], report
    assert "max_grad_norm=0" in str(report)
    assert "lr_scheduler_type='constant'" in str(report)


def test_phase_loop_without_eval_is_reported_at_shared_call():
    phase_loop = """\
for epoch in range(2):
    for phase, batches in [("train", train), ("val", validation)]:
        total = 0
        for x, y in batches:
            loss = criterion(model(x), y)
            total += loss.item() * len(x)
            if phase == "train":
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        print(phase, total / len(batches.dataset))
"""
    report = check_scripts(
        {'"tanh"), ': '"tanh"), keras.layers.Dropout(0.3), ', "10, callbacks=callbacks": "2"},
        {"nn.Tanh(), ": "nn.Tanh(), nn.Dropout(0.3), ", EPOCH_LOOP: phase_loop},
    )
    assert get_finding_ids(report) == ["validation/missing-eval"], report
    assert "loss = criterion(model(x), y)" in str(report)


def test_validation_sequences_of_another_length_pass():
    split = "X[:70], Y[:70], X[70:], Y[70:]"
    sequences = {split: "X[:70, :, None], Y[:70], X[70:, :3, None], Y[70:]"}
    pooling = 'Input((None, 1)), keras.layers.Dense(8, "tanh"), keras.layers.GlobalAvgPool1D()'
    mean_module = "class Mean(nn.Module):\n    def forward(self, x):\n        return x.mean(1)\n"
    report = check_scripts(
        sequences | {'Input((4,)), keras.layers.Dense(8, "tanh")': pooling},
        sequences
        | {
            "nn.Linear(4, 8), nn.Tanh()": "nn.Linear(1, 8), nn.Tanh(), Mean()",
            "def loader(": f"{mean_module}def loader(",
        },
    )
    assert report.verdict == "same", report


def test_one_tensor_for_several_keras_inputs_passes():
    functional_model = """\
inputs = [keras.Input((1,)), keras.Input((3,))]
model = keras.Model(inputs, model.layers[1](model.layers[0](keras.layers.concatenate(inputs))))
x_train, x_val = ([x[:, :1], x[:, 1:]] for x in (x_train, x_val))
model.compile("""
    report = check_scripts({"model.compile(": functional_model})
    assert report.verdict == "same", report


@pytest.mark.parametrize(
    ("monitor", "expected"), [("val_loss", []), ("val_error", ["validation/monitor"])]
)
def test_metrics_that_one_comprehension_computes_are_told_apart(monitor, expected):
    totals = '{"val_loss": total, "val_error": len(validation.dataset) - correct}'
    edits = {
        "total / len(validation.dataset), correct / len(validation.dataset)": (
            f"{{name: value / len(validation.dataset) for name, value in {totals}.items()}}"
        ),
        "val_loss, val_accuracy = evaluate(model)": (
            f"val_loss = operator.itemgetter({monitor!r})(evaluate(model))"
        ),
        "import copy, ": "import copy, operator, ",
    }
    report = check_scripts(torch=edits)
    assert get_finding_ids(report) == expected, report


def test_model_that_is_called_in_parts_has_one_validation():
    edits = {
        "optimizer = torch": "body, head = model[:2], model[2]\noptimizer = torch",
        "logits = model(x)": "features = body(x)\n            logits = head(features)",
        "criterion(model(x), y)": "criterion(head(body(x)), y)",
    }
    report = check_scripts(torch=edits)
    assert report.verdict == "same", report
    assert "validation" not in report.unseen


@pytest.mark.parametrize(
    ("metric", "verdict"), [("val_accuracy", "same"), ("val_loss", "different")]
)
def test_stopper_and_scheduler_on_two_metrics_in_a_short_training(metric, verdict):
    callbacks = "'val_accuracy', patience=2), keras.callbacks.ReduceLROnPlateau(patience=1)"
    keras = {"patience=2, min_delta=1e-3, restore_best_weights=True)": callbacks, "=10,": "=4,"}
    loop = EPOCH_LOOP[EPOCH_LOOP.index("for epoch") : EPOCH_LOOP.index("    if val_loss")]
    port = f"""\
scheduler = torch_side.ReduceLROnPlateau(optimizer, patience=1)
stopper = torch_side.EarlyStopping(model, {metric!r}, patience=2)
stopper.begin()
{loop.replace("10", "4")}    logs = dict(val_loss=val_loss, val_accuracy=val_accuracy)
    scheduler.step(logs)
    if stopper.step(logs):
        break
"""
    report = check_scripts(keras, {EPOCH_LOOP: port})
    assert report.verdict == verdict, report
