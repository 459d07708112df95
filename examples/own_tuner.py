"""Tunes the learning rate and the width of the beam's network with Optuna and ASHA.

python examples/own_tuner.py [DATA]
"""

import sys
from pathlib import Path

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

import shapenas

with shapenas.start_ray():
    results = tune.Tuner(
        shapenas.make_trainable("beam", *sys.argv[1:2], preset="smoke"),
        param_space={
            "seed": 0,
            "channels": tune.choice([4, 8]),
            "beam.retrain.learning_rate": tune.loguniform(1e-4, 1e-1),
        },
        tune_config=tune.TuneConfig(
            metric="val_accuracy",
            mode="max",
            num_samples=4,
            search_alg=OptunaSearch(seed=0),
            scheduler=ASHAScheduler(time_attr="training_percent", grace_period=20, reduction_factor=2),
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            storage_path=str(Path("runs/tune").absolute()),
            checkpoint_config=tune.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()

best = results.get_best_result()
print(f"Validation accuracy {best.metrics['val_accuracy']:.1%} with {best.config}")
print(f"Its files are in {best.checkpoint.path}")
