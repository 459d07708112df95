from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from shapenas.report.comparisons import describe_control_comparisons, make_comparison_table, select_best_group
from shapenas.report.statistics import estimate_required_seed_count
from shapenas.report.summary import describe_best_group
from shapenas.study.results import SCORE_LABELS, Results

CONTROL_SCORES = [0.70, 0.80, 0.90]


def make_row(control_of, seed, score, channels=8):
    identity = {"method": "beam-root" if control_of else "beam", "variant": "", "seed": seed}
    columns = {"control_of": control_of, "channels": channels, "status": "complete"}
    return identity | columns | dict.fromkeys(SCORE_LABELS, score)


def describe_rows(rows):
    return " ".join(describe_control_comparisons(Results(Path(), None, pd.DataFrame(rows), None, {})))


def describe_comparison(scores):
    rows = [make_row(None, seed, score) for seed, score in enumerate(scores)]
    rows += [make_row("beam", seed, score) for seed, score in enumerate(CONTROL_SCORES)]
    return describe_rows(rows[::-1])


def simulate_verdicts(rng, gain):
    """Simulate three widths, whose seeds differ far more than a search does from its control."""
    return describe_rows(
        make_row(control_of, seed, 0.8 + 0.02 * seed + mean + search_noise + rng.normal(0, 0.002), channels)
        for channels in (8, 16, 24)
        for control_of, mean in ((None, gain), ("beam", 0))
        for seed, search_noise in enumerate(rng.normal(0, 0.005, 5))
        for _ in range(3)  # Counting these retrainings as seeds would raise the false positive rate.
    )


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.72, 0.83, 0.92], "Searching helped"),
        ([0.68, 0.77, 0.88], "did harm"),
        ([0.72, 0.79, 0.92], "No clear"),
    ],
)
def test_control_verdict_follows_paired_interval(scores, expected):
    low, high = stats.ttest_rel(scores, CONTROL_SCORES).confidence_interval()
    verdict = describe_comparison(scores)
    assert f"{100 * low:+.1f} to {100 * high:+.1f}" in verdict
    assert expected in verdict
    assert ("a new study would need" in verdict) == (expected == "No clear")


def test_unclear_verdict_gives_required_seed_count():
    count = estimate_required_seed_count([0.02, -0.01, 0.02])
    assert f"would need about {count:.0f} seeds" in describe_comparison([0.72, 0.79, 0.92])
    assert "would need over 1,000 seeds" in describe_comparison([0.72, 0.78, 0.90])


def test_control_verdict_is_withheld_with_two_seeds():
    verdict = describe_comparison([0.8, 0.91])
    assert "+10.5 points" in verdict
    assert "cannot tell" in verdict


@pytest.mark.slow
def test_control_verdicts_have_5_percent_error_rate_and_detect_gain(rng):
    assert 0.02 < np.mean(["Searching" in simulate_verdicts(rng, 0) for _ in range(300)]) < 0.08
    assert all("Searching helped" in simulate_verdicts(rng, 0.03) for _ in range(10))


def test_headline_quotes_best_mean_when_best_run_is_in_another_group(study):
    for method, scores in {"beam": [0.95, 0.60, 0.70], "supernet": [0.89, 0.90, 0.91]}.items():
        for seed, score in enumerate(scores):
            study.add_trial(method, seed, score)
    results = Results.load(study.save())

    headline = describe_best_group(results, results.chosen)

    assert results.chosen["method"] == "beam"
    assert select_best_group(results) == ("supernet", "", 4)
    assert "supernet, 4 channels scores 90.0 ± 1.0%" in headline
    assert "another group" in headline
    assert make_comparison_table(results)["Difference"][0].value == pytest.approx(-15)
