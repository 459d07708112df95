import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shapenas_trainables.data.cached_dataset import ShrecLabels
from shapenas_trainables.evaluation.shrec import (
    compute_query_metrics,
    compute_shrec_metrics,
    iterate_ranked_lists,
)


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([3, 0, 1, 2, 0], [0.6, 0.6, 0.6, 0.805556, 0.822409, 0.483333, 0.565262]),
        ([3], [1, 0.2, 0.333333, 1, 1, 0.2, 0.366187]),
        ([0, 0], [0] * 7),
    ],
)
def test_query_metrics_match_official_evaluators(gains, expected):
    assert compute_query_metrics(np.array(gains), np.array([1, 3, 2, 3, 1])) == pytest.approx(
        expected, abs=1e-6
    )


@given(st.lists(st.integers(1, 3), min_size=1, max_size=20), st.integers(1, 60))
def test_ideal_list_scores_one_when_truncated(gains, repeats):
    class_gains = np.tile(gains, repeats)
    assert compute_query_metrics(np.sort(class_gains)[::-1][:1000], class_gains) == pytest.approx([1] * 7)


def test_ranked_list_starts_with_query_is_capped_and_shuffles_ties():
    shapes, distances = next(iterate_ranked_lists(np.ones((2400, 2), np.float32), np.zeros(2400, int)))
    assert (len(shapes), shapes[0], distances[0]) == (1000, 0, 0) and 400 < (shapes < 1200).sum() < 600


def test_shrec_metrics_match_manual_values_and_write_submission(tmp_path):
    labels = ShrecLabels("perturbed", tuple("abcd"), ("01", "01", "01", "02"), ("11", "12", "01", "02"))
    angles = np.radians([0, 10, 30, 90])
    descriptors = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
    scores = compute_shrec_metrics(descriptors, np.zeros(4, int), labels, tmp_path)
    lines = [line.split() for line in (tmp_path / "test_perturbed/c").read_text().splitlines()]
    assert [name for name, _ in lines] == list("cbad") and float(lines[3][1]) == pytest.approx(0.5)
    assert scores["shrec_micro_precision"] == pytest.approx((3 * 0.75 + 0.25) / 4)
    assert scores["shrec_macro_precision"] == pytest.approx(0.5)
    # Queries a and b meet another subclass, worth 1, before the class's own id, worth 2.
    swapped = (3 + 1 + 2 / np.log2(3)) / (3 + 2 + 1 / np.log2(3))
    assert scores["shrec_micro_2017_ndcg"] == pytest.approx((2 * swapped + 2) / 4)
