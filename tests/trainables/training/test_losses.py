import pytest
import torch

from shapenas_spaces import Outputs
from shapenas_trainables.data.loaders import Batch
from shapenas_trainables.training.losses import clustering_loss, retrieval_loss


def evaluate_loss(function, descriptors, labels):
    descriptors, labels = torch.tensor(descriptors).float(), torch.tensor(labels)
    return function(Outputs(descriptors, descriptors), Batch({}, labels, labels, labels), 0).item()


@pytest.mark.parametrize(
    ("descriptors", "expected"),
    [([(1, 0), (3, 0), (0, 1)], 0), ([(1, 0), (0, 1), (-1, -1)], 1), ([(1, 0), (1, 0), (1, 0)], 3)],
)
def test_clustering_loss_is_zero_only_for_compact_separated_classes(descriptors, expected):
    assert evaluate_loss(clustering_loss, descriptors, [0, 0, 1]) == expected


@pytest.mark.parametrize(("labels", "expected"), [([0, 1, 1], (0.6 + 0) / 2), ([1, 1, 1], 0)])
def test_retrieval_loss_equals_mean_positive_cosine_between_classes(labels, expected):
    assert evaluate_loss(retrieval_loss, [(9, 0), (3, 4), (-1, 0)], labels) == pytest.approx(expected)
