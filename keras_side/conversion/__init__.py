"""Run the Keras script for `parity convert`. The script imports TensorFlow first."""

from keras_side.conversion.recorder import run_worker

__all__ = ["run_worker"]
