from dataclasses import replace

import pytest
import torch

from shapenas_spaces import Outputs
from shapenas_trainables.data.loaders import VoxelLoader
from shapenas_trainables.evaluation import evaluator
from shapenas_trainables.evaluation.evaluator import (
    compute_predictions,
    evaluate_network,
    evaluate_predictions,
)
from tests.support.trainers import CPU


class AlternatingNetwork(torch.nn.Module):
    """Confidently predicts class 0 for even grids, and weakly predicts class 1 for odd ones."""

    def __init__(self, max_grid_count=float("inf")):
        super().__init__()
        self.max_grid_count, self.grid_counts = max_grid_count, []

    def forward(self, voxels):
        if len(voxels) > self.max_grid_count:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
        self.grid_counts.append(len(voxels))
        return Outputs(torch.tensor([[9.0, 0], [0, 1]]).repeat(len(voxels) // 2, 1), voxels.flatten(1))


def test_evaluation_reports_single_rotation_and_averaged_accuracy(dataset):
    loader = VoxelLoader(dataset.inputs["voxels"].test.select_subset(range(2)), CPU)  # Both are of class 0.
    scores = evaluate_network(AlternatingNetwork(), loader, "test")
    assert (scores["test_class_accuracy"], scores["test_rotation_class_accuracy"]) == (1, 0.5)
    assert "test_unleaked_accuracy" not in scores


@pytest.mark.parametrize(("average_rotations", "expected"), [(True, 1 / 3), (False, 1 / 6)])
def test_unleaked_accuracy_excludes_leaked_shapes(dataset, average_rotations, expected):
    test = dataset.inputs["voxels"].test.select_subset(range(4))
    test = replace(test, labels=(0, 0, 1, 1), leaked_indices=(0,), average_rotations=average_rotations)
    correct_once, class_zero = [[0.9, 0.1], [0.4, 0.6]], [[1.0, 0.0], [1.0, 0.0]]
    by_rotation = torch.tensor([class_zero, correct_once, class_zero, class_zero])
    scores = evaluate_predictions(by_rotation, torch.eye(4), VoxelLoader(test, CPU), "test", None)
    assert scores["test_unleaked_accuracy"] == pytest.approx(expected)
    assert scores["test_unleaked_class_accuracy"] == pytest.approx(1.5 * expected)


def test_batch_size_scales_with_memory_capacity(dataset, monkeypatch):
    def get_largest_batch(capacity):
        monkeypatch.setattr(evaluator, "get_memory_capacity", lambda _: capacity)
        compute_predictions(network := AlternatingNetwork(), VoxelLoader(dataset.inputs["voxels"].test, CPU))
        return max(network.grid_counts)

    assert get_largest_batch(1) == 2 < get_largest_batch(50 << 20) < get_largest_batch(100 << 20) < 40


def test_batch_size_halves_after_out_of_memory_error(dataset):
    loader = VoxelLoader(dataset.inputs["voxels"].test, CPU)
    expected = compute_predictions(AlternatingNetwork(), loader)
    torch.testing.assert_close(compute_predictions(AlternatingNetwork(max_grid_count=5), loader), expected)
    with pytest.raises(RuntimeError, match="ALLOC_FAILED"):
        compute_predictions(AlternatingNetwork(max_grid_count=1), loader)
