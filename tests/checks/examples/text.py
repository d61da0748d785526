"""Example ports that classify, tag and generate text."""

import keras
import numpy as np
import tensorflow as tf
import torch
from keras import layers, ops
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import torch_side
from tests.checks.examples.common import (
    build_port_arguments,
    compute_accuracy,
    freeze_second_biases,
    seed_frameworks,
)


def generate_sentences(rng):
    """Return 60 sentences of 2 to 11 token ids, without the padding id 0."""
    rows = [rng.integers(1, 30, length).tolist() for length in rng.integers(2, 12, 60)]
    return tf.data.Dataset.from_tensor_slices(tf.ragged.constant(rows)).map(lambda ids: ids)


def build_review_bilstm(faulty):
    """Build a string classifier: TextVectorization, a masking Embedding, a bidirectional LSTM.

    Fault: the head reads the LSTM's cell state, not its hidden state.
    """
    rng = seed_frameworks(16)
    words = ["a", "bad", "dull", "film", "fine", "good", "great", "not", "plot", "very"]
    reviews = [" ".join(rng.choice([*words, "meh"], n)) for n in rng.integers(2, 9, 60)]
    labels = np.array([["good" in review] for review in reviews], "float32")
    data = tf.data.Dataset.from_tensor_slices((reviews, labels))

    original = keras.Sequential(
        [
            keras.Input((), dtype="string"),
            layers.TextVectorization(vocabulary=words, output_sequence_length=8),
            layers.Embedding(12, 8, mask_zero=True),
            layers.Bidirectional(layers.LSTM(6)),
            layers.Dense(1),
        ]
    )
    original.compile(
        keras.optimizers.Adam(0.005), keras.losses.BinaryCrossentropy(from_logits=True)
    )

    class Sentiment(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(12, 8, sparse=True)
            self.lstm = nn.LSTM(8, 6, batch_first=True, bidirectional=True)
            self.head = nn.Linear(12, 1)

        def forward(self, ids):
            packed = pack_padded_sequence(
                self.embedding(ids), (ids != 0).sum(1), batch_first=True, enforce_sorted=False
            )
            _, (hidden, cell) = self.lstm(packed)
            state = cell if faulty else hidden
            return self.head(torch.cat([state[0], state[1]], 1))

    model = torch_side.init_like_keras(Sentiment())
    freeze_second_biases(model.lstm)
    vocabulary = {word: index for index, word in enumerate(words, start=2)}

    def encode_review(review):
        ids = [vocabulary.get(word, 1) for word in review.lower().split()][:8]
        return ids + [0] * (8 - len(ids))

    def compute_logs(x, y):
        logits = model(torch.tensor([encode_review(review) for review in x]))
        return {"loss": functional.binary_cross_entropy_with_logits(logits, y)}

    return {
        "keras_model": original,
        **build_port_arguments(model, torch_side.Adam(model.parameters(), lr=0.005), compute_logs),
        "train": data.take(44).batch(8),
        "validation": data.skip(44).batch(8),
        "epochs": 2,
    }


def build_topic_transformer(faulty):
    """Build a transformer block over padded batches of varying length, with a masked average.

    Fault: the LayerNorms keep torch's epsilon.
    """
    data = generate_sentences(seed_frameworks(17)).map(lambda ids: (ids, ids[0] % 3))

    inputs = keras.Input((None,), dtype="int32")
    h = layers.Embedding(30, 16, mask_zero=True)(inputs)
    attended = layers.MultiHeadAttention(num_heads=2, key_dim=8, dropout=0.1)(h, h)
    h = layers.LayerNormalization()(layers.add([h, attended]))
    hidden = layers.Dense(24, activation="relu")(h)
    h = layers.LayerNormalization()(layers.add([h, layers.Dense(16)(hidden)]))
    h = layers.GlobalAveragePooling1D()(h, mask=ops.not_equal(inputs, 0))  # The sums lose the mask.
    original = keras.Model(inputs, layers.Dense(3, activation="softmax")(h))
    original.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

    class Topics(nn.Module):
        def __init__(self):
            super().__init__()
            epsilon = 1e-5 if faulty else 1e-3
            self.embedding = nn.Embedding(30, 16, sparse=True)
            self.attention = nn.MultiheadAttention(16, 2, dropout=0.1, batch_first=True)
            self.norm1 = nn.LayerNorm(16, eps=epsilon)
            self.mlp = nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 16))
            self.norm2 = nn.LayerNorm(16, eps=epsilon)
            self.head = nn.Linear(16, 3)

        def forward(self, ids):
            x, padding = self.embedding(ids), ids == 0
            x = self.norm1(x + self.attention(x, x, x, key_padding_mask=padding)[0])
            x = self.norm2(x + self.mlp(x))
            kept = ~padding[..., None]
            return self.head((x * kept).sum(1) / kept.sum(1))

    model = torch_side.init_like_keras(Topics())

    def compute_logs(x, y):
        logits = model(x)
        return {
            "loss": functional.cross_entropy(logits, y.long()),
            "accuracy": compute_accuracy(logits, y),
        }

    return {
        "keras_model": original,
        **build_port_arguments(model, torch_side.Adam(model.parameters()), compute_logs),
        "train": data.take(44).shuffle(44, seed=0).padded_batch(8),
        "validation": data.skip(44).padded_batch(8),
        "epochs": 2,
    }


def build_entity_tagger(faulty):
    """Build a bidirectional LSTM tagger for padded batches, whose loss ignores the padding.

    Fault: the loss counts the padding too.
    """
    data = generate_sentences(seed_frameworks(18)).map(lambda ids: (ids, 1 + ids % 4))

    original = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            layers.Embedding(30, 8, mask_zero=True),
            layers.Bidirectional(layers.LSTM(6, return_sequences=True)),
            layers.Dense(5),
        ]
    )
    original.compile(
        keras.optimizers.RMSprop(0.005),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0),
    )

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(30, 8, sparse=True)
            self.lstm = nn.LSTM(8, 6, batch_first=True, bidirectional=True)
            self.head = nn.Linear(12, 5)

        def forward(self, ids):
            packed = pack_padded_sequence(
                self.embedding(ids), (ids != 0).sum(1), batch_first=True, enforce_sorted=False
            )
            states, _ = pad_packed_sequence(
                self.lstm(packed)[0], batch_first=True, total_length=ids.shape[1]
            )
            return self.head(states)

    model = torch_side.init_like_keras(Tagger())
    freeze_second_biases(model.lstm)
    criterion = nn.CrossEntropyLoss() if faulty else nn.CrossEntropyLoss(ignore_index=0)

    def compute_logs(x, y):
        return {"loss": criterion(model(x).flatten(0, 1), y.flatten().long())}

    return {
        "keras_model": original,
        **build_port_arguments(
            model, torch_side.RMSprop(model.parameters(), lr=0.005), compute_logs
        ),
        "train": data.take(44).padded_batch(8),
        "validation": data.skip(44).padded_batch(8),
        "epochs": 2,
    }


def build_miniature_gpt(faulty):
    """Build a causal language model on a repeated dataset, with clipping and no validation.

    Fault: nn.TransformerEncoderLayer keeps its dropout inside the feed-forward block, where the
    original has none.
    """
    tokens = seed_frameworks(19).integers(0, 20, (40, 9))
    data = tf.data.Dataset.from_tensor_slices(tokens).map(lambda ids: (ids[:-1], ids[1:]))

    class TokensAndPositions(layers.Layer):
        def __init__(self):
            super().__init__()
            self.tokens = layers.Embedding(20, 16)
            self.positions = layers.Embedding(8, 16)

        def call(self, ids):
            return self.tokens(ids) + self.positions(ops.arange(ops.shape(ids)[1]))

    inputs = keras.Input((8,), dtype="int64")
    h = TokensAndPositions()(inputs)
    attended = layers.MultiHeadAttention(2, 8, dropout=0.1)(h, h, use_causal_mask=True)
    h = layers.LayerNormalization(epsilon=1e-6)(h + layers.Dropout(0.1)(attended))
    hidden = layers.Dense(32, activation="relu")(h)
    h = h + layers.Dropout(0.1)(layers.Dense(16)(hidden))
    h = layers.LayerNormalization(epsilon=1e-6)(h)
    original = keras.Model(inputs, layers.Dense(20)(h))
    original.compile(
        keras.optimizers.Adam(0.002, global_clipnorm=1.0),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )

    class LanguageModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens = nn.Embedding(20, 16, sparse=True)
            self.positions = nn.Embedding(8, 16)
            self.block = nn.TransformerEncoderLayer(
                16, 2, 32, dropout=0.1, layer_norm_eps=1e-6, batch_first=True
            )
            if not faulty:
                self.block.dropout = nn.Identity()
            self.head = nn.Linear(16, 20)

        def forward(self, ids):
            x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
            causal_mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
            return self.head(self.block(x, causal_mask, is_causal=True))

    model = torch_side.init_like_keras(LanguageModel())
    optimizer = torch_side.Adam(model.parameters(), lr=0.002, global_clipnorm=1.0)

    def compute_logs(x, y):
        return {"loss": functional.cross_entropy(model(x).transpose(1, 2), y)}

    return {
        "keras_model": original,
        **build_port_arguments(model, optimizer, compute_logs),
        "validate": None,
        "train": data.shuffle(40, seed=0).repeat().batch(8),
        "validation": None,
        "steps_per_epoch": 6,
        "epochs": 2,
    }
