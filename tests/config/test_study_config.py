import re
from dataclasses import replace

import numpy as np
import pytest

from shapenas import SettingsError
from shapenas.config.plan import load_plan
from shapenas.config.presets import PRESETS
from shapenas.config.study_config import resolve_config
from shapenas.data.cache.row_cache import open_cache
from shapenas_trainables.methods.registry import METHODS
from tests.support.commands import REPOSITORY_ROOT, list_imported_modules


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seed": [1]}, "seed: unknown setting; did you mean seeds?"),
        ({"beam": {"widht": 2}}, "beam.widht: unknown setting; did you mean beam.width?"),
        ({"beam": {"seeds": [1]}}, "beam.seeds: unknown setting; did you mean seeds?"),
        ({"supernet": {"retrain": {"lr": 1}}}, "supernet.retrain.lr: unknown setting"),
        ({"views": {"name": "x"}}, "views.name: unknown setting"),
        ({"beam": {"width": 0}}, "beam.width: Input should be greater than or equal to 1, not 0"),
        ({"beam": {"width": True}}, "beam.width: Input should be a valid integer"),
        ({"beam": {"root": {"epochs": "3"}}}, "beam.root.epochs: Input should be a valid number"),
        ({"beam": {"root": {"epochs": float("inf")}}}, "beam.root.epochs: Input should be a finite number"),
        ({"supernet": {"channel_parts": 3}}, "supernet: search_channels must be a multiple of channel_parts"),
        ({"supernet": {"lambda_rule": "exp"}}, "supernet.lambda_rule: Input should be 'log' or 'literal'"),
        ({"methods": ["enas"]}, "methods: choose from supernet, beam"),
        ({"supernet": {"loss_weights": [0, 1, 1]}}, "the first must be above 0"),
        ({"supernet": {"loss_weights": [1, 1]}}, "supernet.loss_weights: Input should be 'learned'"),
        ({"beam": {"generative": {"layers": "all"}}}, "needs sigmoid = true and normalised = false"),
        ({"pose": "sideways"}, "pose: choose from auto, upright, any, not 'sideways'"),
        ({"leaks": "warn"}, "leaks: Input should be 'drop' or 'keep'"),
        ({"encoding": "hex"}, "encoding: give the name of a text encoding"),
        ({"subset": [80]}, "subset: give two counts"),
        ({"subset": [80, 0]}, "subset: Input should be greater"),
        ({"seeds": [1, 1]}, "seeds: give each value once"),
        ({"seeds": []}, "seeds: give at least one value"),
        ({"channels": [0]}, "channels: Input should be greater"),
        ({"preset": "fast"}, "preset: 'fast' is unknown; choose from smoke, quick, full"),
    ],
)
def test_resolve_config_names_invalid_setting(settings, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        resolve_config(settings)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    "example", sorted((REPOSITORY_ROOT / "examples").glob("*.toml")), ids=lambda path: path.name
)
def test_examples_load_under_every_preset(example, preset):
    assert load_plan(example, {"preset": preset}).config.preset == preset


def test_any_pose_uses_separate_cameras_and_caches():
    upright, any_pose = resolve_config({}), resolve_config({"pose": "any"})
    assert (upright.views.count, any_pose.views.count) == (12, 20)
    assert (
        len(
            {
                open_cache(representation).path
                for config in (upright, any_pose)
                for representation in config.representations
            }
        )
        == 4
    )
    assert resolve_config({"pose": "any", "views": {"count": 8}}).views.count == 8


def test_resolve_config_accepts_dotted_names_and_numpy_values():
    config = resolve_config({"beam": {"width": 3}, "beam.root.epochs": np.float64(2), "seeds": np.arange(2)})
    assert (config.preset, config.seeds, config.beam.width, config.beam.root.epochs) == (
        "quick",
        (0, 1),
        3,
        2,
    )


def test_resolve_config_reads_no_file_and_imports_no_torch():
    statement = (
        "from shapenas.config.study_config import resolve_config\n"
        "assert resolve_config({'architecture': 'missing', 'pretrained': 'missing'}).architecture"
    )
    assert "torch" not in list_imported_modules(statement)


def test_only_paper_preset_keeps_leaks():
    assert [preset for preset in PRESETS if resolve_config({"preset": preset}).leaks == "keep"] == ["paper"]


@pytest.mark.parametrize(
    ("settings", "stored_settings", "expected"),
    [
        ({}, {}, ("any", 20, True)),
        ({"pose": "auto", "preset": "paper"}, {}, ("any", 20, True)),
        ({"pose": "upright"}, {}, ("upright", 12, False)),
        ({"preset": "paper"}, {}, ("upright", 12, False)),
        ({}, {"pose": "upright"}, ("upright", 12, False)),
    ],
)
def test_auto_pose_applies_only_when_no_pose_is_given(settings, stored_settings, expected):
    config = resolve_config(settings, stored_settings, auto_pose="any")
    assert (config.pose, config.views.count, config.is_pose_automatic) == expected


def test_stored_settings_override_preset_but_not_user_settings():
    config = resolve_config({"beam.width": 5}, {"leaks": "keep", "beam.width": 3, "beam.depth": 4})
    assert (config.leaks, config.beam.width, config.beam.depth) == ("keep", 5, 4)


def test_result_settings_cover_splits_and_only_method_input():
    config = resolve_config({})
    keys = {name.partition(".")[0] for name in config.get_result_settings("beam")}
    assert keys >= {"beam", "voxels", "pose", "max_macs", *config.split_config._fields} - {"encoding"}
    assert not keys & {"supernet", "views", "seeds", "encoding", "deterministic", "plugins", "mlflow_url"}


def test_resolve_config_sees_method_registered_after_first_call(monkeypatch):
    resolve_config({})
    monkeypatch.setitem(METHODS, "other", replace(METHODS["beam"], name="other"))
    config = resolve_config({"methods": "other", "other.width": 7})
    assert (config.get_method_settings("other").width, config.beam.width) == (7, 2)


@pytest.mark.parametrize("name", ["views", "grid", "out", "copy"])
def test_resolve_config_rejects_method_with_reserved_name(name, monkeypatch):
    monkeypatch.setitem(METHODS, name, replace(METHODS["beam"], name=name))
    with pytest.raises(SettingsError, match=f"cannot be named '{name}'"):
        resolve_config({})


def test_pretrained_selects_finetuning_preset():
    scratch, tuned = (resolve_config({"preset": "paper", "pretrained": path}) for path in (None, "weights"))
    assert tuned.supernet.retrain.weight_decay == tuned.pretraining.weight_decay
    assert tuned.supernet.retrain.weight_decay != scratch.supernet.retrain.weight_decay
