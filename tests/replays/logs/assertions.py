import pytest

from parity.replays.logs import find_curve, read_log

CURVE = [0.59, 0.51, 0.54, 0.48, 0.495, 0.4925]


def read_curve(source, monitor="val_loss", run=None):
    return find_curve(read_log(source), monitor, run)


def assert_curve(source, values=CURVE, **options):
    curve = read_curve(source, **options)
    expected = [value and pytest.approx(value, rel=1e-6, nan_ok=True) for value in values]
    assert curve.values == expected, curve.values
    return curve
