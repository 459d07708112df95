"""From settings to finished trials: Optuna keeps the record, and Ray Tune runs them."""
