"""The check verifies `torch_side`'s recurrent modules, with the dropout masks that Keras drew."""

import keras
import numpy as np
import pytest
from keras import layers
from torch import nn
from torch.nn import functional as fn

import torch_side
from keras_side.library import IS_KERAS_2
from tests.helpers.small import (
    Apply,
    Port,
    apply_to_sequence,
    assert_passes,
    build_keras_model,
    get_finding_names,
    run_check,
    wrap_as_sequence,
    wrap_recurrent,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Layer .* mask")]

TOKENS = np.random.RandomState(0).randint(0, 5, (100, 4))  # 0 is masked, at any time step.
BOTH_RATES = {"dropout": 0.2, "recurrent_dropout": 0.3}


def check_sequence(layer, module, epochs=0):
    return run_check(build_keras_model(*wrap_as_sequence(layer)), Port(module), epochs=epochs)


def check_tokens(layer, rnn, epochs, passes_mask=True):
    def forward(self, tokens):
        _, state = self.rnn(self.table(tokens), mask=tokens != 0 if passes_mask else None)
        h = state[0] if isinstance(state, tuple) else state
        return self.head(h.transpose(0, 1).flatten(1))

    keras.utils.set_random_seed(0)
    table = layers.Embedding(5, 4, mask_zero=True)
    keras_model = keras.Sequential(
        [keras.Input((4,), dtype="int32"), table, layer, layers.Dense(1)]
    )
    keras_model.compile(keras.optimizers.SGD(0.1), "mse")
    model = Apply(forward, table=nn.Embedding(5, 4), rnn=rnn, head=nn.Linear(8, 1))
    return run_check(keras_model, Port(model=model), x=TOKENS, epochs=epochs)


def get_fixes(report):
    return [finding.fix for finding in report.findings]


def test_masked_bidirectional_lstm_with_both_dropouts_passes_if_the_masks_are_readable():
    layer = layers.Bidirectional(layers.LSTM(4, activation="relu", **BOTH_RATES))
    options = {"activation": "relu", "bidirectional": True, "dropout_per_step": IS_KERAS_2}
    report = check_tokens(layer, torch_side.LSTM(4, 4, **options, **BOTH_RATES), epochs=1)
    expected = ("inconclusive", ["randomness"]) if IS_KERAS_2 else ("same", [])
    assert (report.verdict, get_finding_names(report)) == expected, str(report)


def test_masked_bidirectional_gru_with_input_dropout_passes():
    layer = layers.Bidirectional(layers.GRU(4, dropout=0.2))
    rnn = torch_side.GRU(4, 4, dropout=0.2, bidirectional=True, dropout_per_step=IS_KERAS_2)
    assert_passes(check_tokens(layer, rnn, epochs=1))


def test_each_differing_option_is_reported_once():
    layer = layers.LSTM(4, return_sequences=True, recurrent_dropout=0.3)
    rnn = torch_side.LSTM(4, 4, activation="relu", dropout=0.1, dropout_per_step=True)
    assert get_fixes(check_sequence(layer, wrap_recurrent(rnn), epochs=1)) == [
        "Build it with activation='tanh'.",
        "Build it with dropout=0.0.",
        "Build it with recurrent_dropout=0.3.",
        "Build it with dropout_per_step=False.",
    ]


@pytest.mark.parametrize(("rate", "expected"), [(0.0, []), (0.2, ["dropout-extra"])])
def test_input_dropout_may_be_outside_the_module_but_not_in_both(rate, expected):
    def forward(self, x):
        return self.rnn(x * fn.dropout(x.new_ones(len(x), 1, 4), 0.2, self.training))[0]

    layer = layers.SimpleRNN(4, return_sequences=True, **BOTH_RATES)
    rnn = torch_side.SimpleRNN(4, 4, dropout=rate, recurrent_dropout=0.3)
    assert get_finding_names(check_sequence(layer, apply_to_sequence(forward, rnn=rnn))) == expected


def test_other_mask_sampling_is_inconclusive():
    cell = layers.LSTMCell(4, dropout=0.2, implementation=1)  # It samples a mask for each gate.
    rnn = torch_side.LSTM(4, 4, dropout=0.2)
    report = check_sequence(layers.RNN(cell, return_sequences=True), wrap_recurrent(rnn))
    assert (report.verdict, get_finding_names(report)) == ("inconclusive", ["randomness"])


def test_lost_mask_prints_the_module():
    rnn = torch_side.SimpleRNN(4, 8, dropout=0.2)
    report = check_tokens(layers.SimpleRNN(8, dropout=0.2), rnn, epochs=0, passes_mask=False)
    [finding] = report.findings
    assert finding.name == "lost-mask"
    assert finding.snippet.startswith("self.rnn = torch_side.SimpleRNN(4, 8, dropout=0.2)\n")
