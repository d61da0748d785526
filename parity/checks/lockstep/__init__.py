"""Lockstep training: before each step, the port's weights are reset to Keras's."""
