import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shapenas_spaces.cost import measure_cost
from shapenas_trainables.data.loaders import VoxelLoader
from shapenas_trainables.methods.base import SearchContext
from shapenas_trainables.methods.beam.architectures import plan_root_control
from shapenas_trainables.methods.beam.concurrency import run_jobs_on_streams
from shapenas_trainables.methods.beam.search import BeamSearch
from shapenas_trainables.methods.beam.tree import BeamTree
from tests.support.tiny_settings import make_tiny_settings


def list_both_children(node):
    return [(*node, "widen"), (*node, "deepen")]


def run_cached_search(settings, list_children, compute_rank):
    """Return each round's beam, the best node, and the nodes in training order."""
    tree, beams, trained = BeamTree(settings, list_children), {}, []
    while tree.beam:
        beams[tree.rounds] = tree.beam
        trained.append(tree.list_untrained_nodes()[0])
        tree.record_rank(trained[-1], compute_rank(trained[-1]))
    return beams, tree.best_node, trained


def run_uncached_search(settings, list_children, compute_rank):
    """Run the published algorithm, in which every round trains its whole lookahead again."""
    beam, beams, ranks = [()], {}, {(): compute_rank(())}
    for done in range(settings.max_rounds):
        beams[done], before, leaves = beam, max(ranks.values())[0], []

        def expand_node(node, depth, leaves=leaves):
            for child in list_children(node):
                ranks[child] = compute_rank(child)
                if depth == 1 or not list_children(child):
                    leaves.append(child)
                else:
                    expand_node(child, depth - 1)

        for state in beam:
            expand_node(state, settings.depth)
        best_leaves = sorted(leaves, key=ranks.get, reverse=True)[: settings.width]
        beam = list(dict.fromkeys(leaf[: done + 1] for leaf in best_leaves))
        if not beam or (
            done + 1 >= settings.min_rounds and max(ranks.values())[0] - before < settings.tolerance
        ):
            break
    return beams, max(ranks, key=ranks.get), ranks


@given(seed=st.integers(0, 10**6), width=st.integers(1, 3), depth=st.integers(1, 3), rounds=st.integers(1, 5))
def test_tree_matches_uncached_search_and_trains_each_node_once(seed, width, depth, rounds):
    def list_children(node):
        return [
            child for child in list_both_children(node) if random.Random(f"legal{seed}{child}").random() < 0.8
        ]

    def compute_rank(node):
        return (random.Random(f"{seed}{node}").random() + 0.2 * len(node),)

    settings = make_tiny_settings("beam", width=width, depth=depth, min_rounds=1, max_rounds=rounds)
    beams, best, trained = run_cached_search(settings, list_children, compute_rank)
    plain_beams, plain_best, ranks = run_uncached_search(settings, list_children, compute_rank)
    assert beams.items() <= plain_beams.items() and best == plain_best
    assert sorted(trained) == sorted(ranks)


def test_lookahead_finds_node_missed_by_greedy_search():
    scores = {(): 0.5, ("widen",): 0.6, ("deepen",): 0.4, ("deepen", "widen"): 0.9}

    def best(depth):
        settings = make_tiny_settings("beam", width=1, depth=depth, max_rounds=4)
        return run_cached_search(settings, list_both_children, lambda node: (scores.get(node, 0.55),))[:2]

    assert best(depth=1)[1] == ("widen",)
    beams, winner = best(depth=2)
    assert winner == ("deepen", "widen") and beams[1] == [
        ("deepen",)
    ]  # it backtracks through the worse child


@pytest.mark.parametrize(("gain", "min_rounds", "rounds"), [(0.1, 1, 5), (0.0001, 1, 1), (0.0001, 3, 3)])
def test_search_stops_when_gain_is_below_tolerance(gain, min_rounds, rounds):
    settings = make_tiny_settings(
        "beam", width=1, depth=1, min_rounds=min_rounds, max_rounds=5, tolerance=0.001
    )
    beams, *_ = run_cached_search(settings, list_both_children, lambda node: (gain * len(node),))
    assert len(beams) == rounds


@pytest.fixture
def search(dataset):
    train, validation, _ = (VoxelLoader(part, torch.device("cpu")) for part in dataset.inputs["voxels"])
    settings = make_tiny_settings("beam", step_count=2, width=2, hidden=16, max_growth=2)
    return BeamSearch(settings, SearchContext(train=train, validation=validation, seed=3, channels=4))


def test_cached_search_matches_uncached_search_on_real_networks(search):
    while not search.done:
        search.step()

    def train_from_root(node):
        return search.train_node(node, train_from_root(node[:-1])[0] if node else None)

    _, best, ranks = run_uncached_search(
        search.settings,
        search.list_children,
        lambda node: search.compute_rank(node, train_from_root(node)[1]),
    )
    assert ranks == search.tree.ranks and search.tree.rounds == 2
    torch.testing.assert_close(search.get_result().weights, train_from_root(best)[0], rtol=0, atol=0)
    assert list(search.weights) == [best]  # the rest were dropped


def test_search_respects_max_growth_and_breaks_ties_by_size(search):
    while not search.done:
        search.step()
    growth = [
        measure_cost(candidate.architecture).macs / measure_cost(search.root).macs
        for candidate in search.get_candidates()
    ]
    assert 1 < max(growth) <= 2
    assert search.compute_rank((), {"val_loss": 0.5}) > search.compute_rank(("deepen",), {"val_loss": 0.5})
    assert search.compute_rank((), {"val_loss": 0.5}) < search.compute_rank(("deepen",), {"val_loss": 0.4})


@pytest.mark.parametrize("node", [(), ("widen",), ("deepen", "widen", "widen")])
def test_root_control_matches_winner_step_count(search, node):
    root, config = plan_root_control(search.settings, search.context, search.build_architecture(node))
    assert root == search.root and config.compute_step_count(100) == 2 * (2 + len(node))


def test_search_on_streams_matches_sequential_search(dataset):
    def run_search(**options):
        train, validation, _ = (VoxelLoader(split, torch.device("cpu")) for split in dataset.inputs["voxels"])
        context = SearchContext(train=train, validation=validation, seed=0, channels=4, **options)
        search = BeamSearch(make_tiny_settings("beam", width=2, hidden=8, max_growth=2), context)
        pending_counts = []
        while not search.done:
            search.step()
            pending_counts.append(len(search.state_dict()["ahead"]))
        return search.metrics, max(pending_counts)

    metrics, max_pending_count = run_search(run_jobs=run_jobs_on_streams)
    assert (metrics, 0) == run_search()
    assert max_pending_count > 0
