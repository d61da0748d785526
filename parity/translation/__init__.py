"""`parity translate`: convert Keras's settings to another library's code, and verify it."""

from parity.translation.api import translate

__all__ = ["translate"]
