"""A study on a real cluster that loses a node, a worker and its tracking server.

`make proof` runs it, as root on Linux.
"""

import os
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.cluster.local_cluster import (
    HEAD_ADDRESS,
    is_listening,
    kill_process_tree,
    log_progress,
    run_in_namespaces,
)

NODE_ADDRESSES = "192.0.2.2", "192.0.2.3"
TRACKING_URL = "http://127.0.0.1:5000"
EPOCH_COUNT = 10


def run_proof(cluster):
    cluster.start_head()
    cluster.start_s3()
    cluster.start_postgres()
    cluster.start_mlflow()

    import boto3

    from shapenas.data.synthetic import write_synthetic_dataset
    from tests.support.commands import wait_until
    from tests.support.tiny_settings import STUDY

    write_synthetic_dataset(cluster.directory / "parts", train_count=6, test_count=2)
    step_count = 25 * EPOCH_COUNT
    retrain_settings = f"retrain = {{ min_steps = {step_count}, max_steps = {step_count}, batch_size = 8 }}"
    study = STUDY.replace("retrain = { min_steps = 50, max_steps = 50, batch_size = 8 }", retrain_settings)
    (cluster.directory / "study.toml").write_text(f"seeds = [0, 1]\nchannels = [4]\nretries = 0\n{study}")
    wait_until(lambda: is_listening(8265) and is_listening(5000) and is_listening(8333, HEAD_ADDRESS))
    boto3.client("s3").create_bucket(Bucket="lab")
    log_progress("PostgreSQL, MLflow, the S3 store and a head without CPUs are up")

    killed_trial, kill_time = run_study_with_failures(cluster)
    check_servers(cluster, killed_trial, kill_time)
    check_without_storage(cluster)
    check_no_password_leaked(cluster)


def run_study_with_failures(cluster):
    import shapenas
    from tests.support.commands import wait_until

    out = cluster.directory / "out"
    os.environ["MLFLOW_TRACKING_URI"] = TRACKING_URL.replace("//", f"//lab:{cluster.password}@")
    run = ["shapenas", "run", "parts", "--study", "study.toml", "--out", out, "--storage", "s3://lab/sweeps"]
    address = ["--address", f"{HEAD_ADDRESS}:6379", "--optuna-url", cluster.get_database_url("optuna")]
    driver = cluster.start("driver", *run, *address)
    del os.environ["MLFLOW_TRACKING_URI"]
    wait_until(lambda: "Waiting for" in cluster.read_log("driver") or driver.poll() is not None)
    for node in NODE_ADDRESSES:
        cluster.start_node(node)
    log_progress("The driver waits for nodes, and two join")

    def find_retraining_trial(node):
        assert driver.poll() is None, cluster.read_log("driver")
        with suppress(shapenas.StudyError):
            for row in shapenas.status(out).trials:
                if row.get("node") == node and row["stage"] == "retrain" and 0 < row["progress"] < 0.7:
                    return row["trial"]

    trial = wait_until(lambda: find_retraining_trial(NODE_ADDRESSES[1]))
    kill_process_tree(cluster.nodes[NODE_ADDRESSES[1]])
    kill_time = time.time()
    kill_process_tree(cluster.mlflow)
    log_progress(f"Killed the tracking server, and the node {NODE_ADDRESSES[1]} under {trial}")
    complete_count = shapenas.status(out).counts["complete"]
    wait_until(lambda: shapenas.status(out).counts["complete"] > complete_count)
    cluster.start_mlflow()
    log_progress("A trial finished meanwhile; the tracking server starts again")
    assert driver.wait(600) == 0, cluster.read_log("driver")
    for line in ("Preparing 80 files", "1 CPU and 1 GPU", "MLflow takes records again", "declares a GPU"):
        assert line in cluster.read_log("driver"), cluster.read_log("driver")
    return trial, kill_time


def check_servers(cluster, killed_trial, kill_time):
    import boto3
    import optuna
    from mlflow import MlflowClient

    import shapenas

    results = shapenas.Results.load(cluster.directory / "out")
    assert results.trials.status.tolist() == ["complete"] * 4
    assert not list(results.folder.glob("*.db")) and (results.folder / "report.html").exists()
    attempts = optuna.load_study(study_name=None, storage=cluster.get_database_url("optuna")).trials
    complete = [item.user_attrs["trial"] for item in attempts if item.state.name == "COMPLETE"]
    assert sorted(complete) == sorted(results.trials.trial)
    assert {item.state.name for item in attempts} == {"COMPLETE", "FAIL"}

    client = MlflowClient(TRACKING_URL)
    runs = client.search_runs([item.experiment_id for item in client.search_experiments()])
    assert Counter((run.data.tags["kind"], run.info.status) for run in runs) == {
        ("study", "FINISHED"): 1,
        ("trial", "FINISHED"): 4,
        ("candidate", "FINISHED"): len(results.candidates),
    }
    for row in results.trials.itertuples():
        curve = client.get_metric_history(row.mlflow_run_id, "retrain/val_accuracy")
        assert sorted(point.step for point in curve) == list(range(EPOCH_COUNT))
        if row.trial == killed_trial:  # It resumed from its checkpoint.
            times = [point.timestamp / 1000 for point in curve]
            assert min(times) < kill_time < max(times)
    objects = boto3.client("s3").list_objects_v2(Bucket="lab")["Contents"]
    stored = [Path(item["Key"]) for item in objects if not item["Key"].endswith("/")]
    assert sum(path.name == "weights.pt" for path in stored) == 4
    assert all(path.parts[2] == "artifacts" for path in stored), "a checkpoint is left"
    log_progress(
        "Each trial finished once in Optuna and in MLflow; S3 holds the artifacts, and no old checkpoint"
    )


def read_command_line(process):
    try:
        return "".join(process.cmdline())
    except psutil.NoSuchProcess:  # This includes zombies.
        return ""


def check_without_storage(cluster):
    """The plain command, as a Ray Job. Checkpoints then go to the driver."""
    import pandas as pd

    import shapenas
    from tests.support.commands import wait_until

    def list_workers():
        descendants = cluster.nodes[NODE_ADDRESSES[0]].children(recursive=True)
        return [item for item in descendants if ".train" in read_command_line(item)]

    out, cache = cluster.directory / "job", f"SHAPENAS_CACHE={cluster.directory}/cache"
    inputs = f"{cluster.directory}/parts --study {cluster.directory}/study.toml"
    run = f"{cache} shapenas run {inputs} --out {out} --seeds 0"
    job = cluster.start(
        "job", "ray", "job", "submit", "--address=http://127.0.0.1:8265", "--", "env", *run.split()
    )
    wait_until(lambda: list(out.glob("trials/*/checkpoint.pt")) or job.poll() is not None)
    wait_until(list_workers)[0].kill()
    assert job.wait(600) == 0 and "its worker stopped" in cluster.read_log("job"), cluster.read_log("job")
    assert "Sent" in cluster.read_log("driver") and "Sent" not in cluster.read_log("job"), (
        "the node had the shapes already"
    )

    job_scores, reference_scores = (
        shapenas.Results.load(cluster.directory / name).trials.query("seed == 0") for name in ("job", "out")
    )
    # Only the chosen trial has the scores of its export, and the two studies may choose different trials.
    columns = "^(trial|val_|parameters|test_(?!rotated|unrotated|rejection))"
    job_scores, reference_scores = (table.filter(regex=columns) for table in (job_scores, reference_scores))
    pd.testing.assert_frame_equal(job_scores, reference_scores.reset_index(drop=True), check_exact=True)
    log_progress("As a Ray Job with no storage, and with a worker killed, the scores are the same")


def check_no_password_leaked(cluster):
    import boto3

    subprocess.run(
        ["pg_dump", cluster.get_database_url("mlflow"), "-f", cluster.directory / "logs/mlflow.sql"],
        check=True,
    )
    subprocess.run(
        ["pg_dump", cluster.get_database_url("optuna"), "-f", cluster.directory / "logs/optuna.sql"],
        check=True,
    )
    files = [path for name in ("out", "logs", "ray") for path in (cluster.directory / name).rglob("*")]
    assert not [path for path in files if path.is_file() and cluster.password.encode() in path.read_bytes()]
    s3 = boto3.client("s3")
    for item in s3.list_objects_v2(Bucket="lab")["Contents"]:
        assert cluster.password.encode() not in s3.get_object(Bucket="lab", Key=item["Key"])["Body"].read()
    log_progress("The password is in no log, record or artifact")


if __name__ == "__main__":
    run_in_namespaces(run_proof)
