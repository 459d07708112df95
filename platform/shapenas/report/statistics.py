"""Confidence intervals and tests at the 95% level. Each returns None if the sample is too small."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

MIN_SEED_COUNT = 3
MAX_ESTIMATED_SEED_COUNT = 1000
SIGNIFICANCE_LEVEL = 0.05

_POWER = 0.8
_ROUNDING_TOLERANCE = 1e-9


class Interval(NamedTuple):
    """A confidence interval."""

    low: float
    high: float

    @property
    def sign(self) -> int:
        """1 if the interval is above zero, -1 if it is below, and 0 if it contains zero."""
        return int(self.low > 0) - int(self.high < 0)


class VarianceComponents(NamedTuple):
    """The standard deviations due to the search and to retraining."""

    search: float
    retraining: float
    p_value: float  # For the null hypothesis that the search adds no variance.


class RankCorrelation(NamedTuple):
    """Kendall's τ-b and its two-sided p-value."""

    tau: float
    p_value: float


def compute_wilson_interval(proportion: float, sample_count: int) -> Interval:
    """Return the Wilson score interval of `proportion` over `sample_count` samples."""
    test = stats.binomtest(round(proportion * sample_count), sample_count)
    return Interval(*test.proportion_ci(1 - SIGNIFICANCE_LEVEL, "wilson"))


def compute_mean_interval(values: ArrayLike, family_size: int = 1) -> Interval | None:
    """Return Student's interval of the mean of `values`, Bonferroni-corrected for `family_size` intervals."""
    sample = np.asarray(values, float)
    if not _has_variance(sample):
        return None
    confidence = 1 - SIGNIFICANCE_LEVEL / family_size
    return Interval(*stats.t.interval(confidence, len(sample) - 1, sample.mean(), stats.sem(sample)))


def compute_paired_accuracy_interval(
    first_correct: NDArray[np.bool_], second_correct: NDArray[np.bool_]
) -> Interval:
    """Return the interval of the second classifier's accuracy minus the first's, on the same samples.

    It is Agresti and Min's: the Wald interval after adding half a sample to each cell of the 2×2 table.

    Args:
        first_correct: Whether the first classifier is right, for each sample.
        second_correct: The same for the second classifier.
    """
    count = len(first_correct) + 2
    gains = (second_correct & ~first_correct).sum() + 0.5
    losses = (first_correct & ~second_correct).sum() + 0.5
    standard_error = np.sqrt(gains + losses - (gains - losses) ** 2 / count) / count
    bounds = stats.norm.interval(1 - SIGNIFICANCE_LEVEL, (gains - losses) / count, standard_error)
    return Interval(*np.clip(bounds, -1, 1))


def estimate_required_seed_count(differences: ArrayLike, family_size: int = 1) -> float | None:
    """Return the number of seeds at which a paired t-test has 80% power.

    Args:
        differences: The paired differences of a pilot study. Their mean and standard deviation are taken
            as the true ones.
        family_size: The number of comparisons in the Bonferroni correction.

    Returns:
        The seed count, or infinity if it exceeds `MAX_ESTIMATED_SEED_COUNT`.
    """
    sample = np.asarray(differences, float)
    if not _has_variance(sample):
        return None
    effect_size = abs(sample.mean()) / sample.std(ddof=1)

    def compute_power(seed_count: int) -> float:
        critical_value = stats.t.isf(SIGNIFICANCE_LEVEL / family_size / 2, seed_count - 1)
        return float(stats.nct.sf(critical_value, seed_count - 1, effect_size * np.sqrt(seed_count)))

    counts = range(MIN_SEED_COUNT, MAX_ESTIMATED_SEED_COUNT + 1)
    index = bisect_left(counts, _POWER, key=compute_power)
    return counts[index] if index < len(counts) else np.inf


def estimate_variance_components(scores_by_seed: Sequence[Sequence[float]]) -> VarianceComponents | None:
    """Run a one-way random-effects ANOVA on `scores_by_seed`, the scores of each seed's retrainings."""
    sizes = np.array([len(scores) for scores in scores_by_seed])
    if (sizes > 1).sum() < MIN_SEED_COUNT:
        return None
    squared_error = sum(np.var(scores) * len(scores) for scores in scores_by_seed)
    within_variance = squared_error / (sizes.sum() - len(sizes))
    if not np.sqrt(within_variance) > _ROUNDING_TOLERANCE:
        return None
    f_statistic, p_value = stats.f_oneway(*scores_by_seed)
    effective_size = (sizes.sum() - (sizes**2).sum() / sizes.sum()) / (len(sizes) - 1)
    between_variance = max(0, f_statistic - 1) * within_variance / effective_size
    return VarianceComponents(np.sqrt(between_variance), np.sqrt(within_variance), p_value)


def compute_rank_correlation(first_scores: ArrayLike, second_scores: ArrayLike) -> RankCorrelation | None:
    """Return Kendall's τ between `first_scores` and `second_scores`, or None if either is constant."""
    first, second = np.asarray(first_scores, float), np.asarray(second_scores, float)
    if not _has_variance(first) or not _has_variance(second):
        return None
    return RankCorrelation(*map(float, stats.kendalltau(first, second)))


def compute_monte_carlo_p_value(observed: float, null_samples: NDArray[np.int64]) -> float:
    """Return the one-sided p-value of `observed` among `null_samples`. It is never zero."""
    return float((1 + (null_samples >= observed).sum()) / (1 + len(null_samples)))


def compute_expected_maxima(scores: ArrayLike, draw_counts: ArrayLike) -> NDArray[np.float64]:
    """Return the expected maximum of draws with replacement from `scores`, for each of `draw_counts`."""
    ordered = np.sort(np.asarray(scores, float))
    cumulative = np.linspace(0, 1, len(ordered) + 1) ** np.asarray(draw_counts)[:, None]
    return np.asarray(np.diff(cumulative) @ ordered)


def _has_variance(sample: NDArray[np.float64]) -> bool:
    """Equal scores show that the test set is small, not that the variance is zero."""
    return len(sample) >= MIN_SEED_COUNT and bool(sample.std() > _ROUNDING_TOLERANCE)
