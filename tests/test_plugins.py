"""Methods and operations from a user's own module."""

import json
import shutil
import sys
from dataclasses import replace

import pytest

import shapenas
from shapenas import plugins
from shapenas_trainables.methods.registry import METHODS
from tests.support.commands import REPOSITORY_ROOT, read_mlflow_runs, run_shapenas
from tests.support.tiny_settings import STUDY

PLUGIN_SOURCE = """
from dataclasses import replace
import shapenas
from shapenas_trainables.methods.registry import METHODS

def register():
    shapenas.register_method(replace(METHODS["beam"], name="mine", space=None))
"""


@pytest.fixture
def restore_registries(monkeypatch):
    monkeypatch.setattr(plugins, "_registering_modules", {})
    monkeypatch.setattr(plugins, "_loaded_entry_points", set())
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    METHODS.pop("mine", None)
    sys.modules.pop("my_plugin", None)


def test_entry_point_registers_method(tmp_path, monkeypatch, restore_registries):
    (tmp_path / "my_plugin.py").write_text(PLUGIN_SOURCE)
    (distribution := tmp_path / "my_plugin-1.dist-info").mkdir()
    (distribution / "METADATA").write_text("Name: my_plugin\nVersion: 1\n")
    (distribution / "entry_points.txt").write_text("[shapenas.plugins]\nmine = my_plugin:register\n")
    monkeypatch.syspath_prepend(tmp_path)

    plugins.load_plugins([])
    assert METHODS["mine"].input == "voxels" and plugins.list_plugin_modules() == ["my_plugin"]


def test_stored_plugin_is_imported_only_after_user_has_run_it(tmp_path, monkeypatch, restore_registries):
    for directory in ("own", "foreign"):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "my_plugin.py").write_text(f"{PLUGIN_SOURCE}\nregister()")
    original_path = list(sys.path)

    def is_registered_by(load, directory):
        METHODS.pop("mine", None)
        sys.modules.pop("my_plugin", None)
        sys.path[:] = original_path
        monkeypatch.chdir(tmp_path / directory)
        load(["my_plugin"])
        return "mine" in METHODS

    assert not is_registered_by(plugins.load_stored_plugins, "own")
    assert is_registered_by(plugins.load_plugins, "own")
    assert is_registered_by(plugins.load_stored_plugins, "own")
    assert not is_registered_by(plugins.load_stored_plugins, "foreign")


def test_missing_plugin_is_refused_by_name(restore_registries):
    with pytest.raises(shapenas.SettingsError, match="cannot import 'no_such_plugin'"):
        plugins.load_plugins(["no_such_plugin"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "beam"}, "built-in"),
        ({"name": "My Method"}, "lower-case identifier; got 'My Method'"),
        ({"input": "points"}, "got 'points'"),
        ({"presets": {"quick": None}}, r"got \['quick'\]"),
        ({"presets": dict.fromkeys(METHODS["beam"].presets)}, "field retrain"),
    ],
)
def test_register_method_rejects_invalid_description(fields, message, restore_registries):
    with pytest.raises(shapenas.SettingsError, match=message):
        shapenas.register_method(replace(METHODS["beam"], **{"name": "mine"} | fields))


@pytest.mark.slow
def test_plugin_in_working_directory_is_searched_exported_and_not_needed_to_predict(
    parts, tmp_path, monkeypatch
):
    plugin_path = tmp_path / "example_plugin.py"
    shutil.copy(REPOSITORY_ROOT / "examples/example_plugin.py", plugin_path)
    cell_space = 'operations = ["zero", "dense_3"]\nnode_count = 2\nbackbone_cells = ["reduction"]\n'
    (tmp_path / "study.toml").write_text(STUDY.replace("[supernet]\n", f"[supernet]\n{cell_space}"))
    monkeypatch.chdir(tmp_path)
    flags = ["--plugin", "example_plugin", "--method", "widths,supernet", "--set", "widths.hidden=[8,12]"]
    run_shapenas("run", parts, "--study", "study.toml", *flags, "--out", "out")

    results = shapenas.Results.load(tmp_path / "out")
    widths = results.complete.set_index("method").loc["widths"]
    best_candidate = results.candidates.loc[results.candidates.val_accuracy.idxmax()].candidate
    assert (
        results.candidates.candidate.tolist() == ["hidden8", "hidden12"]
        and widths.candidate == best_candidate
    )
    assert widths.test_accuracy > 0.3 and results.complete.latency_seconds.notna().all()
    assert (
        len(read_mlflow_runs(tmp_path / "out")[1]) == 5
        and (tmp_path / "out/report/search-widths.svg").exists()
    )
    architecture = json.loads((tmp_path / "out/trials/supernet-seed0-c8/architecture.json").read_text())
    assert architecture["reduction"] == [[["dense_3", 0], ["dense_3", 1]], architecture["reduction"][1]]

    run_shapenas("export", "out", "--trial", "supernet-seed0-c8", "--to", "model")
    plugin_path.unlink()
    run_shapenas("report", "out")
    (prediction,) = shapenas.load_model("model").predict(next(parts.glob("gear/test/*")))
    assert prediction.top
