"""Cases for Keras weights that the port loads in the wrong order."""

import numpy as np
import torch
from keras import layers
from torch import nn

import parity
from parity.checks import causes
from tests.checks.causes.fault_injection import register_case, run_snippet
from tests.helpers.small import Apply, Port, X, build_keras_model, run_check


def check_loaded_weight(fix, name, convert):
    """Load all weights correctly, except the tensor `name`, which gets `convert(its kernel)`."""
    convolution = layers.Conv2D(2, 2, name="conv")
    keras_model = build_keras_model(layers.Reshape((4, 4, 1)), convolution, layers.Flatten())
    generator = np.random.default_rng(0)
    keras_model.set_weights([generator.normal(size=x.shape) for x in keras_model.get_weights()])
    hidden = Apply(lambda self, x: self.conv(x.view(-1, 1, 4, 4)), conv=nn.Conv2d(1, 2, 2))
    port = Port(hidden, nn.Flatten(), head=nn.Linear(18, 1))
    parity.copy_weights(keras_model, port.model, X[:8])
    kernel = keras_model.get_layer("conv" if "conv" in name else "head").get_weights()[0]
    port.model.state_dict()[name].copy_(convert(torch.tensor(kernel)))
    if fix:
        run_snippet(fix, model=port.model)
    return run_check(keras_model, port, epochs=0)


@register_case(causes.FLATTEN_ORDER)
def inject_kernel_for_channels_last(fix):
    return check_loaded_weight(fix, "4.weight", lambda kernel: kernel.T)


@register_case(causes.WEIGHT_LAYOUT)
def inject_kernel_with_swapped_height_and_width(fix):
    return check_loaded_weight(fix, "2.conv.weight", lambda kernel: kernel.permute(3, 2, 1, 0))


@register_case(causes.WEIGHT_LAYOUT)
def inject_reshaped_kernel(fix):
    return check_loaded_weight(fix, "2.conv.weight", lambda kernel: kernel.reshape(2, 1, 2, 2))
