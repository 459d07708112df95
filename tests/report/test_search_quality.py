import pytest

from shapenas.report.figures.grids import collect_grid_trials
from shapenas.report.importance import make_importance_table, make_point_table
from shapenas.report.search_quality import compute_progress_curves, make_ranking_table
from shapenas.study.results import Results, compute_unshared_seconds
from shapenas.study.trial_results import CandidateResult

DURATIONS = {"seconds": 180, "search_seconds": 120, "retrain_seconds": 60}
TUNING_SETTINGS = {"tuning.objectives": ["val_map"], "tuning.random_trials": 2, "tuning.grace": 0.2}


def test_shared_search_is_counted_once_and_equal_times_are_not_merged(study):
    for seed, channels in (0, 4), (0, 8), (1, 4):
        identity = {"channels": channels, "search_id": f"search-{seed}"}
        study.add_trial("supernet", seed, 0.9, identity=identity, metrics=DURATIONS)
    control = {"control_of": "supernet", "search_id": "search-0"}
    study.add_trial("a-control", 0, 0.9, template="supernet", identity=control, metrics=DURATIONS)

    assert compute_unshared_seconds(Results.load(study.save()).trials).sum() == 2 * 120 + 4 * 60


def test_progress_compares_search_with_its_control(study):
    for seed, score in enumerate([0.8, 0.7, 0.9]):
        study.add_trial("supernet", seed, score, metrics=DURATIONS)
        control = {"control_of": "supernet"}
        study.add_trial("random", seed, score - 0.1, template="supernet", identity=control, metrics=DURATIONS)
    study.add_trial("beam", 0, 0.9)

    panels = compute_progress_curves(Results.load(study.save()))

    assert list(panels) == ["supernet"]
    assert panels["supernet"]["supernet"].to_dict() == {3: 0.8, 6: 0.8, 9: 0.9}
    assert panels["supernet"]["random"].to_dict() == pytest.approx({1: 0.7, 2: 0.7, 3: 0.8})


def test_ranges_are_ranked_by_their_objective_against_random_search(study):
    points = [(0.6, "complete"), (0.8, "complete"), (0.99, "pruned"), (0.9, "complete")]
    for point, (score, status) in enumerate(points):
        identity, metrics = {"point": point, "variant": f"point-{point}"}, DURATIONS | {"val_map": score}
        study.add_trial("beam", 0, 1 - score, identity=identity, metrics=metrics, status=status)
    results = Results.load(study.save(TUNING_SETTINGS))

    curves = compute_progress_curves(results)["beam"]

    assert results.compared_trials["point"].tolist() == [3]
    assert curves["beam"].to_dict() == {3: 0.6, 6: 0.8, 9: 0.8, 12: 0.9}
    assert curves["random search, estimated"].to_dict() == pytest.approx(
        {3: 0.7, 6: 0.75, 9: 0.775, 12: 0.7875}
    )


@pytest.mark.parametrize(
    ("final_ranks", "tau", "verdict"),
    [
        ([0, 1, 2, 3, 4], 1, "Predictive"),
        ([4, 3, 2, 1, 0], -1, "Misleading"),
        ([1, 4, 0, 3, 2], 0, "No clear relation"),
        ([0, 1, 2], 1, "Too few to tell"),
    ],
)
def test_ranking_table_correlates_search_and_retrained_scores(study, final_ranks, tau, verdict):
    for seed, rank in enumerate(final_ranks):
        winner = CandidateResult(name="root", parent=None, metrics={"val_accuracy": 0.5 + seed / 100})
        study.add_trial("beam", seed, 0.8 + rank / 100, candidates=(winner,), selected_candidate="root")

    (row,) = make_ranking_table(Results.load(study.save())).to_dict("records")

    assert (row["τ"].value, row["Verdict"]) == (pytest.approx(tau), verdict)


def test_range_tables_find_important_setting_and_early_ranking(study, rng, monkeypatch):
    rates = rng.uniform(0, 1, 24).tolist()
    for point, rate in enumerate(rates):
        identity = {"point": point, "variant": f"point-{point}"}
        values = {"beam.dropout": rate, "beam.sigmoid": bool(point % 2)}
        study.add_trial("beam", 0, 0.5, identity=identity, metrics={"val_map": rate}, parameters=values)
    ranges = {"seed": 0, "beam.dropout": {"low": 0, "high": 1, "log": False}, "beam.sigmoid": [False, True]}
    results = Results.load(study.save(TUNING_SETTINGS | {"ranges.beam": ranges}))

    def load_step_records(_, trial):
        final_score = results.trial_results[trial].metrics["val_map"]
        scores = [0, 1 - final_score, *[final_score] * 8]  # The second of ten epochs ends at 20%.
        return [{"stage": "retrain", "metrics": {"val_map": score}} for score in scores]

    monkeypatch.setattr("shapenas.report.search_quality.load_step_records", load_step_records)

    assert make_importance_table(results, "beam")["Setting"][0] == "beam.dropout"
    assert make_point_table(results, "beam")["beam.dropout"][0].value == max(rates)
    assert [cell.value for cell in make_ranking_table(results)["τ"]] == pytest.approx([-1])


def test_grid_axes_come_from_parameters_not_variant_names(study):
    for width, depth in (1, 1), (1, 2), (3, 1), (3, 2):
        values = {"beam.width": width, "beam.depth": depth}
        study.add_trial(
            "beam", 0, 0.9, identity={"variant": f"{width}{depth}"}, parameters=values, overrides=values
        )
    study.add_trial("beam", 0, 0.9, identity={"variant": "named=like, a=grid"})

    grids = collect_grid_trials(Results.load(study.save()))

    assert list(grids) == [("beam", "beam.depth")]
    assert grids["beam", "beam.depth"].groupby("line")["value"].agg(list).to_dict() == {
        "beam, beam.width=1, 4 channels": [1, 2],
        "beam, beam.width=3, 4 channels": [1, 2],
    }
