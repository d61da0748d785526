"""A small Keras model with an embedding, its port, and token data."""

import keras
import numpy as np
from keras import layers
from torch import nn

from tests.helpers.small import Apply, Port

VOCABULARY_SIZE = 40
TOKENS = np.random.RandomState(0).randint(0, 6, (100, 2))
DISTINCT_TOKENS = np.arange(200).reshape(100, 2) % 32
"""Tokens that occur once in each batch of 16 samples."""


def build_embedding_model(optimizer, **options):
    keras.utils.set_random_seed(0)
    table = layers.Embedding(VOCABULARY_SIZE, 3, name="table", **options)
    tokens = keras.Input((2,), dtype="int64")
    model = keras.Sequential([tokens, table, layers.Flatten(), layers.Dense(1, name="head")])
    model.compile(optimizer, "mse")
    return model


def build_embedding_port(optimizer, sparse, look_up=lambda table, tokens: table(tokens)):
    model = Apply(
        lambda self, tokens: self.head(look_up(self.table, tokens).flatten(1)),
        table=nn.Embedding(VOCABULARY_SIZE, 3, sparse=sparse),
        head=nn.Linear(6, 1),
    )
    return Port(model=model, optimizer=optimizer)
