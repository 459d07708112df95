"""`make_trainable` in a user's own `Tuner`, with Ray's stock components."""

import runpy
import sys
import tomllib
from pathlib import Path

import pytest
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

import shapenas
from shapenas.study.backends import make_sqlite_url
from shapenas.sweep.trial_factory import TrialFactory
from shapenas_trainables.storage.files import MemoryStorage
from shapenas_trainables.trial.runner import TrialRunner
from tests.support.commands import REPOSITORY_ROOT, read_mlflow_runs
from tests.support.tiny_settings import STUDY
from tests.support.trials import CPU, get_scores, run_trial

SETTINGS = tomllib.loads(STUDY)
RATE = "beam.retrain.learning_rate"


@pytest.fixture(scope="module", autouse=True)
def ray_session():
    with shapenas.start_ray():
        yield


def test_tuner_with_optuna_asha_and_mlflow_prunes_weak_config(parts, tmp_path):
    from mlflow import MlflowClient

    tracking_url = make_sqlite_url(tmp_path / "mlflow.db")
    MlflowClient(tracking_url).create_experiment("tune", (tmp_path / "artifacts").as_uri())
    space = {RATE: tune.loguniform(1e-9, 1e-1), "seed": 1, "channels": 6, "beam.retrain.max_steps": 100}
    results = tune.Tuner(
        shapenas.make_trainable("beam", parts, **SETTINGS),
        param_space=space | {"beam.retrain.min_steps": 100},
        tune_config=tune.TuneConfig(
            metric="val_loss",
            mode="min",
            search_alg=OptunaSearch(points_to_evaluate=[{RATE: 3e-3}, {RATE: 1e-9}]),
            scheduler=ASHAScheduler(time_attr="training_percent", grace_period=50, reduction_factor=2),
            num_samples=2,
            max_concurrent_trials=1,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path / "tune"),
            callbacks=[MLflowLoggerCallback(tracking_url, experiment_name="tune")],
            verbose=0,
        ),
    ).fit()

    strong, weak = results
    assert not results.errors and results.get_best_result().config == strong.config
    assert (strong.metrics["stage"], strong.metrics["training_percent"]) == ("done", 100)
    assert (weak.metrics["stage"], weak.metrics["training_percent"]) == ("retrain", 50)
    assert "test_accuracy" in strong.metrics and "test_accuracy" not in weak.metrics
    assert {"architecture.json", "weights.pt"} <= {
        path.name for path in Path(strong.checkpoint.path).iterdir()
    }
    logged = {float(run.data.params[RATE]): run.data.metrics for run in read_mlflow_runs(tmp_path)[1]}
    assert {rate: metrics["val_accuracy"] for rate, metrics in logged.items()} == {
        result.config[RATE]: result.metrics["val_accuracy"] for result in results
    }


@pytest.mark.slow
def test_tuner_restore_continues_from_checkpoint(parts, tmp_path):
    trainable, marker_path = shapenas.make_trainable("supernet", parts, **SETTINGS), tmp_path / "interrupted"

    class InterruptedOnce(trainable):
        def step(self):
            if self.iteration == 2 and not marker_path.exists():
                marker_path.touch()
                raise RuntimeError("interrupted")
            return super().step()

    config = {"seed": 1, "channels": 4}
    run_config = tune.RunConfig(name="experiment", storage_path=str(tmp_path), verbose=0)
    assert tune.Tuner(InterruptedOnce, param_space=config, run_config=run_config).fit().errors
    (result,) = tune.Tuner.restore(str(tmp_path / "experiment"), InterruptedOnce, resume_errored=True).fit()

    expected = get_scores(run_trial(trainable.options.make_spec(config), tmp_path / "uninterrupted"))
    assert {name: result.metrics[name] for name in expected} == expected
    assert (result.metrics["training_iteration"], result.metrics["iterations_since_restore"]) == (3, 1)


def test_config_overrides_settings_and_data(parts):
    make_spec = shapenas.make_trainable("supernet", parts, **SETTINGS, seed=5).options.make_spec
    spec = make_spec({"channels": 12, "views.size": 24, "supernet": {"retrain": {"learning_rate": 0.5}}})

    assert (spec.seed, spec.channels, spec.data.train.row_shape) == (5, 12, (4, 24, 24))
    assert (spec.settings.retrain.learning_rate, spec.settings.retrain.max_steps) == (0.5, 50)
    with pytest.raises(shapenas.SettingsError, match=r"did you mean supernet\.max_skips"):
        make_spec({"supernet.max_skip": 1})
    with pytest.raises(shapenas.SettingsError, match="param_space"):
        shapenas.make_trainable("beam", parts, **SETTINGS, grid={"beam.width": [1, 2]})


@pytest.mark.slow
def test_worker_on_other_node_gets_data_from_driver(parts, tmp_path, monkeypatch):
    options = shapenas.make_trainable("beam", parts, **SETTINGS).options
    expected = get_scores(run_trial(options.make_spec({}), tmp_path))
    monkeypatch.setattr(TrialFactory, "_is_on_driver_node", False)

    workspace = options.make_workspace(MemoryStorage())
    runner = TrialRunner(options.make_spec({}), CPU, workspace)
    runner.run_to_completion()
    assert get_scores(runner) == expected and hasattr(workspace, "driver_files")


@pytest.mark.slow
def test_example_script_finds_best_trial(parts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["own_tuner.py", str(parts)])
    results = runpy.run_path(str(REPOSITORY_ROOT / "examples/own_tuner.py"))["results"]
    assert (
        len(results) == 4 and not results.errors and results.get_best_result().metrics["val_accuracy"] > 0.3
    )
