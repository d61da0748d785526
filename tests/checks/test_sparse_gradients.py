"""The checks compare a port with Keras's real handling of an embedding's sparse gradient."""

from functools import partial
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch import nn

import parity
import torch_side
from parity.recording import recorder
from tests.checks.causes.fault_injection import apply_optimizer_fix
from tests.helpers.embeddings import (
    DISTINCT_TOKENS,
    TOKENS,
    build_embedding_model,
    build_embedding_port,
)
from tests.helpers.small import (
    BATCH_SIZE,
    Apply,
    Port,
    assert_passes,
    get_finding_names,
    run_check,
    split_data,
)

RECORDING_DIRECTORY = Path(__file__).parent


def check_embedding(name, options, port, x=TOKENS, **check_options):
    keras_model = build_embedding_model(getattr(keras.optimizers, name)(**options))
    return run_check(keras_model, port, x, **{"epochs": 1} | check_options)


def build_port(name, options, sparse):
    return build_embedding_port(partial(getattr(torch_side, name), **options), sparse)


def verify_recording(path, port):
    return parity.verify_port(path, port.model, **port.get_training_code(), **split_data(TOKENS))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adamax", {}),
        ("AdamW", {"clipnorm": 0.05}),
        ("SGD", {"clipvalue": 0.01}),
        ("SGD", {"global_clipnorm": 0.05}),
    ],
    ids=str,
)
def test_dense_port_is_different_and_its_fix_works(name, options):
    report = check_embedding(name, options, build_port(name, options, sparse=False))
    assert get_finding_names(report) == ["sparse-gradient"], str(report)
    port = apply_optimizer_fix(build_port(name, options, sparse=False), report.findings[0])
    assert_passes(check_embedding(name, options, port))


@pytest.mark.parametrize(
    ("options", "sparse"), [({"momentum": 0.9}, False), ({}, True), ({"clipnorm": 1e3}, False)]
)
def test_sgd_passes_if_no_row_is_clipped(options, sparse):
    assert_passes(check_embedding("SGD", options, build_port("SGD", options, sparse)))


def test_regularized_embedding_has_a_dense_gradient_in_keras():
    def check(sparse):
        regularizer = keras.regularizers.L2(0.0)
        keras_model = build_embedding_model("adam", embeddings_regularizer=regularizer)
        return run_check(keras_model, build_port("Adam", {}, sparse), TOKENS, epochs=1)

    assert_passes(check(sparse=False))
    (finding,) = check(sparse=True).findings
    assert finding.snippet == "model.get_submodule('table').sparse = False"


def test_dense_port_passes_only_if_no_batch_repeats_a_token():
    def check(tokens):
        batches = [(tokens[i : i + 16], np.ones((16, 1), "float32")) for i in range(0, 64, 16)]
        dataset = type(
            "Batches",
            (keras.utils.PyDataset,),
            {"__len__": lambda self: 4, "__getitem__": lambda self, index: batches[index]},
        )()
        port = build_port("Adam", {}, sparse=False)
        return check_embedding("Adam", {}, port, train=dataset, batch_size=None)

    assert_passes(check(DISTINCT_TOKENS))
    tokens = DISTINCT_TOKENS.copy()
    tokens[63] = tokens[62]
    assert get_finding_names(check(tokens)) == ["sparse-gradient"]


def test_position_embedding_may_be_dense():
    class AddPositions(layers.Layer):
        def __init__(self):
            super().__init__()
            self.table = layers.Embedding(4, 1)

        def call(self, x):
            return x + self.table(keras.ops.arange(4))[:, 0]

    keras.utils.set_random_seed(0)
    keras_model = keras.Sequential([keras.Input((4,)), AddPositions(), layers.Dense(1)])
    keras_model.compile("adam", "mse")
    model = Apply(
        lambda self, x: self.head(x + self.table(torch.arange(4))[:, 0]),
        table=nn.Embedding(4, 1),
        head=nn.Linear(4, 1),
    )
    assert_passes(run_check(keras_model, Port(model=model, optimizer=torch_side.Adam), epochs=0))


def test_accepting_the_optimizer_does_not_accept_the_dense_gradient():
    port = build_embedding_port(partial(torch.optim.Adam, eps=1e-7), sparse=False)
    report = check_embedding("Adam", {}, port, accept=["epsilon-placement"])
    assert get_finding_names(report) == ["epsilon-placement", "sparse-gradient"]
    assert report.verdict == "different"


def test_accepted_dense_gradient_passes():
    port = build_port("Adam", {}, sparse=False)
    assert check_embedding("Adam", {}, port, accept=["sparse-gradient"]).verdict == "same"


def test_coalescing_before_the_update_is_different():
    def backward(self, loss):
        loss.backward()
        self.model.table.weight.grad = self.model.table.weight.grad.coalesce()

    port = build_port("Adam", {}, sparse=True).override(backward=backward)
    assert get_finding_names(check_embedding("Adam", {}, port)) == ["sparse-gradient"]


def test_other_faults_of_a_sparse_port_keep_their_cause():
    port = build_port("Adam", {"beta_1": 0.5}, sparse=True)
    assert get_finding_names(check_embedding("Adam", {}, port)) == ["beta-1"]
    port = build_port("Adam", {}, sparse=True).override(update=lambda self: self.optimizer.step())
    assert get_finding_names(check_embedding("Adam", {}, port)) == ["missing-zero-grad"]


@pytest.mark.parametrize("options", [{"clipnorm": 0.05}, {"clipvalue": 0.01}], ids=str)
def test_recording_replays_the_rows_of_partly_stored_steps(tmp_path, monkeypatch, options):
    monkeypatch.setattr(recorder, "WHOLE_STEP_BYTES", 0)
    path = tmp_path / "port.parity"
    keras_model = build_embedding_model(keras.optimizers.Adam(**options))
    parity.record_port(keras_model, out=path, **split_data(TOKENS), batch_size=BATCH_SIZE, epochs=6)
    report = assert_passes(verify_recording(path, build_port("Adam", options, sparse=True)))
    assert "only the update" in report.unseen["training"]
    report = verify_recording(path, build_port("Adam", options, sparse=False))
    assert get_finding_names(report) == ["sparse-gradient"]


def test_version_3_recording_verifies():
    path = RECORDING_DIRECTORY / "version-3.parity"
    assert_passes(verify_recording(path, build_port("Adam", {}, sparse=True)))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", ["Adam", "Adamax"])
def test_recording_with_summed_gradients_is_inconclusive(name, sparse):
    path = RECORDING_DIRECTORY / f"version-2-embedding-{name.lower()}.parity"
    report = verify_recording(path, build_port(name, {}, sparse))
    assert (report.verdict, get_finding_names(report)) == ("inconclusive", ["old-recording"])
