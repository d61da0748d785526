"""Run the Keras script's process. The script imports TensorFlow first, with its settings."""

from keras_side.scripts.fit_calls import run_worker

__all__ = ["run_worker"]
