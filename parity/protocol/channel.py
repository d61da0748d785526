"""Pickle messages between processes that may run different releases of Python and NumPy."""

import io
import pickle
import socket
from typing import Any

import numpy as np

from parity.core.arrays import Array, Shape


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Reduce NumPy values to built-in types. NumPy's pickles name release-specific modules."""
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return _restore_array, (pickle.PickleBuffer(data.data), value.dtype.str, value.shape)
        if isinstance(value, np.generic):
            return type(value.item()), (value.item(),)
        if isinstance(value, np.dtype):
            return _restore_dtype, (value.str,)
        return NotImplemented


def _restore_array(data: bytes | bytearray, dtype: str, shape: Shape) -> Array:
    writable = data if isinstance(data, bytearray) else bytearray(data)
    return np.frombuffer(writable, dtype).reshape(shape)


def _restore_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(name)


class Channel:
    """One end of a private socket pair."""

    def __init__(self, connection: socket.socket, read_ahead: bool = True) -> None:
        """Wrap `connection`. `read_ahead=False` lets a selector detect each pending message."""
        self._connection = connection
        self._reader = io.BufferedReader(connection.makefile("rb", 0), 2**16 if read_ahead else 1)
        self._writer = connection.makefile("wb")

    def send(self, message: object) -> None:
        """Send `message`. Like `receive`, raise `EOFError` if the other process has exited."""
        try:
            _Pickler(self._writer, protocol=5).dump(message)
            self._writer.flush()
        except ConnectionError as error:
            raise EOFError from error

    def receive(self) -> Any:
        try:
            return pickle.load(self._reader)
        except (pickle.UnpicklingError, ConnectionError) as error:
            raise EOFError from error

    def close(self) -> None:
        for stream in (self._reader, self._writer, self._connection):
            stream.close()
