"""Cases for the sparse gradients of embeddings."""

import tempfile
from pathlib import Path

import keras
import torch
from keras import layers
from torch import nn

import parity
import torch_side
from parity.checks import causes
from tests.checks.causes.fault_injection import (
    apply_optimizer_fix,
    get_fix_arguments,
    register_case,
)
from tests.helpers.embeddings import (
    DISTINCT_TOKENS,
    TOKENS,
    build_embedding_model,
    build_embedding_port,
)
from tests.helpers.small import BATCH_SIZE, Apply, Port, Y, run_check, split_data


@register_case(causes.SPARSE_GRADIENT)
def inject_dense_embedding(fix):
    port = apply_optimizer_fix(build_embedding_port(torch_side.Adam, sparse=False), fix)
    return run_check(build_embedding_model("adam"), port, TOKENS, epochs=1)


@register_case(causes.UNCOMPARED_TOKENS)
def inject_dense_embedding_without_repeated_tokens(fix):
    port = apply_optimizer_fix(build_embedding_port(torch_side.Adam, sparse=False), fix)
    train = DISTINCT_TOKENS[:BATCH_SIZE], Y[:BATCH_SIZE]
    return run_check(build_embedding_model("adam"), port, TOKENS, train=train, epochs=0)


@register_case(causes.EMBEDDING_LOOKUPS)
def inject_shared_embedding(fix):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((2,), dtype="int64")
    table = layers.Embedding(6, 3)
    features = layers.Concatenate()([table(tokens[:, 0]), table(tokens[:, 1])])
    keras_model = keras.Model(tokens, layers.Dense(1)(features))
    keras_model.compile("adam", "mse")

    def forward(self, tokens):
        if fix:
            return self.head(self.table(tokens).flatten(1))
        return self.head(torch.cat([self.table(tokens[:, 0]), self.table(tokens[:, 1])], 1))

    model = Apply(forward, table=nn.Embedding(6, 3, sparse=True), head=nn.Linear(6, 1))
    return run_check(keras_model, Port(model=model, optimizer=torch_side.Adam), TOKENS, epochs=1)


def check_embedding_options(fix, **faulty_options):
    keras.utils.set_random_seed(0)
    hidden_layers = [layers.Embedding(6, 3), layers.Flatten(), layers.Dense(1)]
    keras_model = keras.Sequential([keras.Input((2,), dtype="int64"), *hidden_layers])
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")
    table = nn.Embedding(6, 3, **get_fix_arguments(fix, faulty_options))
    model = nn.Sequential(table, nn.Flatten(), nn.Linear(6, 1))
    return run_check(keras_model, Port(model=model), TOKENS, epochs=0)


@register_case(causes.PADDING_INDEX)
def inject_padding_index(fix):
    return check_embedding_options(fix, padding_idx=int(TOKENS[0, 0]))


@register_case(causes.FREQUENCY_SCALING)
def inject_frequency_scaling(fix):
    return check_embedding_options(fix, scale_grad_by_freq=True)


@register_case(causes.OLD_RECORDING)
def inject_recording_with_summed_gradients(fix):
    port = build_embedding_port(torch_side.Adam, sparse=True)
    data = split_data(TOKENS)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(__file__).parents[1] / "version-2-embedding-adam.parity"
        if fix:
            path = Path(directory, "port.parity")
            keras_model = build_embedding_model("adam")
            parity.record_port(keras_model, out=path, **data, batch_size=BATCH_SIZE, epochs=1)
        return parity.verify_port(path, port.model, **port.get_training_code(), **data)
