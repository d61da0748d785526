"""Each script-only cause is injected as a fault, and must be the only finding."""

import re
from typing import NamedTuple

import pytest

from parity.checks import causes
from parity.checks.findings import SCRIPT_TERMS, Cause
from parity.checks.scripts import workers
from parity.checks.scripts.workers import start_process
from scripts.generate_tables import render_template
from tests.checks.scripts.trainings import LEAK_CASES
from tests.helpers.marks import mark_repeated_kinds_slow
from tests.helpers.scripts import check_scripts, get_finding_ids

pytestmark = pytest.mark.usefixtures("preloaded")

TRAIN = "train = loader(x_train, y_train,"
VALIDATE = "    val_loss, val_accuracy = evaluate(model)\n"
STEP = "        optimizer.step()\n"
FIT_DATA = "x_train, y_train, validation_data"
STOPPER = "keras.callbacks.EarlyStopping(patience=2, min_delta=1e-3, restore_best_weights=True)"
CHECKPOINT = "keras.callbacks.ModelCheckpoint('a.keras', save_best_only=True)"
PLATEAU = "keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5)"
TORCH_PLATEAU = {
    "criterion = ": "scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "
    "patience=1, factor=0.5)\ncriterion = ",
    VALIDATE: f"{VALIDATE}    scheduler.step(val_loss)\n",
}
TORCH_NOISE = {"model(x), y)": "model(x + torch.tensor(rng.normal(size=x.shape)).float()), y)"}
KERAS_NOISE = {
    "model.fit(": "import tensorflow as tf\n"
    "noisy = tf.data.Dataset.from_tensor_slices((x_train, y_train)).shuffle(70).batch(16)\n"
    "noisy = noisy.map(lambda x, y: (x + tf.random.normal(tf.shape(x)), y))\nmodel.fit(",
    FIT_DATA: "noisy, validation_data",
}

EMULATE_KERAS_2_15 = {
    "callbacks = [": "import keras_side.scripts.serving as serving\n"
    "serving.get_release = lambda: 'keras-2.15'\n"
    "restore = keras.callbacks.EarlyStopping.on_train_end\n"
    "keras.callbacks.EarlyStopping.on_train_end = lambda s, _: s.stopped_epoch and restore(s)\n"
    "callbacks = [",
}
RESCALE_IN_PLACE = {VALIDATE: f"{VALIDATE}    train.dataset.tensors[0].mul_(0.9 if epoch else 1)\n"}
KERAS_GENERATOR = {
    "model.fit(": "def batches():\n    while True:\n"
    "        for rows in np.split(rng.permutation(70), [16, 32, 48, 64]):\n"
    "            yield x_train[rows], y_train[rows]\nmodel.fit(",
    FIT_DATA: "batches(), steps_per_epoch=5, validation_data",
}
MORE_DATA = {
    "size=(100, 4)": "size=(270, 4)",
    "size=100": "size=270",
    "X[:70], Y[:70], X[70:], Y[70:]": "X[30:], Y[30:], X[:30], Y[:30]",
}
SMALL_BUFFER = {
    "model.fit(": "import tensorflow as tf\nrows = y_train.argsort()\n"
    "data = tf.data.Dataset.from_tensor_slices((x_train[rows], y_train[rows]))\nmodel.fit(",
    FIT_DATA: "data.shuffle(2).batch(16), validation_data",
}

CHECKPOINT_AND_LAST = {
    "restore_best_weights=True)": f"), {CHECKPOINT}",
    "": "model.save('last.keras')",
}
KEEP_LOWEST_LOSS = {
    "kept = copy.deepcopy(model.state_dict())": "pass",
    "for epoch": "lowest = best\nfor epoch",
    "    if val_loss <": "    if val_loss < lowest:\n"
    "        lowest, kept = val_loss, copy.deepcopy(model.state_dict())\n    if val_loss <",
}
SAVE_BEST_AND_LAST = "torch.save(kept, '{best}.pt')\ntorch.save(model.state_dict(), '{last}.pt')"
COPY_BEST_TO_LAST = "import shutil\nshutil.copy('a.pt', 'last.pt')"
LOAD_B = "model.load_state_dict(torch.load('b.pt'))"
UNKNOWN_FIT_PARAMETER = {
    "model.fit(": "import keras_side.scripts.fit_parameters as parameters\n"
    "parameters.IRRELEVANT -= {'verbose'}\nmodel.fit(",
    "epochs=10": "epochs=10, verbose=0",
}
HALVE_RATE = "keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)"
UNSIMULATED_HOOK = {
    "model.fit(": "import keras_side.scripts.batch_hooks as hooks\nhooks._MAX_STEPS = 10\n"
    "callbacks.append(keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: 0))\n"
    "model.fit(",
}


class FaultCase(NamedTuple):
    cause: Cause
    torch: dict = None
    keras: dict = None
    options: dict = None
    preceding: tuple = ()  # The names of other findings that the fault causes.


FAULT_CASES = {
    "fewer samples": FaultCase(
        causes.SAMPLES, {TRAIN: "train = loader(x_train[:40], y_train[:40],"}
    ),
    "first rows held out": FaultCase(
        causes.SPLIT, {"X[:70], Y[:70], X[70:], Y[70:]": "X[30:], Y[30:], X[:30], Y[:30]"}
    ),
    "trains on all": FaultCase(causes.LEAK, {TRAIN: "train = loader(X, Y,"}),
    "validation unscaled": FaultCase(causes.SCALING, {"loader(x_val,": "loader(x_val * 3,"}),
    "labels inverted": FaultCase(causes.LABELS, {TRAIN: "train = loader(x_train, 1 - y_train,"}),
    "accumulated losses not divided": FaultCase(
        causes.MICROBATCH_LOSS,
        {
            "batch_size=16, shuffle": "batch_size=8, shuffle",
            "x, y in train:\n        optimizer.zero_grad()": "i, (x, y) in enumerate(train):",
            STEP: "        if i % 2 or i == 8:\n            optimizer.step(); model.zero_grad()\n",
        },
    ),
    "scaled gradients clipped": FaultCase(
        causes.SCALER_MISUSE,
        {
            "criterion = ": "use_amp = torch.cuda.is_available()\n"
            "scaler = torch.cuda.amp.GradScaler(enabled=use_amp)\ncriterion = ",
            "loss.backward()": "scaler.scale(loss).backward()",
            STEP: "        nn.utils.clip_grad_norm_(model.parameters(), 0.3)\n"
            "        scaler.step(optimizer); scaler.update()\n",
        },
        {"SGD(0.1)": "SGD(0.1, global_clipnorm=0.3)"},
    ),
    "never shuffles": FaultCase(causes.MISSING_SHUFFLE, {"shuffle=True": "shuffle=False"}),
    "shuffles alone": FaultCase(
        causes.EXTRA_SHUFFLE, keras={"epochs=10": "epochs=10, shuffle=False"}
    ),
    "shuffles whole batches": FaultCase(
        causes.MIXING,
        {
            "in train:": "in sorted(train, key=lambda _: rng.random()):",
            "validation = ": "train = list(train)\nvalidation = ",
        },
    ),
    "a small buffer on sorted data": FaultCase(causes.MIXING, MORE_DATA, SMALL_BUFFER | MORE_DATA),
    "samples with replacement": FaultCase(
        causes.SAMPLES, {"shuffle=True": "sampler=torch.utils.data.RandomSampler(range(70), True)"}
    ),
    "rescales in place": FaultCase(causes.CHANGES, RESCALE_IN_PLACE),
    "takes in validation samples": FaultCase(
        causes.CHANGES,
        {VALIDATE: f"{VALIDATE}    train = loader(X[30:], Y[30:], batch_size=16)\n"},
    ),
    "rescales beside a generator": FaultCase(causes.MAY_CHANGE, RESCALE_IN_PLACE, KERAS_GENERATOR),
    "goes back to the best": FaultCase(
        causes.BETWEEN_EPOCHS, {"wait += 1": "wait += 1; model.load_state_dict(kept)"}
    ),
    "shrinks the weights": FaultCase(
        causes.BETWEEN_EPOCHS,
        {"    model.train()\n": "    model.train()\n    model[0].bias.data.mul_(0.9)\n"},
    ),
    "stops by the last batch too": FaultCase(
        causes.STOPPING_UNKNOWN,
        {VALIDATE: f"{VALIDATE}    if epoch and loss.item() < 0.05:\n        break\n"},
    ),
    "stops at a perfect score": FaultCase(
        causes.STOPPING_UNKNOWN, {VALIDATE: f"{VALIDATE}    if val_accuracy == 1:\n        break\n"}
    ),
    "stops once the weights have moved": FaultCase(
        causes.OTHER_STOP_CONDITION,
        {
            "    model.train()\n": "    if epoch == 1 and model[0].bias[1]:\n        break\n"
            "    model.train()\n"
        },
        preceding=("uncovered-branch",),
    ),
    "saves before it restores": FaultCase(
        causes.SAVED_WEIGHTS,
        {"model.load_state_dict": "torch.save(model.state_dict(), 'a.pt')\nmodel.load_state_dict"},
        {"": "model.save('a.keras')"},
    ),
    "overwrites the best file": FaultCase(
        causes.SAVED_WEIGHTS,
        {
            VALIDATE: f"{VALIDATE}    torch.save(model.state_dict(), 'a.pt')\n",
            "model.load_state_dict(kept)": "",
        },
        {"restore_best_weights=True)": f"), {CHECKPOINT}"},
    ),
    "swaps the best and the last file": FaultCase(
        causes.SWAPPED_FILES,
        KEEP_LOWEST_LOSS
        | {"model.load_state_dict(kept)": SAVE_BEST_AND_LAST.format(best="last", last="a")},
        CHECKPOINT_AND_LAST,
    ),
    "copies the best file over the last": FaultCase(
        causes.SAVED_WEIGHTS,
        KEEP_LOWEST_LOSS
        | {
            "model.load_state_dict(kept)": f"{SAVE_BEST_AND_LAST.format(best='a', last='last')}\n"
            f"{COPY_BEST_TO_LAST}"
        },
        CHECKPOINT_AND_LAST,
    ),
    "tests before it restores": FaultCase(
        causes.EVALUATED_WEIGHTS,
        {"model.load_state_dict": "evaluate(model)\nmodel.load_state_dict"},
        {"": "model.evaluate(x_val, y_val)"},
    ),
    "tests the best where Keras tests the last": FaultCase(
        causes.EVALUATED_WEIGHTS,
        KEEP_LOWEST_LOSS | {"": "evaluate(model)"},
        {
            "restore_best_weights=True)": f"), {CHECKPOINT}",
            "": "model.predict(x_val)\nmodel.load_weights('a.keras')",
        },
    ),
    "halves the weights before it tests": FaultCase(
        causes.CHANGED_AFTERWARDS,
        {"": "model[0].weight.data /= 2\nevaluate(model)"},
        {"": "model.evaluate(x_val, y_val)"},
    ),
    "never loads the best weights": FaultCase(
        causes.NO_RESTORE, {"model.load_state_dict(kept)": ""}
    ),
    "is too slow to simulate": FaultCase(
        causes.TOO_SLOW,
        {
            "best, wait, kept =": "from parity.checks.simulation import simulator\n"
            "simulator._CURVE_BUDGET = 30\nbest, wait, kept ="
        },
    ),
    "loads the last file": FaultCase(
        causes.LOADS_OTHER_WEIGHTS,
        {
            "model.load_state_dict(kept)": f"{SAVE_BEST_AND_LAST.format(best='a', last='b')}\n"
            f"{LOAD_B}"
        },
    ),
    "tests with dropout": FaultCase(
        causes.TESTS_IN_TRAINING_MODE,
        {"nn.Tanh(),": "nn.Tanh(), nn.Dropout(0.1),", "": "model.train()(torch.tensor(x_val))"},
        {'"tanh"),': '"tanh"), keras.layers.Dropout(0.1),', "": "model(x_val)"},
    ),
    "tests the best and then the last": FaultCase(
        causes.OTHER_WEIGHTS_TOO,
        {
            "model.load_state_dict": "last = copy.deepcopy(model)\nmodel.load_state_dict",
            "": "evaluate(model), evaluate(last)",
        },
        {"": "model.predict(x_val)"},
    ),
    "exports the last weights": FaultCase(
        causes.OTHER_WEIGHTS_TOO,
        {
            "    else:": "        torch.save(kept, 'a.pt')\n    else:",
            "model.load_state_dict(kept)": "torch.jit.script(model).save('b.pt')\n"
            "model.load_state_dict(kept)",
        },
        {"": "model.save('a.keras')"},
    ),
    "forgets to load a numbered checkpoint": FaultCase(
        causes.NO_RESTORE,
        {"model.load_state_dict(kept)": ""},
        {
            "restore_best_weights=True)": f"), {CHECKPOINT.replace('a.keras', '{epoch}.keras')}",
            "": "import glob\nmodel.load_weights(sorted(glob.glob('*.keras'))[-1])",
        },
    ),
    "Keras fails before it loads": FaultCase(
        causes.KERAS_WEIGHTS,
        {"model.load_state_dict(kept)": ""},
        {
            "restore_best_weights=True)": f"), {CHECKPOINT}",
            "": "1 / 0\nmodel.load_weights('a.keras')",
        },
    ),
    "batch size": FaultCase(causes.BATCH_SIZE, {"16, shuffle": "32, shuffle"}),
    "drops the last": FaultCase(causes.DROP_LAST, {"shuffle=True": "shuffle=True, drop_last=True"}),
    "longer epochs": FaultCase(
        causes.EPOCH_SIZE, keras={"epochs=10": "epochs=10, steps_per_epoch=1"}
    ),
    "drops the batch that Keras makes an epoch of": FaultCase(
        causes.LONGER_EPOCHS,
        {"shuffle=True": "shuffle=True, drop_last=True"},
        {"epochs=10": "epochs=10, steps_per_epoch=70 // 16"},
    ),
    "restarts the pass that Keras resumes": FaultCase(
        causes.RESUMED_PASS,
        {"shuffle=True": "shuffle=False", "in train:": "in list(train)[:1]:"},
        {"epochs=10": "epochs=10, steps_per_epoch=1, shuffle=False"},
    ),
    "an unknown argument of fit may explain the batch size": FaultCase(
        causes.FIT_ARGUMENT, {"16, shuffle": "32, shuffle"}, UNKNOWN_FIT_PARAMETER
    ),
    "an earlier fit lowers the rate": FaultCase(
        causes.EARLIER_FIT,
        {"lr=0.1": "lr=0.05"},
        {"model.fit(": f"model.fit(x_val, y_val, callbacks=[{HALVE_RATE}])\nmodel.fit("},
        {"fit": 2},
    ),
    "a batch hook in a long training": FaultCase(causes.BATCH_HOOKS, keras=UNSIMULATED_HOOK),
    "augments alone": FaultCase(causes.EXTRA_AUGMENTATION, TORCH_NOISE),
    "does not augment": FaultCase(causes.MISSING_AUGMENTATION, keras=KERAS_NOISE),
    "both augment": FaultCase(causes.AUGMENTED, TORCH_NOISE, KERAS_NOISE),
    "features in another order": FaultCase(
        causes.LAYOUT,
        {"x_train, y_train, x_val,": "X = X[:, [2, 0, 3, 1]]\nx_train, y_train, x_val,"},
    ),
    "two optimizers": FaultCase(
        causes.UNSUPPORTED_SCRIPT,
        {STEP: f"{STEP}        torch.optim.SGD(model.parameters(), lr=0.0).step()\n"},
    ),
    "a late rate": FaultCase(
        causes.SCRIPT_SCHEDULE,
        {VALIDATE: f"{VALIDATE}    optimizer.param_groups[0]['lr'] -= 0.001 * (epoch == 8)\n"},
    ),
    "torch's plateau": FaultCase(causes.PLATEAU, TORCH_PLATEAU, {STOPPER: f"{STOPPER}, {PLATEAU}"}),
    "a plateau alone": FaultCase(
        causes.OTHER_PLATEAU, {"wait += 1": "wait += 1; optimizer.param_groups[0]['lr'] /= 2"}
    ),
    "clips in Python": FaultCase(
        causes.PYTHON_VALUES,
        {
            STEP: "        norm = sum(p.grad.norm().item() ** 2 for p in model.parameters())\n"
            "        for p in model.parameters():\n"
            f"            p.grad.mul_(0.01 / norm**0.5)\n{STEP}"
        },
        {"SGD(0.1)": "SGD(0.1, global_clipnorm=0.01)"},
    ),
    "freezes after the lockstep comparison": FaultCase(
        causes.BEYOND_LOCKSTEP,
        {
            "range(10)": "range(900)",
            "    model.train()\n": "    model.train()\n    model[0].requires_grad_(epoch < 890)\n",
            "wait >= 2": "wait >= 1000",
            "best - 1e-3": "best",
        },
        {"epochs=10": "epochs=900", "patience=2, min_delta=1e-3": "patience=1000"},
    ),
    "has a class beyond the sample collection": FaultCase(
        causes.UNCOMPARED_BATCHES,
        {
            "x_train, y_train, x_val": "Y[:], Y[50] = 0, 1\nx_train, y_train, x_val",
            ", shuffle=True": "",
            "best, wait, kept =": "from torch_side._checks.script import collection\n"
            "collection._MAX_BYTES = 300\nfrom parity.checks.lockstep import limits\n"
            "limits._MAX_STEPS = 4\nbest, wait, kept =",
        },
        {
            "x_train, y_train, x_val": "Y[:], Y[50] = 0, 1\nx_train, y_train, x_val",
            "epochs=10": "epochs=10, shuffle=False",
        },
    ),
    "never validates": FaultCase(
        causes.NO_VALIDATION, {VALIDATE: "    val_loss = -float(epoch)\n"}
    ),
    "validates every other epoch": FaultCase(
        causes.FREQUENCY, {VALIDATE: f"    if epoch % 2:\n        continue\n{VALIDATE}"}
    ),
    "stops by accuracy": FaultCase(
        causes.MONITOR, {VALIDATE: f"{VALIDATE}    val_loss = -val_accuracy\n"}
    ),
    "the sum": FaultCase(causes.DIVISOR, {"total / len(validation.dataset)": "total"}),
    "another loss": FaultCase(
        causes.OTHER_METRIC_VALUE,
        {"criterion(logits, y)": "nn.functional.cross_entropy(logits, y, label_smoothing=0.2)"},
    ),
    "a number that a library hides": FaultCase(
        causes.METRIC_NOT_FOUND,
        {
            "def evaluate(model):": 'source = """def evaluate(model):',
            "\nbest, wait, kept": "def goes_on():\n    values.append(evaluate(model)[0])\n"
            '    return len(values) < 3"""\nvalues = []\nexec(source)\nbest, wait, kept',
            VALIDATE: "    if not goes_on():\n        break\n    val_loss = -epoch\n",
        },
    ),
    "restores where Keras 2.15 does not": FaultCase(
        causes.RESTORES_AT_LIMIT, keras=EMULATE_KERAS_2_15
    ),
    "more epochs": FaultCase(causes.EPOCH_LIMIT, {"range(10)": "range(12)"}),
    "stops alone": FaultCase(causes.EXTRA_STOPPER, keras={STOPPER: ""}),
    "patience": FaultCase(causes.PATIENCE, {"wait >= 2": "wait >= 4"}),
    "min_delta": FaultCase(causes.MIN_DELTA, {"best - 1e-3": "best - 1e-2"}),
    "stops after a loss increase": FaultCase(
        causes.STOPPING_UNKNOWN, {"wait >= 2": "wait >= 2 or val_loss > best + 0.02"}
    ),
    "raises on a plateau": FaultCase(
        causes.SIMULATION_FAILED, {"wait += 1": "wait += 1; assert val_loss != best"}
    ),
}


CASES = {name: (case,) for name, case in FAULT_CASES.items()}


@pytest.mark.parametrize("case", mark_repeated_kinds_slow(CASES, lambda case: case.cause))
def test_injected_cause_is_reported(case):
    report = check_scripts(case.keras, case.torch, **case.options or {})
    names = [finding.name for finding in report.findings]
    assert names == [*case.preceding, case.cause.name], str(report)
    assert report.findings[-1].cause.startswith(case.cause.message.partition("{")[0])
    assert report.verdict == case.cause.verdict


@pytest.mark.parametrize(("keras", "torch"), [("0", "0"), ("1e-3", "30e-3")])
def test_summed_loss_passes_if_no_decision_changes(keras, torch):
    summed_loss_edits = FAULT_CASES["the sum"].torch | {"best - 1e-3": f"best - {torch}"}
    check_scripts({"min_delta=1e-3": f"min_delta={keras}"}, summed_loss_edits).assert_passed()


def test_matching_saved_and_evaluated_weights_pass(monkeypatch):
    # A preloaded Keras binds `load_model` before the check can patch it.
    monkeypatch.setattr(workers, "start_process", start_process)
    save_code = SAVE_BEST_AND_LAST.format(best="a", last="last")
    torch = {
        "model.load_state_dict(kept)": f"{save_code}\nmodel.load_state_dict(kept)\nevaluate(model)"
    }
    load_code = (
        "model.save('last.keras')\nkeras.models.load_model('a.keras').evaluate(x_val, y_val)"
    )
    report = check_scripts(CHECKPOINT_AND_LAST | {"": load_code}, KEEP_LOWEST_LOSS | torch)
    report.assert_passed()
    assert not report.notes


def test_initializer_finding_points_to_the_model_constructor():
    [finding] = check_scripts(torch={"torch_side.init_like_keras(model)\n": ""}).findings
    assert finding.source.startswith("model = nn.Sequential")


def test_script_findings_do_not_mention_check_port_arguments():
    for cause in causes.CAUSES:
        finding = render_template(cause, SCRIPT_TERMS)
        text = f"{finding.cause} {finding.fix}".replace("Keras model's train_step", "")
        assert not re.search(r"train_step|(?<!not) validate\b|epoch loop may\.", text), text


def test_exact_auc_is_reported_and_the_suggested_fix_passes():
    keras = {
        'Dense(2, "softmax")': 'Dense(1, "sigmoid")',
        '"sparse_categorical_crossentropy", metrics=["accuracy"]': '"bce", metrics=["auc"]',
        "(patience=2,": "('val_auc', mode='max', patience=2,",
    }
    keras["SGD(0.1)"] = "SGD(0.01)"  # The probabilities stay close together.
    torch = {
        "lr=0.1": "lr=0.01",
        "nn.Linear(8, 2))": "nn.Linear(8, 1), nn.Flatten(0))",
        "nn.CrossEntropyLoss()": "lambda logits, y: nn.BCEWithLogitsLoss()(logits, y.float())",
        "total += criterion(logits, y).item() * len(x)": "pass",
        "correct += (logits.argmax(1) == y).sum().item()": "auc.update(y, logits.sigmoid())",
        "best, wait, kept =": "auc = torch_side.AUC()\nbest, wait, kept =",
        'float("inf"), 0': "0, 0",
        "val_loss < best - 1e-3": "val_auc > best + 1e-3",
        "best, wait = val_loss": "best, wait = val_auc",
    }
    scores = f"{VALIDATE}    scores = model(torch.tensor(x_val)).sigmoid().detach()\n"
    exact = f"{scores}    val_auc = sklearn.metrics.roc_auc_score(y_val, scores)\n"
    imports = {"import copy,": "import sklearn.metrics, copy,"}
    [finding] = check_scripts(keras, torch | imports | {VALIDATE: exact}).findings
    assert finding.name == "auc"
    fixed = f"    {finding.snippet}\n{VALIDATE}    val_auc = auc.result()\n"
    check_scripts(keras, torch | {VALIDATE: fixed}).assert_passed()


def test_every_script_cause_has_a_fault_case():
    in_isolation_tests = {causes.BLOCKED, causes.TIMEOUT, causes.FAILS_UNDER_CHECK}
    in_other_tests = in_isolation_tests | {
        causes.CUSTOM_LOOP,
        causes.INTERNAL_ERROR,
        causes.NOTEBOOK_FEATURE,
        causes.TRAINER_NAN_STOP,
        causes.UNCOMPARED_STEP,
        causes.UNCOVERED_BRANCH,
        # These are in tests/conversion/test_command.py.
        causes.UNCONVERTED,
        causes.PORT_FAILS,
        # These need torchvision, and are in tests/newest/test_augmentation.py.
        causes.AUGMENTATION_RANGE,
        causes.AUGMENTATION_FILL,
        causes.AUGMENTATION_DISTRIBUTION,
        causes.VALIDATION_AUGMENTATION,
        causes.RESIZE,
        causes.IMAGE_DECODING,
    }
    injected_causes = {case.cause for case in (*FAULT_CASES.values(), *LEAK_CASES.values())}
    assert injected_causes | in_other_tests == {
        cause for cause in causes.CAUSES if cause.is_script_only
    }


def test_suggested_scheduler_resolves_its_finding():
    keras = FAULT_CASES["torch's plateau"].keras
    [finding] = check_scripts(keras, TORCH_PLATEAU).findings
    assert "scheduler.step({'val_loss': value})" in finding.fix
    fixed = {
        "criterion = ": f"{finding.snippet}\ncriterion = ",
        VALIDATE: f"{VALIDATE}    scheduler.step({{'val_loss': val_loss}})\n",
    }
    assert get_finding_ids(check_scripts(keras, fixed)) == []


def test_accepted_evaluation_finding_does_not_mask_a_faulty_checkpoint():
    case = FAULT_CASES["tests the best and then the last"]
    torch = case.torch | {"": f"{case.torch['']}\ntorch.save(last.state_dict(), 'a.pt')"}
    keras = {"": "model.predict(x_val)\nmodel.save('a.keras')"}
    report = check_scripts(keras, torch, accept=["other-weights-too"])
    assert get_finding_ids(report) == ["stopping/other-weights-too", "stopping/saved-weights"]
    assert report.verdict == "different"
