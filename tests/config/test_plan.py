import re

import pytest

from shapenas import SettingsError
from shapenas.config.plan import load_plan
from shapenas.study.datasets import StudyDatasets
from shapenas.sweep.trial_specs import make_trial_specs
from tests.support.commands import REPOSITORY_ROOT


def list_variants(path=None, **settings):
    return [(variant.method, variant.name) for variant in load_plan(path, settings).variants]


def test_grid_axis_multiplies_only_methods_that_read_it():
    assert list_variants(grid={"beam.width": [1, 2], "views": {"size": [32, 64]}, "pose": ["any"]}) == [
        ("supernet", "views.size=32, pose=any"),
        ("beam", "width=1, pose=any"),
        ("supernet", "views.size=64, pose=any"),
        ("beam", "width=2, pose=any"),
    ]


def test_flags_override_grid_and_variants():
    examples = REPOSITORY_ROOT / "examples"
    assert list_variants(examples / "beam-width-depth.toml", beam={"width": 5}) == [
        ("beam", f"depth={n}") for n in (1, 2, 3)
    ]
    assert list_variants(examples / "baselines.toml", methods="beam") == [("beam", "searched")]
    plan = load_plan(examples / "baselines.toml", {"preset": "smoke", "methods": "mvcnn", "seeds": [7]})
    assert plan.skipped_variants == ("resnet18 pretrained", "resnet50 pretrained")
    assert [(variant.config.mvcnn.weights, variant.config.seeds) for variant in plan.variants] == [
        (None, (7,))
    ] * 2


@pytest.mark.parametrize(
    ("method", "name", "values", "expected_counts"),
    [
        ("supernet", "supernet.retrain.epochs", [1, 2], (1, 1)),
        ("supernet", "supernet.fusion_cells", [True, False], (1, 1)),
        ("supernet", "supernet.derivation", ["node", "edge"], (2, 1)),
        ("supernet", "max_parameters", [50_000, 90_000], (2, 1)),
        ("supernet", "supernet.search.epochs", [1, 2], (2, 2)),
        ("supernet", "views.size", [32, 64], (2, 2)),
        ("supernet", "validation_fraction", [0.1, 0.2], (2, 2)),
        ("supernet", "leaks", ["drop", "keep"], (2, 2)),
        ("beam", "max_parameters", [50_000, 90_000], (2, 2)),
    ],
)
def test_search_key_ignores_only_settings_that_search_does_not_read(method, name, values, expected_counts):
    variants = load_plan(None, {"methods": method, "grid": {name: values}}).variants
    counts = tuple(len({variant.get_search_key(version) for variant in variants}) for version in (1, 2))
    assert counts == expected_counts


def test_search_key_version_1_equals_stored_key():
    settings = {"methods": "supernet", "grid": {"supernet.max_skips": [1], "supernet.fusion_cells": [False]}}
    assert load_plan(None, settings).variants[0].get_search_key(1) == "208efac7"


def test_variants_get_own_datasets_and_distinct_trial_names(parts):
    variants = {"random": {"views": {"size": 8}}, "few": {"subset": [3, 1]}}
    settings = {"preset": "smoke", "methods": "supernet", "views": {"count": 2}, "controls": True}
    plan = load_plan(None, settings | {"variants": variants})
    specs = make_trial_specs(plan, StudyDatasets(plan, parts))
    sizes = [(spec.data.test.row_shape[1], len(spec.data.test)) for spec in specs]
    assert sizes == [(8, 20), (8, 20), (32, 10), (32, 10)]
    assert len({spec.name for spec in specs}) == 4 and "subset 3/1" in specs[2].variant.protocol


def test_paper_preset_sets_widths_per_method():
    def list_widths(**settings):
        return [
            variant.config.channels for variant in load_plan(None, {"preset": "paper"} | settings).variants
        ]

    assert list_widths() == [(24, 36), (16,)] and list_widths(channels=8) == [(8,), (8,)]
    assert load_plan(REPOSITORY_ROOT / "examples/shrec16.toml", {"preset": "paper"}).config.subset is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grid": {"beam.widht": [1]}}, "in the grid: beam.widht: unknown setting; did you mean beam.width?"),
        ({"grid": {"beam.width": [1, 0]}}, "beam.width: Input should be greater"),
        ({"grid": {"beam.width": 2}}, "grid.beam.width: give a list"),
        ({"grid": {"seeds": [1, 2]}}, "give it outside the grid"),
        ({"grid": {"retries": [1, 2]}}, "retries: it holds for a whole study"),
        ({"grid": {"beam.width": range(1, 60), "beam.hidden": range(1, 60)}}, "more than 2000 combinations"),
        ({"grid": {"deterministic": [True, False]}}, "deterministic: it holds for a whole study"),
        ({"preset": "paper", "grid": {"pose": ["auto"]}}, "detected once for a whole study"),
        ({"grid": [1]}, "grid: give a table"),
        ({"variants": {"a": {"beam": {"depth": 0}}}}, "in the variant 'a': beam.depth"),
        ({"variants": {"a b": {}, "A_b": {}}}, "would share a directory"),
        ({"variants": {"=1+1": {}}}, "must start with a letter or a digit"),
        ({"variants": {"a": {"presets": ["full"]}}}, "no variant is left"),
    ],
)
def test_load_plan_names_invalid_setting(settings, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        load_plan(None, settings)
