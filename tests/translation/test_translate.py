"""Run the generated code in each target library, and compare the result with the report."""

import json
import pathlib

import numpy as np
import pytest
import skorch
import torch

import parity
from parity.stopping.behaviours import get_behaviour
from parity.stopping.rule import Rule
from parity.translation.api import build_target_rule
from parity.translation.targets import TARGETS
from tests.helpers import trainers
from tests.releases import cases

pytestmark = pytest.mark.third_party_warnings


def run_generated_code(code, library, values, directory):
    """Return the stop and kept epochs. The monitor is `val_score`."""
    model = trainers.Counter()
    namespace = {
        "model": model,
        "max_epochs": len(values),
        "validate": lambda: values[model.get_epoch() - 1],
    }
    epoch_outputs = []
    namespace["train_one_epoch"] = lambda: epoch_outputs.append(model(trainers.torch.zeros(1)))
    if library == "ignite":
        namespace["trainer"], namespace["evaluator"] = trainers.build_ignite_engines(
            model, values, "val_score"
        )
    exec(code, namespace)
    if library == "lightning":
        module = trainers.LightningCounter(values, "val_score")
        stop = trainers.fit_lightning(module, namespace["callbacks"], directory)
        namespace.get("restore", lambda _: None)(module)
        return stop, module.counter.get_epoch()
    if library == "transformers":
        trainer = trainers.build_transformers_trainer(
            model, values, namespace["callbacks"], directory, **namespace.get("arguments", {})
        )
        return trainer.train().global_step, model.get_epoch()
    if library == "skorch":
        return trainers.fit_skorch(
            model, values, namespace["callbacks"], "valid_score"
        ), model.get_epoch()
    if library == "ignite":
        return namespace["trainer"].run([0], len(values)).epoch, model.get_epoch()
    return len(epoch_outputs), model.get_epoch()


def get_epochs(outcome):
    return outcome.stop_epoch, outcome.kept_epoch


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "min", "patience": 2, "min_delta": 0.1, "restore_best_weights": True},
        {"mode": "max", "patience": 0},
        {
            "mode": "min",
            "patience": 2,
            "baseline": 0.5,
            "restore_best_weights": True,
            "like": "keras-2.10",
        },
    ],
    ids=["min_delta", "max", "baseline"],
)
@pytest.mark.parametrize("library", ["torch_side", *TARGETS])
def test_generated_code_matches_report(library, settings, tmp_path, monkeypatch):
    translation = parity.translate(library, monitor="val_score", **settings)
    ordinary_curve = (
        [1.0, 0.5, 0.75, 0.25, 0.75, 0.75, 0.0]
        if settings["mode"] == "min"
        else [1.0, 2.0, 1.5, 3.0]
    )
    scenarios = [
        (divergence.curve, translation.code, library, get_epochs(divergence.target))
        for divergence in translation.splits
    ]
    if translation.exact or translation.splits[0].kind != "ordinary values":
        scenarios.append(
            (
                ordinary_curve,
                translation.code,
                library,
                get_epochs(parity.replay(ordinary_curve, **settings)),
            )
        )
    for divergence in translation.splits[:1]:
        assert divergence.source.decision != divergence.target.decision
        runner = library if library in ("lightning", "transformers") else "torch_side"
        scenarios.append(
            (divergence.curve, translation.exact_code, runner, get_epochs(divergence.source))
        )
    for index, (values, code, runner, expected) in enumerate(scenarios):
        (directory := tmp_path / str(index)).mkdir()
        monkeypatch.chdir(directory)
        assert run_generated_code(code, runner, values, directory) == expected, (values, code)


@pytest.mark.parametrize("library", TARGETS)
def test_exact_translation_matches_source_on_generated_curves(library):
    generated, exact_count = cases.generate_cases(), 0
    for case in generated[:40]:
        settings = case["settings"] | {
            "monitor": "val_score" if case["settings"]["mode"] != "auto" else "val_loss",
            "baseline": None,
            "start_from_epoch": 0,
            "min_delta": 0.125 * bool(case["settings"]["min_delta"]),
        }
        kinds = [
            divergence.kind
            for divergence in parity.translate(library, like="tf-keras", **settings).splits
        ]
        if "ordinary values" in kinds:
            continue
        exact_count += 1
        source = Rule(parity.Settings(**settings), get_behaviour("tf-keras"))
        target = build_target_rule(source, library)
        for other_case in generated[:300]:
            # Sixty-fourths are exact in float32, and exclude near-ties.
            values = (
                [round(value * 64) / 64 for value in other_case["values"] if abs(value) < 1e3]
                if kinds
                else other_case["values"]
            )
            assert get_epochs(source.apply(values)) == get_epochs(target.apply(values)), (
                settings,
                values,
            )
    assert exact_count >= 10


def test_divergence_curve_has_minimal_length(cli):
    result = cli(
        "translate",
        "--to",
        "lightning",
        "--patience",
        50,
        "--min-delta",
        0.01,
        "--restore-best-weights",
        "--json",
    )
    document = json.loads(result.out)
    assert (result.code, document["exact"], len(document["splits"][0]["curve"])) == (0, False, 2)
    assert len(parity.translate("skorch", patience=7, start_from_epoch=3).splits[0].curve) == 8


def test_lightning_checkpoint_replaces_initial_nan(tmp_path):
    settings = {"monitor": "val_score", "mode": "min", "patience": 2, "restore_best_weights": True}
    translation = parity.translate("lightning", **settings)
    rule = build_target_rule(Rule(parity.Settings(**settings)), "lightning")
    values = [float("nan"), 1.4]
    assert run_generated_code(translation.code, "lightning", values, tmp_path) == (2, 2)
    assert get_epochs(rule.apply(values)) == (2, 2)


@pytest.mark.parametrize("monitor", ["val_loss", "dev_loss", "Loss/validation", "test_loss"])
def test_validation_monitor_generates_validate_call(monitor):
    assert "value = validate()" in parity.translate("torch_side", monitor=monitor).code


@pytest.mark.parametrize(
    ("library", "settings", "kind", "cause"),
    [
        ("ignite", {"restore_best_weights": True}, "NaN", "its checkpoint keeps a NaN"),
        ("transformers", {"restore_best_weights": True}, "a tie", "values are compared in float64"),
        ("skorch", {"patience": 0, "baseline": 0.5}, "NaN", "best starts at infinity"),
        ("skorch", {"baseline": 0.5, "start_from_epoch": 2}, "ordinary", "there is no start_from"),
        ("skorch", {"patience": 0, "like": "keras-2.10"}, "ordinary", "no setting does what patie"),
    ],
)
def test_reported_cause_applies_to_divergence_curve(library, settings, kind, cause):
    splits = parity.translate(library, **{"patience": 2} | settings).splits
    [divergence] = [divergence for divergence in splits if divergence.kind.startswith(kind)]
    assert divergence.cause.startswith(f"In {library}, {cause}")
    assert "min_delta" not in divergence.cause


def test_monitor_is_escaped_in_generated_code():
    monitor = "val_x'); raise SystemExit('"
    for library in TARGETS:
        code = parity.translate(library, monitor=monitor, mode="min").code
        assert "SystemExit" not in compile(code, "code", "exec").co_names


@pytest.mark.parametrize(
    ("flags", "message"), [(["--to", "jax"], "Choose from"), (["--patience", "1,2"], "one value")]
)
def test_invalid_flags_exit_with_code_2(cli, flags, message):
    result = cli("translate", *flags)
    assert (result.code, message in result.err) == (2, True)


NON_MONOTONIC_CURVE = [1.0, 0.5, 0.75, 0.75, 0.25]
RESTORE_SETTINGS = {"patience": 2, "restore_best_weights": True}


def exec_translation(library, namespace=None, **settings):
    namespace = namespace or {}
    exec(parity.translate(library, **settings).code, namespace)
    return namespace


def test_transformers_code_monitors_training_loss_not_eval_loss(tmp_path):
    class ScriptedLossModel(trainers.Counter):
        def forward(self, x, labels=None):
            outputs = super().forward(x, labels)
            value = (
                NON_MONOTONIC_CURVE[self.get_epoch() - 1] if self.training else -self.get_epoch()
            )
            return outputs | {"loss": outputs["loss"] + value}

    model = ScriptedLossModel()
    namespace = exec_translation("transformers", monitor="loss", **RESTORE_SETTINGS)
    trainer = trainers.build_transformers_trainer(
        model, NON_MONOTONIC_CURVE, namespace["callbacks"], tmp_path, **namespace["arguments"]
    )
    assert (trainer.train().global_step, model.get_epoch()) == (4, 2)
    with pytest.raises(parity.InputError, match="computes only the loss"):
        parity.translate("transformers", monitor="accuracy")


@pytest.mark.parametrize("monitor", ["val_loss", "loss"])
def test_ignite_code_runs_twice_and_monitors_correct_engine(monitor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        model = trainers.Counter()
        trainer, evaluator = trainers.build_ignite_engines(model, NON_MONOTONIC_CURVE, monitor)
        if monitor == "loss":
            trainer, evaluator = trainers.build_ignite_engines(model, [5, 4, 3, 2, 1], monitor)
            trainer.add_event_handler(
                trainers.Events.ITERATION_COMPLETED,
                lambda engine: engine.state.metrics.update(
                    loss=NON_MONOTONIC_CURVE[engine.state.epoch - 1]
                ),
            )
        namespace = {"model": model, "trainer": trainer, "evaluator": evaluator}
        exec_translation("ignite", namespace, monitor=monitor, **RESTORE_SETTINGS)
        assert (trainer.run([0], 5).epoch, model.get_epoch()) == (4, 2)


def test_lightning_code_restores_module_with_hyperparameters(tmp_path):
    class PathHyperparameterModule(trainers.LightningCounter):
        def __init__(self, directory):
            super().__init__(NON_MONOTONIC_CURVE)
            self.save_hyperparameters()

    module = PathHyperparameterModule(pathlib.Path("data"))
    namespace = exec_translation("lightning", **RESTORE_SETTINGS)
    trainers.fit_lightning(module, namespace["callbacks"], tmp_path)
    namespace["restore"](module)
    assert module.counter.get_epoch() == 2


@pytest.mark.parametrize(
    "monitor", ["loss", "val_loss", "accuracy", "val_accuracy", "val_acc", "val_auc", "val_recall"]
)
def test_skorch_code_logs_monitor_in_default_classifier(monitor):
    """With `lr=0`, no epoch after the first improves."""
    x = np.random.default_rng(0).normal(size=(40, 2)).astype("float32")
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Softmax(1))
    callbacks = exec_translation("skorch", monitor=monitor, patience=2, min_delta=1e-3)["callbacks"]
    net = skorch.NeuralNetClassifier(module, lr=0, callbacks=callbacks, verbose=0)
    assert len(net.fit(x, np.arange(40) % 2).history) == 3
