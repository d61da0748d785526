"""Record the Keras reference of a port check to a file, and play it back."""

from parity.recording.file import read, reject_stream, write
from parity.recording.recorder import record

__all__ = ["read", "record", "reject_stream", "write"]
