"""`parity check` on scripts whose model has an embedding."""

import pytest

from tests.helpers.scripts import check_scripts, get_finding_ids

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("preloaded")]

TOKENS = {"x_train, y_train, x_val,": "X = np.digitize(X, [-1, 0, 1])\nx_train, y_train, x_val,"}
KERAS = TOKENS | {
    'keras.Input((4,)), keras.layers.Dense(8, "tanh")': 'keras.Input((4,), dtype="int64"), '
    "keras.layers.Embedding(4, 2), keras.layers.Flatten()",
    "SGD(0.1)": "Adam(0.01, clipnorm=0.05)",
}
TORCH = TOKENS | {
    "nn.Linear(4, 8), nn.Tanh()": "nn.Embedding(4, 2), nn.Flatten()",
    "torch.optim.SGD(model.parameters(), lr=0.1)": "torch_side.Adam("
    "model.parameters(), lr=0.01, clipnorm=0.05)",
    "optimizer.zero_grad()": "optimizer.zero_grad(set_to_none=False)",
}


def test_dense_embedding_is_different_and_its_fix_works():
    report = check_scripts(KERAS, TORCH)
    assert get_finding_ids(report) == ["update/sparse-gradient"], str(report)
    fix = {"criterion = ": f"{report.findings[0].snippet}\ncriterion = "}
    check_scripts(KERAS, TORCH | fix).assert_passed()
