"""Record Keras's decisions on the generated cases. Supports Keras 2.2+ and Python 3.6+.

python -m tests.releases.observe_keras keras|tf_keras|tensorflow.keras OUT.json
"""

import hashlib
import importlib
import inspect
import json
import sys

import numpy as np

from tests.releases import cases

FIT_CASE_COUNT = 12
AUTO_MONITORS = ["val_loss", "val_acc", "val_accuracy", "val_auc", "val_acc_top5", "val_recall"]


def hash_cases():
    return hashlib.sha256(json.dumps(cases.generate_cases(), sort_keys=True).encode()).hexdigest()


def get_supported_settings(keras):
    names = inspect.signature(keras.callbacks.EarlyStopping.__init__).parameters
    return sorted(set(names) - {"self", "verbose"})


def build_one_weight_model(keras):
    inputs = keras.layers.Input((1,))
    model = keras.models.Model(inputs, keras.layers.Dense(1, use_bias=False)(inputs))
    model.compile("sgd", "mse")
    return model


def observe_stopper(keras, model, stopper, values, use_fit=False):
    """Return "stop stopped best kept" for `values`. The weight of `model` stores the epoch."""
    state = {"stop": 0, "best": "-", "value": None}

    def set_epoch_state(epoch, logs):
        model.set_weights([np.full((1, 1), epoch + 1)])
        # Create a new float each epoch, so that `is` identifies the epoch of `stopper.best`.
        logs[stopper.monitor] = state["value"] = float(repr(values[epoch]))
        state["stop"] = epoch + 1

    def record_best_epoch():
        if stopper.best is state["value"]:
            state["best"] = state["stop"]

    model.stop_training = False
    try:
        if use_fit:
            lambda_callback = keras.callbacks.LambdaCallback
            callbacks = [
                lambda_callback(on_epoch_end=set_epoch_state),
                stopper,
                lambda_callback(on_epoch_end=lambda *_: record_best_epoch()),
            ]
            zero = np.zeros((1, 1))
            model.fit(zero, zero, epochs=len(values), verbose=0, callbacks=callbacks)
        else:
            stopper.set_model(model)
            stopper.on_train_begin()
            for epoch in range(len(values)):
                logs = {}
                set_epoch_state(epoch, logs)
                stopper.on_epoch_end(epoch, logs)
                record_best_epoch()
                if model.stop_training:
                    break
            stopper.on_train_end()
        kept = int(model.get_weights()[0][0, 0])
    except TypeError:  # Up to 2.4, a restore with nothing saved is `set_weights(None)`.
        kept = "-"
    return f"{state['stop']} {int(model.stop_training)} {state['best']} {kept}"


def observe_all_cases(keras):
    model, accepted = build_one_weight_model(keras), get_supported_settings(keras)

    def build_stopper(case):
        return keras.callbacks.EarlyStopping(**{name: case["settings"][name] for name in accepted})

    record = {"cases": hash_cases(), "settings": accepted, "first": [], "second": [], "fit": []}
    for index, case in enumerate(cases.generate_cases()):
        stopper = build_stopper(case)
        record["first"].append(observe_stopper(keras, model, stopper, case["values"]))
        if index % 4 == 0:
            record["second"].append(observe_stopper(keras, model, stopper, case["second_values"]))
        if index < FIT_CASE_COUNT:
            record["fit"].append(
                observe_stopper(keras, model, build_stopper(case), case["values"], True)
            )
    record["auto"] = {}
    for monitor in AUTO_MONITORS:
        try:
            outcome = observe_stopper(
                keras, model, keras.callbacks.EarlyStopping(monitor, patience=9), [1.0, 2.0]
            )
            record["auto"][monitor] = {"1": "min", "2": "max"}[outcome.split()[2]]
        except ValueError:  # Keras 3 looks up the model's metrics, and this model has none.
            record["auto"][monitor] = None
    return record


if __name__ == "__main__":
    with open(sys.argv[2], "w") as file:  # noqa: PTH123
        json.dump(observe_all_cases(importlib.import_module(sys.argv[1])), file)
