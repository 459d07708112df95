from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from shapenas.report import agreement
from shapenas.study.results import Results
from shapenas.study.trial_results import CandidateResult
from shapenas_spaces.multiview.config import list_edges
from shapenas_spaces.multiview.genotype import derive_cell
from shapenas_spaces.multiview.operation_registry import DEFAULT_OPERATIONS

ALPHA_SHAPE = len(list_edges(4)), len(DEFAULT_OPERATIONS)


def encode(cells, operations=DEFAULT_OPERATIONS):
    architectures = [
        SimpleNamespace(cells={"normal": cell}, cell_layout=["normal"], operations=operations)
        for cell in cells
    ]
    return agreement.encode_cells(pd.DataFrame(), architectures)


def simulate_p_values(rng, study_count, max_skips=2, per="node", signal=0.0):
    """Derive five seeds' cells from noise plus a shared α of standard deviation `signal`."""
    p_values = []
    for _ in range(study_count):
        alphas = torch.tensor(signal * rng.normal(size=ALPHA_SHAPE) + rng.normal(size=(5, *ALPHA_SHAPE)))
        search = encode([derive_cell(alpha, max_skips, per) for alpha in alphas])
        p_values.append(agreement.measure_cell_agreement(search, rng).p_value)
    return np.array(p_values)


@pytest.fixture
def few_simulations(monkeypatch):
    monkeypatch.setattr(agreement, "_SIMULATION_COUNT", 199)


@pytest.mark.parametrize(("max_skips", "per"), [(2, "node"), (0, "node"), (2, "edge")])
def test_cell_agreement_of_random_cells_has_5_percent_error_rate(max_skips, per, rng, few_simulations):
    assert 0.01 <= np.mean(simulate_p_values(rng, 200, max_skips, per) <= 0.05) <= 0.085


def test_cell_agreement_detects_shared_preferences(rng, few_simulations):
    assert np.mean(simulate_p_values(rng, 30, signal=1.5) <= 0.05) > 0.9


def test_selection_agreement_has_5_percent_error_rate_and_detects_agreement(rng, few_simulations):
    candidates = [list("abcdef")] * 8
    selections = rng.choice(candidates[0], (400, 8)).tolist()
    p_values = [agreement.measure_selection_agreement(row, candidates, rng).p_value for row in selections]
    assert 0.01 < np.mean(np.array(p_values) <= 0.05) < 0.07

    unanimous = agreement.measure_selection_agreement(["a"] * 8, candidates, rng)
    assert unanimous[:2] == pytest.approx((1, 1 / 6), abs=0.02)
    assert unanimous.p_value < 0.01


def test_cell_distance_ignores_edge_order():
    skip, pool, convolution = ("skip", 0), ("max_pool", 1), ("sep_3", 1)
    search = encode([[(skip, pool)], [(pool, skip)], [(skip, convolution)]])
    assert agreement.compute_cell_distances(search.edges).tolist() == [0, 0.5, 0.5]


def test_agreement_covers_plugin_operations_and_other_node_counts(study):
    cell = [[["my_conv", 0], ["skip", 1]], [["my_conv", 1], ["my_pool", 2]]]
    fields = dict.fromkeys(("normal", "reduction", "fusion"), cell) | {"format": 5, "node_count": 2}
    fields |= {"operations": ["zero", "skip", "my_conv", "my_pool"], "top_cells": "normal"}
    for seed in range(3):
        study.add_trial("my-search", seed, 0.9, template="supernet", fields=fields)
        study.add_trial("supernet", seed, 0.9, identity={"search_id": None})  # As from `shapenas train`.
    results = Results.load(study.save())

    searches = agreement.collect_searched_cells(results)
    table = agreement.make_cell_table(searches)

    assert table["Cell"].tolist() == ["normal", "reduction"]
    assert [cell.value for cell in table["my_conv"]] == [50, 50]
    assert "sep_3" not in table
    (verdict,) = agreement.describe_agreements(agreement.measure_agreements(results, searches))
    assert verdict.startswith("my-search: the seeds agree more than chance. Two seeds share 100.0%")


def test_agreement_verdict_is_negative_for_different_selections(study):
    candidates = tuple(CandidateResult(name=name, parent=None, metrics={}) for name in "abc")
    for seed, name in enumerate("abc"):
        study.add_trial("beam", seed, 0.9, candidates=candidates, selected_candidate=name)

    (verdict,) = agreement.describe_agreements(agreement.measure_agreements(Results.load(study.save()), []))

    assert "no more than chance" in verdict
    assert "share 0.0% of their selected networks" in verdict
