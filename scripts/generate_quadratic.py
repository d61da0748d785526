"""Generate the `quadratic` problem's initial arrays: `python -m scripts.generate_quadratic`.

They come from torch's generators and ship as a file, so that the Keras side needs no torch.
"""

from pathlib import Path

import numpy as np
import torch

OUTPUT_PATH = Path(__file__).parents[1] / "parity" / "suite" / "problems" / "quadratic.npz"


def generate_arrays():
    with torch.random.fork_rng():
        torch.manual_seed(4)
        layers = [torch.nn.Linear(1, 32), torch.nn.Linear(32, 32), torch.nn.Linear(32, 1)]
    x = torch.linspace(-1, 1, 10).unsqueeze(1)
    noise = torch.randn(10, 1, generator=torch.Generator().manual_seed(4))
    x_val = torch.linspace(-1, 1, 21).unsqueeze(1)
    tensors = {"x": x, "y": x**2 + 0.3 * noise, "x_val": x_val, "y_val": x_val**2}
    for index, layer in enumerate(layers):
        tensors |= {f"kernel_{index}": layer.weight.T, f"bias_{index}": layer.bias}
    return {name: tensor.detach().contiguous().numpy() for name, tensor in tensors.items()}


if __name__ == "__main__":
    np.savez(OUTPUT_PATH, **generate_arrays())
