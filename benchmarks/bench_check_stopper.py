"""Benchmark `check_stopper` against running Keras's callback on the same cases."""

import keras

import parity
from benchmarks.harness import Row, time_call
from tests.conformance import stoppers


def measure_rows():
    from parity.conformance import cases
    from tests.releases import observe_keras

    model = observe_keras.build_one_weight_model(keras)
    test_cases = cases.generate_cases(cases.Scope(stoppers.ALL_SETTINGS, {}), edge_cases=False)

    def run_keras_callback():
        for case in test_cases:
            observe_keras.observe_stopper(
                keras, model, keras.callbacks.EarlyStopping(**case.settings.as_dict()), case.values
            )

    baseline = "asking Keras's callback on the same cases", time_call(run_keras_callback, repeats=1)
    faulty_loop = stoppers.mutate_loop(
        stoppers.stop_inline, "wait >= settings.patience", "wait >= min(settings.patience, 10)"
    )
    for label, loop in (("a right loop", stoppers.stop_inline), ("an unknown fault", faulty_loop)):
        yield Row(
            f"`check_stopper`, {label}",
            time_call(lambda loop=loop: parity.check_stopper(loop), repeats=3),
            *baseline,
        )
