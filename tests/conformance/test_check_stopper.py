import ast
import inspect
import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import parity
from tests.conformance import stoppers
from tests.conformance.stoppers import (
    ALL_SETTINGS,
    BASIC_SETTINGS,
    CORRECT_LOOPS,
    mutate_loop,
    stop_by_countdown,
    stop_by_epoch_index,
    stop_inline,
    stop_with_class,
)
from tests.helpers import peers
from tests.releases import cases
from torch_side._checks.stopper_probe import observe

CLONE_EXPRESSION = "{name: tensor.clone() for name, tensor in model.state_dict().items()}"
FAULT_MUTATIONS = {
    "patience-off-by-one": [
        (stop_inline, "wait >= settings", "wait > settings"),
        (stop_by_countdown, "<= 0", "< 0"),
        (stop_by_countdown, "<= 0", "<= 1"),
    ],
    "tie-is-improvement": [
        (
            stop_inline,
            "min_delta < best",
            "min_delta <= best",
            "min_delta < sign",
            "min_delta <= sign",
        ),
        (stop_with_class, "score > self.score", "score >= self.score"),
    ],
    "min-delta-sign": [
        (stop_inline, "value + settings", "value - settings"),
        (stop_by_countdown, "best - settings", "best + settings"),
    ],
    "min-delta-relative": [
        (
            stop_by_countdown,
            "best - settings.min_delta",
            "best * (1 - settings.min_delta)",
        ),
        (stop_with_class, "+ settings.min_delta", "+ settings.min_delta * abs(self.score)"),
    ],
    "min-delta-moves-best": [
        (
            stop_with_class,
            "self.counter += 1",
            "self.counter += 1; "
            "self.score = max(self.score, score) if self.score is not None else None",
        ),
        (
            stop_by_epoch_index,
            "            break\n",
            "            break\n        best = min(best, logs['val_loss'])\n",
        ),
    ],
    "counter-never-reset": [
        (stop_with_class, "self.score, self.counter = score, 0", "self.score = score"),
        (
            stop_by_countdown,
            "remaining, best, snapshot = settings.patience, loss,",
            "best, snapshot = loss,",
        ),
    ],
    "weights-by-reference": [
        (stop_inline, "copy.deepcopy(model.state_dict())", "model.state_dict()"),
        (stop_with_class, CLONE_EXPRESSION, "model.state_dict().copy()"),
        (stop_by_countdown, "copy.deepcopy(model)", "model"),
    ],
    "buffers-not-restored": [
        (
            stop_with_class,
            "model.state_dict().items()",
            "model.named_parameters()",
            "stopper.weights)",
            "stopper.weights, strict=False)",
        ),
        (
            stop_by_countdown,
            "model.load_state_dict(snapshot.state_dict())",
            "for a, b in zip(model.parameters(), snapshot.parameters()): a.data = b.data",
        ),
    ],
    "no-restore-at-limit": [
        (stop_inline, "            break\n", "            break\n    else:\n        return\n"),
        (
            stop_by_countdown,
            "if settings.restore_best_weights:",
            "if settings.restore_best_weights and logs:",
        ),
    ],
    "wrong-direction": [
        (stop_inline, '-1 if settings.mode == "max" else 1', "1"),
        (
            stop_with_class,
            "score = -loss",
            "score = loss",
            "not math.isnan(score)",
            "score == score",
        ),
    ],
    "baseline-as-first-best": [
        (
            stop_inline,
            "best, wait, saved = math.inf,",
            (
                "best, wait, saved = math.inf if settings.baseline is None else sign * "
                "settings.baseline,"
            ),
        ),
        (
            stop_inline,
            "min_delta < best",
            (
                "min_delta < min(best, math.inf if settings.baseline is None else sign * "
                "settings.baseline)"
            ),
        ),
    ],
    "nan-is-improvement": [
        (
            stop_inline,
            "value + settings.min_delta < best",
            "not value + settings.min_delta >= best",
            "value + settings.min_delta < sign",
            "not value + settings.min_delta >= sign",
        ),
        (stop_with_class, "not math.isnan(score) and ", ""),
        (
            stop_by_countdown,
            "loss < best - settings.min_delta",
            "not loss >= best - settings.min_delta",
        ),
    ],
    "state-from-earlier-run": [
        (
            stop_with_class,
            "stopper = Stopper()",
            "stopper = LEAKED.setdefault(settings, Stopper())",
        ),
        (
            stop_inline,
            "best, wait, saved = math.inf,",
            "best, wait, saved = LEAKED.get('best', math.inf),",
            "    if settings.restore",
            "    LEAKED['best'] = best\n    if settings.restore",
        ),
    ],
    "compares-with-previous": [
        (stop_by_countdown, "            break\n", "            break\n        best = loss\n")
    ],
    "min-delta-as-tolerance": [
        (
            stop_by_countdown,
            "best - settings.min_delta",
            "best",
            "elif (",
            "elif loss > best + settings.min_delta and (",
        ),
    ],
    "patience-off-by-several": [
        (stop_inline, "wait >= settings.patience", "wait >= settings.patience + 2"),
        (stop_inline, "wait >= settings.patience", "wait >= settings.patience - 3"),
    ],
    "first-best": [(stop_by_countdown, "torch.tensor(math.inf)", "torch.tensor(1.0)")],
    "patience-ignored": [(stop_inline, "wait >= settings.patience", "wait >= 5")],
    "start-as-min-epochs": [
        (
            stop_inline,
            "if epoch < settings.start_from_epoch:",
            "if False:",
            "wait >= settings.patience",
            f"wait >= settings.patience and epoch {comparison} settings.start_from_epoch",
        )
        for comparison in (">=", "+ 1 >=")
    ],
    "start-ignored": [(stop_inline, "epoch < settings.start_from_epoch", "False")],
    "nan-skipped": [
        (
            stop_inline,
            "        wait += 1",
            f"        if {condition}:\n            continue\n        wait += 1",
        )
        for condition in ("math.isnan(value)", "not math.isfinite(value)")
    ],
    "tie-not-counted": [
        (stop_by_countdown, "elif (", "elif loss != best and ("),
        (stop_by_countdown, "elif (", "elif loss > best - settings.min_delta and ("),
    ],
    "patience-zero-never-stops": [(stop_by_countdown, "<= 0", "== 0")],
    "raises": [(stop_by_countdown, "<= 0:", "<= 0 / settings.patience:")],
    "unknown": [
        (stop_by_epoch_index, '> settings["min_delta"]', '> settings["min_delta"] + 1e-4'),
        (stop_inline, "wait >= settings.patience", "wait >= min(settings.patience, 10)"),
    ],
}


def get_finding_names(report):
    return [finding.name for finding in report.findings if finding.verdict == "different"]


@pytest.mark.parametrize("loop", CORRECT_LOOPS, ids=lambda loop: loop.__name__)
def test_correct_stopper_passes(loop):
    report = parity.check_stopper(loop, CORRECT_LOOPS[loop])
    report.assert_passed()
    if loop is not stop_by_countdown:  # Only its tensors compare in float32, as Keras 3 does.
        assert report.verdict == "rounding"


@pytest.mark.parametrize(
    ("name", "mutation"),
    [(name, mutation) for name, mutations in FAULT_MUTATIONS.items() for mutation in mutations],
    ids=lambda value: value if isinstance(value, str) else value[0].__name__,
)
def test_fault_is_identified_and_its_snippet_fails_until_fixed(name, mutation):
    report = parity.check_stopper(mutate_loop(*mutation), CORRECT_LOOPS[mutation[0]])
    assert get_finding_names(report) == [name], str(report)
    finding = report.findings[0]
    assert name == "unknown" or len(finding.evidence["curve"].split()) <= 6, str(report)

    def run_snippet(loop):
        namespace = {"parity": parity, mutation[0].__name__: loop}
        exec(finding.snippet, namespace)
        namespace[f"test_{name.replace('-', '_')}"]()

    run_snippet(mutation[0])
    with pytest.raises(AssertionError, match="different"):
        run_snippet(mutate_loop(*mutation))


def test_multiple_faults_are_reported_deterministically():
    loop = mutate_loop(
        stop_inline,
        "wait >= settings",
        "wait > settings",
        "copy.deepcopy(model.state_dict())",
        "model.state_dict()",
        "value + settings",
        "value - settings",
    )
    first, second = (parity.check_stopper(loop, BASIC_SETTINGS) for _ in range(2))
    assert sorted(get_finding_names(first)) == [
        "min-delta-sign",
        "patience-off-by-one",
        "weights-by-reference",
    ]
    assert first.to_json() == second.to_json()
    assert json.loads(first.to_json())["verdict"] == "different"
    assert not first


def test_sign_fault_and_tie_fault_are_both_reported():
    loop = mutate_loop(stop_by_countdown, "< best - settings", "<= best + settings")
    assert set(get_finding_names(parity.check_stopper(loop, BASIC_SETTINGS))) == {
        "min-delta-sign",
        "tie-is-improvement",
    }


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        (
            ("loss < best - settings.min_delta", "not loss > best + settings.min_delta"),
            {"min-delta-sign", "tie-is-improvement", "nan-is-improvement"},
        ),
        (
            (
                "loss < best - settings.min_delta",
                "not loss > best",
                "break\n",
                "break\n        best = loss\n",
            ),
            {"compares-with-previous", "tie-is-improvement", "nan-is-improvement"},
        ),
        (
            ("loss < best", "loss <= best", "elif (", "elif loss.isfinite() and ("),
            {"tie-is-improvement", "nan-skipped"},
        ),
        (
            ("settings.min_delta", "settings.min_delta - 1e-4", "copy.deepcopy(model)", "model"),
            {"weights-by-reference", "unknown"},
        ),
        (
            (
                "<= 0",
                "< 0",
                "snapshot.state_dict())",
                "snapshot.state_dict()); model.bias.data += 0.5",
            ),
            {"patience-off-by-one", "unknown"},
        ),
    ],
)
def test_similar_faults_are_distinguished_and_not_masked_by_unknown_faults(edits, expected):
    report = parity.check_stopper(mutate_loop(stop_by_countdown, *edits))
    assert set(get_finding_names(report)) == expected, str(report)


@pytest.mark.parametrize("supports", [None, BASIC_SETTINGS])
@pytest.mark.parametrize("metric", ["val_accuracy", "val_f1", "val_dice"])
def test_correct_stopper_with_hard_coded_metric_passes(metric, supports):
    maximizing_loop = mutate_loop(stop_by_epoch_index, 'logs["val_loss"]', f'-logs["{metric}"]')
    report = parity.check_stopper(maximizing_loop, supports)
    report.assert_passed()
    assert report.fixed == {"monitor": metric, "mode": "max"}
    faulty_loop = mutate_loop(
        stop_by_epoch_index, 'logs["val_loss"]', f'-logs["{metric}"]', "> settings[", "> -settings["
    )
    assert get_finding_names(parity.check_stopper(faulty_loop, supports)) == ["min-delta-sign"]


def test_accessed_settings_are_checked_and_others_are_listed():
    report = parity.check_stopper(stop_by_epoch_index)
    report.assert_passed()
    assert sorted(report.supports) == sorted(BASIC_SETTINGS)
    assert "Not checked: monitor, mode, baseline, start_from_epoch." in str(report)
    assert sorted(parity.check_stopper(stop_inline).supports) == sorted(ALL_SETTINGS)

    always_restore = 'settings["restore_best_weights"]', "True"
    assert parity.check_stopper(mutate_loop(stop_by_epoch_index, *always_restore))
    early_restore_loop = mutate_loop(
        stop_by_epoch_index, *always_restore, "break\n", "break\n    else:\n        return\n"
    )
    assert get_finding_names(parity.check_stopper(early_restore_loop)) == ["no-restore-at-limit"]


def test_large_initial_best_passes():
    assert parity.check_stopper(mutate_loop(stop_inline, "math.inf", "1e9"))


def test_state_leak_report_is_identical_on_second_check():
    loop = mutate_loop(*FAULT_MUTATIONS["state-from-earlier-run"][1])
    assert str(parity.check_stopper(loop, BASIC_SETTINGS)) == str(
        parity.check_stopper(loop, BASIC_SETTINGS)
    )


def test_like_selects_reference_release():
    loop = mutate_loop(*FAULT_MUTATIONS["no-restore-at-limit"][0])
    assert "keras-2.12 to 2.15" in parity.check_stopper(stoppers.stop_inline, ["patience"]).matches
    assert "no-restore-at-limit" not in get_finding_names(
        parity.check_stopper(loop, BASIC_SETTINGS, like="keras-2.15")
    )
    assert parity.check_stopper(stoppers.stop_like_keras, like="keras-3.16")
    assert get_finding_names(parity.check_stopper(stoppers.stop_like_keras, like="keras-2.15")) == [
        "another-behaviour"
    ]


@pytest.mark.third_party_warnings
@pytest.mark.parametrize("library", peers.LOOPS)
def test_third_party_stoppers_are_identified(library):
    assert (
        parity.check_stopper(peers.LOOPS[library], peers.SUPPORTED_SETTINGS, like=library).verdict
        == "same"
    )
    report = parity.check_stopper(peers.LOOPS[library], peers.SUPPORTED_SETTINGS)
    assert (report.verdict, report.matches) == ("different", [library])
    assert "unknown" not in get_finding_names(report)


def generate_mutants(tree):
    swaps = {
        ast.Lt: [ast.LtE, ast.Gt],
        ast.GtE: [ast.Gt, ast.Eq, ast.Lt],
        ast.Eq: [ast.NotEq],
        ast.Is: [ast.IsNot],
        ast.IsNot: [ast.Is],
        ast.Add: [ast.Sub, ast.Mult],
        ast.Mult: [ast.Add],
        ast.And: [ast.Or],
        ast.Or: [ast.And],
        ast.USub: [ast.UAdd],
        ast.Break: [ast.Continue],
        ast.Continue: [ast.Break],
    }

    def generate_replacements(node):
        yield from (node_type() for node_type in swaps.get(type(node), ()))
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            yield from (ast.Constant(node.value + 1), ast.Constant(node.value - 1))
        if isinstance(node, ast.Assign | ast.Continue | ast.If):
            yield ast.Pass()
        if isinstance(node, ast.BoolOp):
            yield from node.values
        if isinstance(node, ast.BinOp):
            yield from (node.left, node.right)
        if isinstance(node, ast.Call) and ast.unparse(node).startswith(("abs", "tensor.clone")):
            yield node.args[0] if node.args else node.func.value

    for parent in ast.walk(tree):
        for field, value in list(ast.iter_fields(parent)):
            for index, node in enumerate(value if isinstance(value, list) else [value]):
                for replacement in generate_replacements(node):
                    setattr(
                        parent,
                        field,
                        (
                            [*value[:index], replacement, *value[index + 1 :]]
                            if isinstance(value, list)
                            else replacement
                        ),
                    )
                    yield ast.unparse(tree)
                    setattr(parent, field, value)


def test_only_equivalent_mutants_survive():
    sources = list(generate_mutants(ast.parse(inspect.getsource(stoppers.stop_like_keras))))
    assert len(sources) > 60
    probe_inputs = [
        (
            [{"score": value} for value in case["values"]],
            parity.Settings(
                **case["settings"]
                | {
                    "monitor": "score",
                    "mode": case["settings"]["mode"].replace("auto", "min"),
                }
            ),
        )
        for case in cases.generate_cases()
    ]
    for source in sources:
        mutant = stoppers.compile_loop(source, "stop_like_keras")
        if parity.check_stopper(mutant, ALL_SETTINGS, like="keras-3.16"):
            assert [observe(mutant, *inputs) for inputs in probe_inputs] == [
                observe(stoppers.stop_like_keras, *inputs) for inputs in probe_inputs
            ], source


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: parity.check_stopper(stop_inline, ["patients"]), "Unknown setting 'patients'"),
        (
            lambda: parity.check_stopper(stop_inline, ALL_SETTINGS, like="lightning"),
            "has no baseline",
        ),
        (lambda: parity.check_stopper(lambda logs: None), r"takes \(model, epochs, settings\)"),
        (lambda: parity.check_curve(stop_inline, []), "values is empty"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(parity.InputError, match=message):
        call()


def test_parametrize_with_checks_supports_xdist_and_junit(tmp_path):
    (tmp_path / "test_mine.py").write_text(f"""
import copy, math, sys
import parity

FRAMEWORKS_AT_START = {{"torch", "tensorflow", "numpy"}} & set(sys.modules)
{inspect.getsource(stop_inline)}
{inspect.getsource(stop_inline).replace("stop_inline", "stop_late").replace("wait >=", "wait >")}

@parity.parametrize_with_checks([stop_inline, stop_late], supports=["patience"])
def test_stopper(loop, check):
    check(loop)

def test_import_loads_no_framework():
    assert not FRAMEWORKS_AT_START

def test_outcomes_are_equal():
    assert parity.replay([2, 1, 3]) == parity.replay([2, 3])
""")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-n2",
        "--junitxml=junit.xml",
        "-p",
        "no:hypothesispytest",
    ]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1
    tests = list(ElementTree.parse(tmp_path / "junit.xml").iter("testcase"))
    failures = {test.get("name"): test[0].get("message") for test in tests if len(test)}
    assert len(tests) == 16
    assert failures.keys() == {"test_stopper[stop_late-patience]", "test_outcomes_are_equal"}
    assert "Stop when `wait >= patience`" in failures["test_stopper[stop_late-patience]"]
    assert "the outcomes differ in stop_epoch, best_epoch" in failures["test_outcomes_are_equal"]
