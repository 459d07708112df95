import shlex
from pathlib import Path

import numpy as np
import pytest

from shapenas.cli.arguments import collect_settings
from shapenas.cli.main import parse_arguments
from shapenas.config.plan import load_plan
from shapenas.config.reproduction import format_run_command
from tests.support.commands import REPOSITORY_ROOT

FLAGS = {
    "preset": "paper",
    "seeds": [*range(5), 7, 8],
    "subset": False,
    "controls": True,
    "split_seed": np.int64(3),
    "supernet.loss_weights": [1, 0.5, 0],
    "mvcnn.pool_after": 'a,] "ä"\n',
}


@pytest.mark.parametrize("flags", [{"preset": "smoke"}, FLAGS])
@pytest.mark.parametrize(
    "example",
    [None, *sorted((REPOSITORY_ROOT / "examples").glob("*.toml"))],
    ids=lambda path: path and path.name,
)
def test_run_command_reproduces_plan(example, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = load_plan(example, flags)
    command, _, study_text = format_run_command(plan).partition("\n# study.toml:")
    Path("study.toml").write_text(study_text, encoding="utf-8")

    settings = collect_settings(parse_arguments(shlex.split(command)[1:]))
    study = settings.pop("study", None)
    reproduced = load_plan(study and Path(study), settings)

    assert (reproduced.variants, reproduced.ranges) == (plan.variants, plan.ranges)


def test_run_command_abbreviates_consecutive_seeds():
    assert format_run_command(load_plan(None, {"seeds": [*range(1000), 2000]})).endswith(" 0-999,2000")


def test_run_command_omits_servers_and_local_paths(tmp_path):
    (tmp_path / "model.safetensors").touch()
    settings = {
        "optuna_url": "postgresql://server/db",
        "storage": "s3://bucket",
        "mvcnn.weights": str(tmp_path),
    }
    command = format_run_command(load_plan(None, settings))
    assert shlex.split(command)[-3:] == ["quick", "--set", f'mvcnn.weights="{tmp_path.name}"']
