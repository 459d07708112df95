import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from shapenas import SettingsError
from shapenas.config.loading import load_config
from shapenas.config.plan import load_plan
from shapenas_trainables.methods.registry import METHODS
from tests.support.commands import STORED_DIRECTORY

STUDY = 'methods = "beam"\r\n[variants."größer"]\r\nbeam.width = 3\r\n'


@pytest.fixture
def study_path(tmp_path):
    return tmp_path / "study.toml"


def test_flags_override_file_and_file_overrides_preset(study_path):
    study_path.write_text('preset = "full"\nseeds = [7]\nchannels = 20\n[beam.root]\nepochs = 3\n')
    config = load_config(study_path, {"preset": "smoke", "seeds": range(2), "channels": None})
    assert (config.seeds, config.channels, config.views.size) == ((0, 1), (20,), 32)
    assert (config.beam.root.epochs, config.beam.root.max_steps) == (3, 150)


@pytest.mark.parametrize(
    ("file_encoding", "flag"),
    [("utf-8", None), ("utf-8-sig", None), ("utf-16", None), ("cp1252", "cp1252"), ("utf-8", "cp1252")],
)
def test_study_file_is_read_as_unicode_or_in_named_encoding(study_path, file_encoding, flag):
    study_path.write_bytes(STUDY.encode(file_encoding))
    (variant,) = load_plan(study_path, {"encoding": flag}).variants
    assert (variant.name, variant.overrides) == ("größer", {"beam.width": 3})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (
            STUDY.encode("cp1252"),
            "line 2 has the byte 0xF6. Save it as UTF-8, or name its encoding, as in --enc",
        ),
        ("seeds = 1".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        (b"seeds = 0, 1", "(at line 1, column 10): 'seeds = 0, 1'"),
        ("\nseeds =\xa01".encode(), r"'seeds =\xa01'"),
        (b"optuna_url = postgresql://user:secret@host/db", "user:***@host"),
    ],
)
def test_unreadable_study_file_error_names_cause(study_path, content, message):
    if content is not None:
        study_path.write_bytes(content)
    with pytest.raises(SettingsError, match=re.escape(message)):
        load_config(study_path, {})


@pytest.mark.parametrize(
    ("path", "message"), [("missing.json", "cannot read"), (__file__, "is not a usable architecture.json")]
)
def test_unusable_architecture_error_names_setting(path, message):
    with pytest.raises(SettingsError, match=f"architecture: .*{message}"):
        load_config(None, {"architecture": path})


def test_weights_directory_is_made_absolute_and_recorded_by_hash(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("weights").mkdir()
    Path("weights/model.safetensors").write_text("a")
    config = load_config(None, {"mvcnn.weights": "weights"})
    assert config.mvcnn.weights == str(tmp_path / "weights")
    assert config.get_result_settings("mvcnn")["mvcnn.weights"] == "sha256-ca978112ca1b"


def test_plugin_in_study_file_is_imported_before_validation(study_path, tmp_path):
    (tmp_path / "wide_beam.py").write_text(
        "import dataclasses, shapenas\nfrom shapenas_trainables.methods.registry import METHODS\n"
        "shapenas.register_method(dataclasses.replace(METHODS['beam'], name='wide'))"
    )
    study_path.write_text('plugins = ["wide_beam"]\nmethods = ["wide"]\n[grid]\nwide.width = [4]')
    program = (
        "import pathlib\nfrom shapenas.config.plan import load_plan\n"
        "print(load_plan(pathlib.Path('study.toml'), {}).variants[0].overrides)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output == "{'wide.width': 4}\n"


@pytest.mark.parametrize(
    ("plugins", "message"), [(3, "list of module names"), ("no_such_module", "no_such_module")]
)
def test_invalid_plugin_error_names_value(plugins, message):
    with pytest.raises(SettingsError, match=message):
        load_config(None, {"plugins": plugins})


@pytest.mark.parametrize(
    ("methods", "expected"), [(None, "beam"), (["supernet"], "beam"), ("other", "other")]
)
def test_architecture_selects_among_methods_of_its_space(methods, expected, monkeypatch):
    monkeypatch.setitem(METHODS, "other", replace(METHODS["beam"], name="other"))
    architecture = STORED_DIRECTORY / "format-6" / "trials" / "beam-seed0-c4"
    config = load_config(None, {"architecture": architecture, "methods": methods})
    assert (config.methods, config.seeds, config.channels) == ((expected,), (0,), (4,))
