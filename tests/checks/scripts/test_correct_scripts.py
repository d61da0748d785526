"""Correct ports whose style could cause false positives."""

import pytest

from tests.helpers.scripts import check_scripts, get_finding_ids

pytestmark = pytest.mark.usefixtures("preloaded")

VALIDATE = "val_loss, val_accuracy = evaluate(model)"
LOSS_FUNCTION_EDITS = {
    "def evaluate(model):": "@torch.no_grad()\ndef loss_on(x, y):\n"
    "    return criterion(model(torch.tensor(x)), torch.tensor(y)).item()\ndef evaluate(model):"
}
VARIANTS = {
    "two evaluations on one line, and the last weights beside the best": LOSS_FUNCTION_EDITS
    | {
        VALIDATE: "_, val_loss = loss_on(x_train, y_train), loss_on(x_val, y_val)",
        "model.load_state_dict": "last = copy.deepcopy(model)\nmodel.load_state_dict",
        "": "evaluate(model), evaluate(last)",
    },
    "a loop over the parts, and an untrained model at the end": LOSS_FUNCTION_EDITS
    | {
        VALIDATE: "parts = {'train': (x_train, y_train), 'val': (x_val, y_val)}\n"
        "    val_loss = {name: loss_on(*each) for name, each in parts.items()}['val']",
        "": "evaluate(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)))",
    },
    "one sample at a time, and half precision at the end": LOSS_FUNCTION_EDITS
    | {
        VALIDATE: "val_loss = np.mean([loss_on(x, y) for x, y in zip(x_val, y_val)])",
        "": "torch.save(model.half().state_dict(), 'half.pt')",
    },
}


@pytest.mark.parametrize("edits", VARIANTS.values(), ids=VARIANTS)
def test_correct_variant_passes(edits):
    report = check_scripts({"": "model.save('a.keras')"}, edits)
    assert report.verdict == "same", str(report)


def test_duplicate_samples_with_drop_last_pass():
    duplicate_edits = {"X[:70], Y[:70]": "X[np.arange(70) % 20], Y[np.arange(70) % 20]"}
    keras = {
        "model.fit(": "import tensorflow as tf\n"
        "data = tf.data.Dataset.from_tensor_slices((x_train, y_train)).shuffle(70)\nmodel.fit(",
        "x_train, y_train, validation_data": "data.batch(16, True), validation_data",
    }
    torch = {"shuffle=True": "shuffle=True, drop_last=True"}
    check_scripts(duplicate_edits | keras, duplicate_edits | torch).assert_passed()


@pytest.mark.parametrize(("key", "expected"), [("rng.random()", []), ("0", ["data/shuffle"])])
def test_fit_shuffles_the_batches_of_a_py_dataset(key, expected):
    keras = {
        "model.fit(": "class Batches(keras.utils.PyDataset):\n    num_batches = 5\n"
        "    def __getitem__(self, n):\n"
        "        return x_train[16 * n :][:16], y_train[16 * n :][:16]\nmodel.fit(",
        "x_train, y_train, validation_data": "Batches(), validation_data",
    }
    torch = {", shuffle=True": "", "in train:": f"in sorted(train, key=lambda _: {key}):"}
    assert get_finding_ids(check_scripts(keras, torch)) == expected


def test_predicting_all_samples_is_not_reported_as_a_leak():
    sliced_validation = (
        "val_loss = criterion(model(torch.tensor(X))[70:], torch.tensor(y_val)).item()"
    )
    assert get_finding_ids(check_scripts(torch={VALIDATE: sliced_validation})) == [
        "update/script-shape"
    ]


def test_batch_size_equal_to_feature_count_passes():
    keras = {"batch_size=16": "batch_size=4"}
    check_scripts(keras, {"batch_size=16, shuffle": "batch_size=4, shuffle"}).assert_passed()
