import socket

import numpy as np
import pytest

from parity.protocol.channel import Channel


@pytest.fixture
def channels():
    first, second = map(Channel, socket.socketpair())
    yield first, second
    first.close()
    second.close()


@pytest.mark.parametrize(
    "array",
    [np.arange(6.0).reshape(2, 3).T, np.zeros((0, 2), "int8"), np.array(True), np.array(["é"])],
)
def test_a_received_array_is_equal_and_writable(channels, array):
    channels[0].send({"x": array})
    received = channels[1].receive()["x"]
    np.testing.assert_array_equal(received, array, strict=True)
    assert received.flags.writeable


def test_no_message_names_a_module_of_numpy():
    """The other process may have a release of it that lacks the module."""
    sender, receiver = socket.socketpair()
    channel = Channel(sender)
    channel.send([np.ones(2), np.float32(1), np.dtype("int32")])
    channel.close()
    with receiver:
        assert b"numpy" not in receiver.recv(4096)


def test_a_closed_peer_raises_eof_error(channels):
    channels[0].close()
    with pytest.raises(EOFError):
        channels[1].receive()
