"""Rejection of unknown shapes, and size as an input."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

import shapenas
from shapenas.deploy.model import Model
from shapenas.deploy.recognition.fitting import add_reference_set
from shapenas.deploy.recognition.reference_set import Features, ReferenceSet
from shapenas.deploy.recognition.size_model import measure_size
from shapenas.geometry.frames import compute_proportions
from tests.deploy.solid_models import make_solids, write_shape
from tests.deploy.stored_models import MODEL_DIRECTORY, REFERENCE_MODEL_DIRECTORY
from tests.support.commands import run_shapenas
from tests.support.solids import make_triangle_soup


def draw_features(rng, labels, sizes=None):
    """Return Gaussian clusters around one axis for each label."""
    descriptors = np.eye(16)[labels] + 0.05 * rng.normal(size=(len(labels), 16))
    sizes = rng.lognormal(size=len(labels)) if sizes is None else sizes
    return Features(descriptors, 0.1 * rng.normal(size=(len(labels), 6)), sizes)


@pytest.mark.parametrize("validation_count", [10, 100, 1000])
def test_threshold_accepts_97_percent_of_known_shapes(validation_count):
    rng, known_rates, unknown_rates = np.random.default_rng(0), [], []
    for _ in range(20):
        labels = rng.integers(0, 4, 200)
        validation = draw_features(rng, rng.integers(0, 4, validation_count))
        reference = ReferenceSet.fit(draw_features(rng, labels), labels, validation)
        reference = ReferenceSet.deserialize(reference.serialize())
        distances = reference.compute_nearest_distances(validation)
        threshold = reference.fit_thresholds(distances, np.ones(validation_count, bool)).rejection
        for rates, test_labels in ((known_rates, labels), (unknown_rates, labels + 4)):
            rates.append(
                np.mean(reference.compute_nearest_distances(draw_features(rng, test_labels)) > threshold)
            )
    assert np.mean(known_rates) == pytest.approx(0.03, abs=0.012)
    assert np.mean(unknown_rates) > 0.99


def test_predict_rejects_unknown_shape_unless_disabled(solid_model, tmp_path):
    paths = (
        write_shape(make_solids()[0], tmp_path / "a.stl"),
        write_shape(make_triangle_soup(0), tmp_path / "b.stl"),
    )
    known, unknown = solid_model.predict(paths)
    assert (known.is_unknown, known.label) == (False, next(iter(known.top)))
    assert (unknown.is_unknown, unknown.label, len(unknown.top)) == (True, None, 3)
    assert known.novelty < 1 < unknown.novelty
    forced = solid_model.predict(paths, reject=False)[1]
    assert (forced.is_unknown, forced.label, forced.top) == (False, next(iter(unknown.top)), unknown.top)


def test_older_model_rejects_nothing(tmp_path):
    (prediction,) = shapenas.load_model(MODEL_DIRECTORY).predict(
        write_shape(make_triangle_soup(0), tmp_path / "a.stl")
    )
    assert prediction.label
    assert (prediction.is_unknown, prediction.novelty) == (False, None)


def test_cli_evaluate_and_mlflow_agree_with_predict(parts, tmp_path):
    rotation = np.array([[0.6, 0, 0.8], [0, 1, 0], [-0.8, 0, 0.6]])
    paths = [
        write_shape(
            shapenas.load_shape(path).transform(rotation),
            tmp_path / "data" / path.parts[-3] / f"{path.stem}.ply",
        )
        for path in sorted(parts.glob("[gn]*/test/*"))
    ]
    paths.append(write_shape(make_triangle_soup(0, 3), tmp_path / "data/other/soup.ply"))
    expected = shapenas.load_model(REFERENCE_MODEL_DIRECTORY).predict(paths)
    assert {prediction.is_unknown for prediction in expected} == {False, True}

    printed = json.loads(run_shapenas("predict", REFERENCE_MODEL_DIRECTORY, *paths, "--json").stdout)
    assert printed == list(map(asdict, expected))

    scores = shapenas.evaluate(REFERENCE_MODEL_DIRECTORY, tmp_path / "data", out=tmp_path / "out")
    table = pd.read_csv(tmp_path / "out/answers.csv", keep_default_na=False)
    assert table.answer.tolist() == [prediction.label or "" for prediction in expected]
    assert table.confidence.tolist() == pytest.approx(
        [prediction.confidence for prediction in expected], abs=1e-3
    )
    assert scores["test_unknown_rejection_rate"] == 1

    from shapenas.deploy.mlflow_environment import set_mlflow_defaults

    set_mlflow_defaults()
    import mlflow.pyfunc

    served_model = mlflow.pyfunc.load_model(str(REFERENCE_MODEL_DIRECTORY), suppress_warnings=True)
    requests = pd.DataFrame({"content": [path.read_bytes() for path in paths]})
    served = served_model.predict(requests)
    assert served.to_dict("records") == [{name: asdict(row)[name] for name in served} for row in expected]
    assert served_model.predict(requests, params={"reject": False}).label.notna().all()


@pytest.mark.parametrize(
    ("shape_labels", "class_sizes", "uses_size"),
    [([0, 0, 2], [4, 5, 4], True), ([0, 1, 2], [4, 5, 6], False), ([0, 0, 2], None, False)],
    ids=["size separates", "shape separates", "nothing separates"],
)
def test_size_is_used_only_where_classes_need_it(shape_labels, class_sizes, uses_size):
    rng, model = np.random.default_rng(0), shapenas.load_model(MODEL_DIRECTORY)

    def draw_split(count):
        labels = np.arange(count) % 3
        sizes = class_sizes and np.take(class_sizes, labels) * rng.uniform(0.98, 1.02, count)
        return draw_features(rng, np.take(shape_labels, labels), sizes), labels

    validation, labels = draw_split(12)
    probabilities = np.equal.outer(np.take(shape_labels, labels), shape_labels) + rng.uniform(
        0, 0.01, (12, 3)
    )
    metadata, _ = add_reference_set(
        model.metadata, model.files, *draw_split(90), validation, labels, probabilities
    )
    assert (metadata.size_bandwidths is not None) == uses_size


def test_size_model_converts_units_and_rejects_implausible_size(tmp_path):
    base, shape = shapenas.load_model(MODEL_DIRECTORY), make_solids()[0]
    probabilities, descriptor = base.classifier.compute_outputs(shape)
    small_index, large_index = np.argsort(probabilities)[-2:]
    labels, scales = np.tile([small_index, large_index], 20), np.tile([4.0, 5.0], 20)
    features = Features(
        np.tile(descriptor, (40, 1)),
        np.tile(compute_proportions(shape), (40, 1)),
        scales * measure_size(shape, 1),
    )
    splits = features, labels, features, labels, np.tile(probabilities, (40, 1))
    model = Model(*add_reference_set(base.metadata, base.files, *splits))

    def predict_label(scale, **options):
        return model.predict(write_shape(shape, tmp_path / "part.stl", scale), **options)[0].label

    assert [predict_label(4), predict_label(5)] == [base.classes[small_index], base.classes[large_index]]
    assert predict_label(4 / 25.4) is None
    assert predict_label(4 / 25.4, units="in") == base.classes[small_index]
    write_shape(shape, tmp_path / "data" / base.classes[small_index] / "part.stl", 0.4)
    assert shapenas.evaluate(model, tmp_path / "data", units="cm")["test_accuracy"] == 1
    with pytest.raises(shapenas.SettingsError, match=r"units must be one of mm, .*; got 'yd'"):
        predict_label(4, units="yd")
