"""The Keras side of the port check. It leaves the user's objects and files unchanged."""

from keras_side.probes.adapters import open_stream
from keras_side.probes.reference import describe_model, open_reference

__all__ = ["describe_model", "open_reference", "open_stream"]
