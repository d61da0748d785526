"""The exchange between `RemoteKeras` and a scripted Keras process, over a socket pair."""

import math
import socket
from unittest import mock

import numpy as np
import pytest

from parity.checks.scripts.remote_keras import RemoteError, RemoteKeras, UnsupportedKerasScriptError
from parity.protocol import messages
from parity.protocol.channel import Channel
from parity.protocol.keras_records import KerasEpoch, KerasRun, KerasStep, KerasValidation
from parity.protocol.scripts import AfterFit, Failure, UnsupportedScriptError
from parity.protocol.simulations import Monitor
from parity.protocol.torch_records import SourceLocation
from parity.stopping.outcome import Outcome
from parity.stopping.settings import Settings

STEP = KerasStep(np.zeros(2), calls=[], draws=[], outputs=[], loss=0.5)
EPOCH = KerasEpoch(np.ones(2), KerasValidation({"val_loss": 0.25}))
RUN = KerasRun([{"val_loss": 0.25}], [0.1], Outcome(1, False, 1, 0.25, 1))


@pytest.fixture
def channels():
    torch_end, keras_end = map(Channel, socket.socketpair())
    yield torch_end, keras_end
    torch_end.close()
    keras_end.close()


@pytest.fixture
def keras_end(channels):
    return channels[1]


@pytest.fixture
def remote(channels):
    remote = RemoteKeras(channels[0], math.inf)
    assert channels[1].receive() == messages.DescribeFit(math.inf)
    return remote


def test_each_request_gets_its_response(remote, keras_end):
    monitors = [Monitor("ReduceLROnPlateau", Settings())]
    keras_end.send(messages.Monitors(monitors))
    keras_end.send(messages.AugmentedInputs(None))
    keras_end.send(messages.Simulations([]))

    assert remote.list_monitors() == monitors
    assert remote.sample_augmented_inputs() is None
    remote.start_simulations([RUN.history], 5, 2.0)
    assert remote.receive_simulations() == []

    assert isinstance(keras_end.receive(), messages.ListMonitors)
    assert isinstance(keras_end.receive(), messages.SampleAugmentation)
    assert keras_end.receive() == messages.Simulate([RUN.history], 5, 2.0)


@pytest.mark.parametrize("should_stop", [False, True])
def test_training_sends_batches_then_the_epoch_end_then_a_stop_decision(
    remote, keras_end, should_stop
):
    remote.batch_provider = provider = mock.Mock(should_continue=not should_stop)
    provider.get_next_batch.side_effect = [(np.arange(3),), None]
    for message in (messages.BatchRequest(), STEP, messages.BatchRequest(), EPOCH, RUN):
        keras_end.send(message)

    assert remote.train(provider) == RUN

    calls = [name for name, *_ in provider.method_calls]
    assert calls == ["get_next_batch", "on_step", "get_next_batch", "on_epoch_end"]
    assert isinstance(keras_end.receive(), messages.Train)
    np.testing.assert_array_equal(keras_end.receive().batch, [np.arange(3)])
    assert isinstance(keras_end.receive(), messages.EndOfEpoch)
    assert keras_end.receive() == messages.StopDecision(should_stop)


def test_a_failure_is_raised_in_the_torch_process(remote, keras_end):
    keras_end.send(Failure("no data", "traceback"))
    with pytest.raises(RemoteError) as raised:
        remote.wait_for_fit()
    assert raised.value.failure == Failure("no data", "traceback")


def test_an_unsupported_keras_script_keeps_its_location(remote, keras_end):
    keras_end.send(UnsupportedScriptError("it resumes", SourceLocation("train.py", 7)))
    with pytest.raises(UnsupportedKerasScriptError) as raised:
        remote.wait_for_fit()
    assert raised.value.location == SourceLocation("train.py", 7)


def test_a_response_of_another_type_is_rejected(remote, keras_end):
    keras_end.send(messages.Monitors([]))
    with pytest.raises(TypeError, match="Received Monitors, expected KerasProbes"):
        remote.get_probes()


def test_finish_discards_pending_responses_and_is_sent_once(remote, channels, keras_end):
    after_fit = AfterFit(None, "best", False, frozenset(), {}, {})
    for message in (messages.Simulations([]), Failure("abandoned"), after_fit):
        keras_end.send(message)

    assert remote.finish() == remote.finish() == after_fit

    channels[0].close()
    assert isinstance(keras_end.receive(), messages.Finish)
    with pytest.raises(EOFError):
        keras_end.receive()
