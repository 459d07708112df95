import json

import numpy as np
import pytest
from scipy import stats

from shapenas.errors import StudyError
from shapenas.report.cross_study import compare_studies
from tests.support.simulated_studies import SimulatedStudy

FIRST_SCORES, SECOND_SCORES = [0.70, 0.80, 0.90, 0.50], [0.72, 0.83, 0.92]


@pytest.fixture
def studies(tmp_path):
    first, second = SimulatedStudy(tmp_path / "first"), SimulatedStudy(tmp_path / "second")
    for study, scores in (first, FIRST_SCORES), (second, SECOND_SCORES):
        for seed, score in enumerate(scores):
            study.add_trial("beam", seed, score)
    return first, second


def test_comparison_pairs_common_seeds_and_names_changed_settings(studies, tmp_path):
    first, second = studies

    comparison = compare_studies(first.save(), second.save({"beam.width": 7}))
    comparison.save(tmp_path / "tables")

    low, high = stats.ttest_rel(SECOND_SCORES, FIRST_SCORES[:3]).confidence_interval()
    (row,) = json.loads(comparison.to_json())
    assert (row["Seeds"], row["A"], row["Verdict"]) == (3, 80, "Better")
    assert (row["Low"], row["High"]) == pytest.approx((100 * low, 100 * high))
    assert list(comparison.changed_settings) == ["beam.width"]
    assert "7 in B" in str(comparison)
    assert "smoke" in (tmp_path / "tables/comparison.tex").read_text(encoding="utf-8")


def test_comparison_pairs_chosen_trials_by_shape(studies):
    for study, offset in zip(studies, (1, 0), strict=True):
        for path in study.directory.glob("trials/*/answers.npz"):
            arrays = dict(np.load(path))
            np.savez(path, **arrays | {"predicted": (arrays["labels"] + offset) % 10})

    verdict = compare_studies(*(study.save() for study in studies)).chosen_verdict

    assert "in B classifies 100.0%" in verdict
    assert verdict.endswith("Better.")


@pytest.mark.parametrize(
    ("settings", "changes", "expected"),
    [
        ({"split_seed": 5}, {}, "split_seed: 0 and 5"),
        ({"validation_fraction": 0.3}, {}, "validation_fraction: 0.1 and 0.3"),
        ({}, {"data_fingerprint": "other", "data_name": "bolts"}, "data: .* and bolts"),
    ],
)
def test_comparison_refuses_other_data_or_split_by_name(studies, settings, changes, expected):
    first, second = studies
    with pytest.raises(StudyError, match=expected):
        compare_studies(first.save(), second.save(settings, **changes))


def test_comparison_leaves_out_variants_with_another_split(studies):
    for study, split_seed in zip(studies, (1, 2), strict=True):
        study.add_trial("beam", 0, 0.1, identity={"variant": "resplit"}, overrides={"split_seed": split_seed})

    table = compare_studies(*(study.save() for study in studies)).table

    assert table["Group in A"].tolist() == ["beam, 4 channels"]
