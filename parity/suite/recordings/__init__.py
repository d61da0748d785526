"""`parity record` and `parity verify`: save Keras's results for CI without TensorFlow."""

from parity.suite.recordings.commands import compare_recordings, record, verify

__all__ = ["compare_recordings", "record", "verify"]
