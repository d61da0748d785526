import numpy as np
import pytest
from scipy import stats

from parity.checks.seeds.intervals import Interval, compute_critical_value, estimate_difference


@pytest.mark.parametrize("degrees", [1, 1.3, 2, 4.7, 18, 198, 2000])
def test_critical_value_equals_scipys(degrees):
    for confidence in (0.95, 0.975, 0.99975):
        expected = stats.t.ppf((1 + confidence) / 2, degrees)
        assert compute_critical_value(confidence, degrees) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("first_size", "second_size"), [(2, 2), (3, 10), (10, 10), (40, 7)])
def test_interval_equals_scipys_welch_interval(first_size, second_size):
    rng = np.random.default_rng(0)
    first, second = rng.normal(0, 1, first_size), rng.normal(1, 3, second_size)
    expected = stats.ttest_ind(second, first, equal_var=False).confidence_interval(0.975)
    interval = estimate_difference(first.tolist(), second.tolist(), 0.975)
    assert interval == pytest.approx((second.mean() - first.mean(), *expected), rel=1e-6)


def test_one_constant_sample_gives_the_other_samples_interval():
    expected = stats.ttest_1samp([-3, -1, -2, -6], 0).confidence_interval(0.95)
    assert estimate_difference([10] * 4, [7, 9, 8, 4], 0.95)[1:] == pytest.approx(expected)


def test_constant_samples_differ_only_if_chance_cannot_explain_them():
    assert estimate_difference([5, 5], [5, 5], 0.975) == Interval(0, 0, 0)
    assert estimate_difference([5] * 4, [6] * 4, 0.975) is None
    assert estimate_difference([5] * 5, [6] * 5, 0.975) == Interval(1, 1, 1)


def test_one_value_gives_no_interval():
    assert estimate_difference([1.0], [1.0, 2.0], 0.95) is None
