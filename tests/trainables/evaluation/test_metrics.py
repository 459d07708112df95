import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, precision_recall_curve, recall_score

from shapenas_trainables.evaluation import metrics

LABELS = st.lists(st.integers(0, 4), min_size=6, max_size=40).map(torch.tensor)


@given(labels=LABELS, seed=st.integers(0, 1000))
def test_accuracies_match_scikit_learn(labels, seed):
    predicted = torch.from_numpy(np.random.default_rng(seed).integers(0, 6, len(labels)))
    expected = recall_score(labels, predicted, labels=labels.unique(), average="macro")
    assert metrics.compute_class_accuracy(predicted, labels) == pytest.approx(expected)
    assert metrics.compute_accuracy(predicted, labels) == pytest.approx(
        recall_score(labels, predicted, average="micro")
    )


@given(labels=LABELS, seed=st.integers(0, 1000), ties=st.booleans())
def test_map_matches_scikit_learn_with_query_excluded(labels, seed, ties):
    rng = np.random.default_rng(seed)
    descriptors = np.eye(3)[rng.integers(0, 3, len(labels))] if ties else rng.normal(size=(len(labels), 5))
    normalized = descriptors / np.linalg.norm(descriptors, axis=1, keepdims=True)
    precisions = [
        average_precision_score(relevant, np.delete(normalized @ normalized[query], query))
        for query in range(len(labels))
        if (relevant := np.delete((labels == labels[query]).numpy(), query)).any()
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "_MAX_PAIRS_PER_CHUNK", 50)
        assert metrics.compute_retrieval_metrics(torch.from_numpy(descriptors), labels).map == pytest.approx(
            np.mean(precisions)
        )


@pytest.mark.parametrize("count", [1, 3])
def test_retrieval_metrics_are_none_without_same_class_pair(count):
    assert metrics.compute_retrieval_metrics(torch.rand(count, 4), torch.arange(count)) is None


@given(labels=LABELS, seed=st.integers(0, 1000))
def test_curve_and_auc_match_interpolated_scikit_learn_curve(labels, seed):
    normalized = torch.nn.functional.normalize(torch.randn(len(labels), 5, generator=torch.manual_seed(seed)))
    curves, areas = [], []
    for query in range(len(labels)):
        if (relevant := np.delete((labels == labels[query]).numpy(), query)).any():
            precision, recall, _ = precision_recall_curve(
                relevant, np.delete((normalized @ normalized[query]).numpy(), query)
            )
            precision, recall = precision[:-1], recall[:-1]
            curves.append([precision[recall >= level].max() for level in metrics.RECALL_LEVELS])
            areas.append(np.mean([precision[recall >= level].max() for level in set(recall) - {0}]))
    result = metrics.compute_retrieval_metrics(normalized, labels)
    assert result.precisions == pytest.approx(np.mean(curves, axis=0).tolist())
    assert result.auc == pytest.approx(np.mean(areas)) and result.auc >= result.map - 1e-12
