import numpy as np
import torch
from keras import layers
from torch import nn

from tests.checks.generated import kernels
from tests.checks.generated.data import VOCABULARY

KINDS = {"LSTM": (nn.LSTM, 4), "GRU": (nn.GRU, 3), "SimpleRNN": (nn.RNN, 1)}


class Recurrent(nn.Module):
    def __init__(self, rnn, read):
        super().__init__()
        self.rnn, self.read, self.time_first = rnn, read, not rnn.batch_first

    def forward(self, x):
        outputs, state = self.rnn(x.transpose(0, 1) if self.time_first else x)
        outputs = outputs.transpose(0, 1) if self.time_first else outputs
        hidden = state[0] if isinstance(state, tuple) else state
        if self.read == "state":
            return torch.cat([hidden[-2], hidden[-1]], 1) if self.rnn.bidirectional else hidden[-1]
        if self.read == "sequence":
            return outputs
        return outputs[:, -1] if self.read == "last step" else outputs[:, 0]


def add_embedding(chain, width):
    context = chain.context
    layer, module = layers.Embedding(VOCABULARY, width), nn.Embedding(VOCABULARY, width)
    nn.init.uniform_(module.weight, -0.05, 0.05)
    context.link_weight(module.weight, layer, "embeddings")
    context.faults.register_setup_fault(
        "weights", "torch's default embedding", module.reset_parameters
    )
    context.faults.register_override(
        "gradients", "embedding frozen", module.weight, "requires_grad", False
    )
    context.traits.add("tokens")
    context.add_label("embedding")
    chain.add(layer, module)


def add_recurrent(chain, depth, sequences):
    """Add `depth` Keras layers, and one torch module with `depth` layers."""
    context = chain.context
    chain.set_layout(channels_first=False)
    kind, units, bidirectional = (
        context.choose(*KINDS, "LSTM"),
        context.choose(6, 8, 12),
        context.sample_bool(0.35),
    )
    rate = context.choose(0.0, 0.2, 0.3) if depth > 1 else 0.0
    initializer = context.choose("glorot_uniform", "glorot_uniform", "glorot_normal", "he_uniform")
    rnn = KINDS[kind][0](
        chain.width,
        units,
        depth,
        batch_first=context.sample_bool(0.8),
        dropout=rate,
        bidirectional=bidirectional,
    )
    for level in range(depth):
        if level and rate:
            chain.add(layers.Dropout(rate))
        layer = getattr(layers, kind)(
            units, return_sequences=sequences or level < depth - 1, kernel_initializer=initializer
        )
        directions = {f"l{level}": layer}
        if bidirectional:
            layer = layers.Bidirectional(layer)
            directions = {
                f"l{level}": layer.forward_layer,
                f"l{level}_reverse": layer.backward_layer,
            }
        for suffix, direction in directions.items():
            _set_up_cell(context, kind, direction.cell, rnn, suffix, initializer)
        chain.add(layer)

    read = "state" if bidirectional else context.choose("state", "last step")
    module = Recurrent(rnn, "sequence" if sequences else read)
    chain.steps.append(module)
    if not sequences:
        faulty_value = "last step" if bidirectional else "first step"
        context.faults.register_override(
            "forward", f"reads the {faulty_value}", module, "read", faulty_value
        )
    if rnn.batch_first and module.read != "state":
        context.faults.register_override(
            "forward", "batch_first left out", rnn, "batch_first", False
        )
    if rate:
        context.faults.register_override(
            "randomness", "no dropout between layers", rnn, "dropout", 0.0
        )
        context.faults.register_override(
            "randomness", "more dropout between layers", rnn, "dropout", rate + 0.1
        )
        context.traits.add("noise")
    context.add_label(
        f"{'bi' * bidirectional}{kind}{f' x{depth}' * (depth > 1)}{' with dropout' * (rate > 0)}"
    )


def _set_up_cell(context, kind, cell, rnn, suffix, initializer):
    kernel, recurrent_kernel, bias, second_bias = (
        getattr(rnn, f"{name}_{suffix}")
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    )
    units, faults = rnn.hidden_size, context.faults
    kernels.initialize_weight(context, kernel, initializer, kernel.shape[1], KINDS[kind][1] * units)
    nn.init.orthogonal_(recurrent_kernel)
    nn.init.zeros_(bias)
    nn.init.zeros_(second_bias)
    faults.register_setup_fault(
        "weights", "not orthogonal", lambda: nn.init.xavier_uniform_(recurrent_kernel)
    )
    if kind == "LSTM":
        nn.init.ones_(bias[units : 2 * units])
        faults.register_setup_fault("weights", "no forget bias", lambda: nn.init.zeros_(bias))

    reorder = _move_reset_gate_first if kind == "GRU" else np.asarray
    context.link_weight(kernel, cell, "kernel", lambda array: reorder(array.T))
    context.link_weight(recurrent_kernel, cell, "recurrent_kernel", lambda array: reorder(array.T))
    if kind == "GRU":
        context.link_weight(bias, cell, "bias", lambda array: reorder(array[0]))
        context.link_weight(second_bias, cell, "bias", lambda array: reorder(array[1]))
        context.traits.add("regrouped")
    else:
        context.link_weight(bias, cell, "bias")
        second_bias.requires_grad_(False)
        faults.register_override(
            "update", "second bias trained", second_bias, "requires_grad", True
        )


def _move_reset_gate_first(array):
    update, reset, candidate = np.split(array, 3)
    return np.concatenate([reset, update, candidate])
