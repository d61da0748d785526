"""Every parameter of `fit` is accounted for, and the reference uses it as real Keras does."""

import inspect
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from keras_side.probes.callbacks import flatten_callbacks
from keras_side.scripts import fit_parameters
from keras_side.scripts.fit_parameters import find_unsupported_arguments
from parity.protocol.workload import FitOptions, Workload
from tests.helpers.small import Port, X, Y, assert_passes, build_keras_model, run_check

LIBRARIES = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf-keras"])
ROWS = np.arange(12, dtype="float32")[:, None]
EPOCHS = 6


def find_unsupported(fit, *args, **options):
    call = inspect.signature(fit).bind(None, *args, **options)
    call.apply_defaults()
    return list(find_unsupported_arguments(call))


@LIBRARIES
def test_each_installed_parameter_is_in_exactly_one_set(library):
    groups = ("HONOURED", "IRRELEVANT", "GENERATOR_ONLY")
    names = [name for group in groups for name in getattr(fit_parameters, group)]
    parameters = inspect.signature(library.Model.fit).parameters
    assert [name for name in parameters if names.count(name) != 1] == []


def test_unknown_parameter_is_unsupported_unless_it_has_its_default():
    def fit(self, x=None, validation_data=None, warmup=0, *args, **options):
        pass

    assert find_unsupported(fit) == find_unsupported(fit, warmup=0, verbose=2) == []
    assert find_unsupported(fit, warmup=[0], decay=None) == ["warmup", "decay"]
    assert find_unsupported(fit, None, None, 0, 1) == ["args"]
    assert find_unsupported(tf_keras.Model.fit, [], workers=2) == []
    assert find_unsupported(tf_keras.Model.fit, iter([]), workers=2) == ["workers"]


def test_callbacks_are_flattened_as_by_keras():
    first, second = keras.callbacks.EarlyStopping(), keras.callbacks.TerminateOnNaN()
    for callbacks in (None, [], first, [[first], (second,)], {"z": first, "a": [second]}):
        container = keras.callbacks.CallbackList(callbacks)
        assert flatten_callbacks(callbacks) == flatten_callbacks(container) == container.callbacks


def create_data(library, kind):
    """Return 6 batches of 2 samples, as a source of `kind`."""
    if kind == "arrays":
        return ROWS
    batches = [(rows, rows) for rows in np.split(ROWS, 6)]
    if kind == "indexed":
        members = {"__len__": lambda _: 6, "__getitem__": lambda _, index: batches[index]}
        return type("Batches", (library.utils.Sequence,), members)()
    dataset = tf.data.Dataset.from_tensor_slices((ROWS, ROWS)).batch(2)
    return dataset if kind == "dataset" else dataset.filter(lambda *_: True)


def record_batch_sizes(library, data, **options):
    """Run the real `fit`, and return the size of each training batch, by epoch."""
    epochs = []

    class Recorder(library.Model):
        def train_step(self, batch):
            epochs[-1].append(len(batch[0]))
            return {"loss": 0.0}

        def call(self, x):
            return x

    model = Recorder()
    model.compile(run_eagerly=True)
    callback = library.callbacks.LambdaCallback(on_epoch_begin=lambda *_: epochs.append([]))
    targets = data if data is ROWS else None
    model.fit(data, targets, shuffle=False, callbacks=[callback], verbose=0, **options)
    return epochs


@pytest.mark.slow
@pytest.mark.third_party_warnings
@LIBRARIES
@pytest.mark.parametrize("kind", ["arrays", "indexed", "dataset", "unknown length"])
@pytest.mark.parametrize("steps", [3, 5, 6, 8])
def test_epochs_have_the_steps_of_the_real_fit(library, kind, steps):
    data = create_data(library, kind)
    options = {"steps_per_epoch": steps, "epochs": EPOCHS, "batch_size": None}
    if kind == "arrays":
        options["batch_size"] = 2
    expected = list(map(len, record_batch_sizes(library, data, **options)))
    expected += [0] * (EPOCHS - len(expected))

    source = SimpleNamespace(steps=None if kind == "unknown length" else 6, pass_length=6)
    workload = Workload(data, None, FitOptions(**options), lambda *_: source)
    workload.follows_keras_2 = library is tf_keras
    assert (workload.list_epoch_steps() or [steps] * EPOCHS) == expected
    assert bool(workload.get_epoch_layout().uneven_steps) == (len(set(expected)) > 1)


@pytest.mark.slow
@pytest.mark.third_party_warnings
@LIBRARIES
@pytest.mark.parametrize("batch_size", [None, 5])
def test_arrays_are_batched_as_by_the_real_fit(library, batch_size):
    options = {"steps_per_epoch": 2, "epochs": EPOCHS, "batch_size": batch_size}
    workload = Workload(ROWS, None, FitOptions(**options), None)
    workload.follows_keras_2 = library is tf_keras
    epochs = map(workload.iterate_train_batches, range(1, EPOCHS + 1))
    actual = [[len(batch[0]) for batch in batches] for batches in epochs]
    assert actual == record_batch_sizes(library, ROWS, **options)


@pytest.mark.slow
def test_check_port_validates_in_batches_of_validation_batch_size():
    def compute_logs(self, batches):
        assert [len(x) for x, _ in batches] == [18, 18]
        return Port.logs(self, batches)

    port = Port().override(logs=compute_logs)
    assert_passes(run_check(build_keras_model(), port, validation_batch_size=18))


@pytest.mark.slow
def test_check_port_reports_the_empty_epoch_of_a_stream_of_unknown_length():
    train = tf.data.Dataset.from_tensor_slices((X[:64], Y[:64])).batch(16).filter(lambda *_: True)
    report = run_check(build_keras_model(), Port(), train=train, steps_per_epoch=4)
    assert [(finding.name, *finding.evidence.values()) for finding in report.findings] == [
        ("uneven-epochs", "4, 0, 4")
    ]
