import math
import socket
from contextlib import closing

from parity.checks.scripts.remote_keras import RemoteKeras
from parity.core.heartbeat import heartbeat
from parity.protocol import messages
from parity.protocol.channel import Channel


def test_heartbeats_of_the_keras_process_reach_the_listener_at_a_limited_rate(monkeypatch):
    times = iter([0.0, 0.1, 1.0])
    calls = []
    monkeypatch.setattr(heartbeat, "_listener", lambda: calls.append(None))
    monkeypatch.setattr(heartbeat, "_next_time", 0.0)
    monkeypatch.setattr("parity.core.heartbeat.monotonic", lambda: next(times))
    torch_end, keras_end = map(Channel, socket.socketpair())
    with closing(torch_end), closing(keras_end):
        for message in [*[messages.Heartbeat()] * 3, messages.Monitors([])]:
            keras_end.send(message)
        assert RemoteKeras(torch_end, math.inf).list_monitors() == []
    assert len(calls) == 2
