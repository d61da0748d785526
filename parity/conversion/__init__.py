"""`parity convert`: rewrite the Keras statements of a script, and check the result."""

from parity.conversion.api import convert

__all__ = ["convert"]
