"""Relative tolerances for float32 rounding between two results from equal inputs."""

LAYER_OUTPUT = 5e-5
"""The layer output tolerance, relative to the output's norm. Rounding error is about 3e-7."""
LOSS = 2e-5
GRADIENT = 2e-4
"""The gradient tolerance, relative to each tensor's norm. Rounding error is up to 1e-5."""
UPDATE = 1e-3
"""The tolerance relative to a weight change. Adam's float32 bias correction errs by up to 6e-5."""
VALIDATION = 1e-4
PORT_AVERAGE = 2e-6
"""The tolerance between two averages of the port's values, which differ only in summation order."""
RATE = 1e-4

LAST_BIT = 2**-23
LOGARITHM_FLOOR = 0.05
"""The minimum denominator of a cross-entropy's relative error, as its terms round near 1."""
