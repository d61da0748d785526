"""Ports on curves with a NaN, a large rise, or a plateau that reaches `min_lr`."""

import pytest

from tests.helpers.scripts import check_scripts, get_finding_ids

pytestmark = pytest.mark.usefixtures("preloaded")

VALIDATE = "    val_loss, val_accuracy = evaluate(model)\n"
BACKWARD = "        loss.backward()\n"
TERMINATE = {"callbacks = [": "callbacks = [keras.callbacks.TerminateOnNaN(), "}
STOP_ON_NAN = {VALIDATE: f"{VALIDATE}    if np.isnan(val_loss):\n        break\n"}
STOP_ON_BATCH_NAN = {
    BACKWARD: f"        if loss.isnan():\n            break\n{BACKWARD}",
    VALIDATE: f"    if loss.isnan():\n        break\n{VALIDATE}",
}
NAN_IS_IMPROVEMENT = {"val_loss < best - 1e-3": "not val_loss >= best - 1e-3"}


def create_case(name, *values):
    return pytest.param(*values, id=name, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("keras", "torch", "expected", "source"),
    [
        pytest.param({}, NAN_IS_IMPROVEMENT, "nan-is-improvement", "if not val", id="improves"),
        create_case("only the port stops", {}, STOP_ON_NAN, "nan-stops", "if np.isnan"),
        create_case("only Keras stops", TERMINATE, {}, "unknown", ""),
        create_case(
            "stops on a rise", {}, {">= 2:": ">= 2 or val_loss > 50 * best:"}, "unknown", "if wait"
        ),
    ],
)
def test_different_stop_after_divergence_is_reported(keras, torch, expected, source):
    report = check_scripts(keras, torch)
    assert get_finding_ids(report) == [f"stopping/{expected}"], str(report)
    assert report.verdict == "different"
    assert report.findings[0].source.startswith(source), str(report)


@pytest.mark.parametrize(
    ("keras", "torch"),
    [
        create_case("both stop", TERMINATE, STOP_ON_NAN),
        create_case("both stop within the epoch", TERMINATE, STOP_ON_BATCH_NAN),
        create_case(
            "Keras raises", {"s = [keras": "s = [keras.callbacks.TerminateOnNaN(True), keras"}, {}
        ),
        create_case(
            "the port logs and asserts",
            {},
            {
                BACKWARD: f"        if loss.isnan():\n            print('NaN')\n{BACKWARD}",
                VALIDATE: f"{VALIDATE}    assert val_loss < 100, val_loss\n",
            },
        ),
    ],
)
def test_equivalent_or_raising_guard_passes(keras, torch):
    report = check_scripts(keras, torch)
    assert report.verdict == "same", str(report)


@pytest.mark.slow
def test_missing_min_lr_is_reported():
    plateau = "ReduceLROnPlateau({}factor=0.7, patience=9{})"
    keras = {
        "epochs=10": "epochs=170",
        "patience=2,": "patience=10,",
        "callbacks = [": f"callbacks = [keras.callbacks.{plateau.format('', ', min_lr=6e-4')}, ",
    }
    torch = {
        "range(10)": "range(170)",
        "wait >= 2": "wait >= 10",
        "criterion = ": f"scheduler = torch_side.{plateau.format('optimizer, ', '')}\ncriterion = ",
        VALIDATE: f"{VALIDATE}    scheduler.step({{'val_loss': val_loss}})\n",
    }
    assert get_finding_ids(check_scripts(keras, torch)) == ["update/plateau"]


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "verdict"), [(2000, "same"), (20000, "inconclusive")])
def test_unreached_epoch_limit_passes_only_if_the_loop_has_that_length(limit, verdict):
    loop = (
        "from parity.checks.simulation import simulator\nsimulator._IMPROVING_BUDGET = 1000\n"
        f"for epoch in range({limit}):"
    )
    report = check_scripts({"epochs=10": "epochs=2000"}, {"for epoch in range(10):": loop})
    assert report.verdict == verdict, str(report)
    assert "the schedule after epoch" in report.unseen["stopping"]
