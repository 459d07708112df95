"""Seeded simulations of the report's intervals and tests."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats

from shapenas.report.statistics import (
    compute_expected_maxima,
    compute_mean_interval,
    compute_paired_accuracy_interval,
    compute_rank_correlation,
    compute_wilson_interval,
    estimate_required_seed_count,
    estimate_variance_components,
)


@pytest.mark.parametrize("seed_count", [3, 5, 10])
def test_mean_interval_has_95_percent_coverage(seed_count, rng):
    intervals = [compute_mean_interval(scores) for scores in rng.normal(0.9, 0.01, (1500, seed_count))]
    assert np.mean([low < 0.9 < high for low, high in intervals]) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize(("proportion", "sample_count"), [(0.92, 900), (0.97, 100), (0.5, 40)])
def test_wilson_interval_has_95_percent_coverage(proportion, sample_count, rng):
    correct_counts, frequencies = np.unique(rng.binomial(sample_count, proportion, 5000), return_counts=True)
    intervals = (compute_wilson_interval(count / sample_count, sample_count) for count in correct_counts)
    assert (
        0.935 < np.average([low < proportion < high for low, high in intervals], weights=frequencies) < 0.98
    )


@pytest.mark.parametrize(
    ("gain", "loss", "shape_count"), [(0.05, 0.05, 200), (0.06, 0.02, 900), (0.2, 0.05, 40)]
)
def test_paired_accuracy_interval_has_95_percent_coverage(gain, loss, shape_count, rng):
    # 0: both are right. 1: only the second is. 2: only the first is.
    outcomes = rng.choice(3, (1000, shape_count), p=[1 - gain - loss, gain, loss])
    intervals = [compute_paired_accuracy_interval(row != 1, row != 2) for row in outcomes]
    assert 0.93 < np.mean([low < gain - loss < high for low, high in intervals]) < 0.98


def test_statistics_return_none_for_few_or_equal_seeds():
    assert compute_mean_interval([0.8, 0.9]) is None
    assert compute_mean_interval([0.9] * 5) is None
    assert estimate_required_seed_count([0.01] * 5) is None
    assert compute_rank_correlation([0.9] * 5, range(5)) is None
    assert estimate_variance_components([[0.8, 0.9], [0.7, 0.8], [0.9]]) is None


@pytest.mark.parametrize("search_std", [0, 0.02])
def test_variance_components_recover_simulated_values(search_std, rng):
    scores = rng.normal(0.9, search_std, (400, 1)) + rng.normal(0, 0.01, (400, 3))
    components = estimate_variance_components(scores)
    assert components[:2] == pytest.approx((search_std, 0.01), abs=0.003)
    assert (components.p_value < 0.01) == bool(search_std)


@pytest.mark.parametrize(("mean", "family_size"), [(0.5, 1), (-0.3, 1), (0.5, 4)])
def test_required_seed_count_gives_80_percent_power(mean, family_size, rng):
    seed_count = int(estimate_required_seed_count([mean - 1, mean, mean + 1], family_size))
    p_values = stats.ttest_1samp(rng.normal(mean, 1, (4000, seed_count)), 0, axis=1).pvalue
    assert np.mean(p_values < 0.05 / family_size) == pytest.approx(0.81, abs=0.025)


def test_required_seed_count_is_bounded_for_extreme_effects():
    assert estimate_required_seed_count([-1, 0, 1]) == math.inf
    assert estimate_required_seed_count([100, 100.001, 100.002]) == 3


def test_expected_maxima_equal_enumerated_draws():
    scores = [0.7, 0.9, 0.8, 0.8]
    expected = [np.mean(list(map(max, itertools.product(scores, repeat=count)))) for count in (1, 2, 4)]
    assert compute_expected_maxima(scores, [1, 2, 4]) == pytest.approx(expected)
