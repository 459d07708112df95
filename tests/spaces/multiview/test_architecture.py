import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shapenas_spaces import load_architecture
from shapenas_spaces.cost import measure_cost
from shapenas_spaces.multiview.config import list_edges
from shapenas_spaces.multiview.genotype import count_skips, derive_cell, validate_cell
from shapenas_spaces.multiview.operation_registry import DEFAULT_OPERATIONS as OPERATIONS
from tests.spaces.examples import CELL, MULTIVIEW

EDGES = list_edges(node_count=4)


def make_alpha(cell):
    alpha = torch.zeros(len(EDGES), len(OPERATIONS))
    for target, edges in enumerate(cell, 2):
        for operation, source in edges:
            alpha[EDGES.index((source, target)), OPERATIONS.index(operation)] = 2
    return alpha


def test_derive_cell_keeps_two_strongest_nonzero_edges():
    alpha = make_alpha(CELL)
    alpha[:, OPERATIONS.index("zero")] = 3
    assert derive_cell(alpha, max_skips=2) == CELL


def test_derive_cell_limits_skip_count():
    alpha = make_alpha(CELL)
    alpha[:, OPERATIONS.index("skip")] = 5
    assert [count_skips(derive_cell(alpha, max_skips)) for max_skips in (8, 2, 0)] == [8, 2, 0]


@given(seed=st.integers(0, 10**6), max_skips=st.integers(0, 3))
def test_derive_cell_returns_valid_cell_for_any_alpha(seed, max_skips):
    cell = derive_cell(3 * torch.randn(14, 8, generator=torch.Generator().manual_seed(seed)), max_skips)
    validate_cell(cell)
    assert count_skips(cell) <= max_skips
    assert all(len({edge.source for edge in edges}) == 2 for edges in cell)


@pytest.mark.parametrize(("views", "size", "channels"), [(1, 8, 4), (3, 27, 5), (20, 33, 7), (2, 224, 4)])
def test_network_matches_float64_at_any_size(views, size, channels):
    network = replace(MULTIVIEW, views=views, image_size=size, channels=channels).build()
    images = torch.rand(5, views, size, size)
    kernel_outputs, stock = network(images), network.double()(images.double())
    assert [tuple(output.shape) for output in kernel_outputs] == [
        (5, 10),
        (5, 16 * channels),
        (5, views, 10),
        (5, views, 16 * channels),
    ]
    torch.testing.assert_close(kernel_outputs.logits, stock.logits.float(), atol=2e-2, rtol=0)


@pytest.mark.parametrize("circular", [True, False])
def test_descriptor_is_invariant_to_view_rotation_with_circular_padding(circular):
    network, views = replace(MULTIVIEW, circular=circular).build(), torch.rand(4, 6, 16, 16)
    difference = (network(views).descriptor - network(views.roll(1, dims=1)).descriptor).abs().max()
    assert (difference < 1e-2) == circular


def test_cost_is_pinned_at_paper_width():
    assert measure_cost(replace(MULTIVIEW, views=12, image_size=224, channels=24)) == (678_296, 678_324_480)


def test_load_architecture_round_trips_and_rejects_invalid_fields():
    assert load_architecture(MULTIVIEW.to_json()) == MULTIVIEW
    fields = json.loads(MULTIVIEW.to_json())
    for change, message in [
        ({"format": 99}, "format 99"),
        ({"space": "other"}, "unknown search space"),
        ({"chanels": 3}, "chanels"),
        ({"normal": [[["conv_7", 0]]] * 4}, "conv_7"),
        ({"normal": [[["skip", 2]]] * 4}, "cannot read state 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_architecture(json.dumps(fields | change))
