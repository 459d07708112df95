"""Runs `examples/cluster/slurm.sh` under a real SLURM, with two nodes on this machine.

    python -m tests.cluster.slurm_proof

Needs root on Linux, and Debian's slurmctld, slurmd and slurm-client.
"""

import os
import socket
import subprocess
from pathlib import Path

import psutil

from tests.cluster.local_cluster import HEAD_ADDRESS, log_progress, run_in_namespaces
from tests.support.commands import REPOSITORY_ROOT, read_results, wait_until

SLURM_CONFIG = """
ClusterName=test
SlurmctldHost={hostname}({address})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation={directory}/slurm
SlurmctldPidFile={directory}/slurm/slurmctld.pid
SlurmdPidFile={directory}/slurm/%n.pid
SlurmdSpoolDir={directory}/slurm/%n
NodeName=node1 NodeHostname={hostname} NodeAddr={address} Port=6821 CPUs=2
NodeName=node2 NodeHostname={hostname} NodeAddr={address} Port=6822 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
TIMEOUT_SECONDS = 600


def run_command(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout.strip()


def start_slurm(cluster):
    (cluster.directory / "slurm").mkdir()
    config_path = cluster.directory / "slurm.conf"
    hostname = socket.gethostname().partition(".")[0]
    config_path.write_text(
        SLURM_CONFIG.format(hostname=hostname, address=HEAD_ADDRESS, directory=cluster.directory)
    )
    os.environ["SLURM_CONF"] = str(config_path)
    cluster.start("slurmctld", "slurmctld", "-D")
    for node in ("node1", "node2"):
        cluster.start(node, "slurmd", "-D", "-N", node)
    wait_until(lambda: subprocess.getoutput("sinfo --noheader --format='%D %t'") == "2 idle", 60)


def submit_job(cluster, name, seeds):
    """Return the id of a job on both nodes. The nodes have no GPUs, so its script requests none."""
    script = (REPOSITORY_ROOT / "examples/cluster/slurm.sh").read_text()
    script_path = cluster.directory / f"{name}.sh"
    script_path.write_text(script.replace("#SBATCH --gpus-per-node=4\n", ""))
    (cluster.directory / "logs" / name).touch()
    options = ["--nodes=2", "--cpus-per-task=1", f"--chdir={cluster.directory}", f"--output=logs/{name}"]
    study = ["parts", "--study", "study.toml", "--method", "beam", "--channels", "4", "--seeds", seeds]
    return run_command("sbatch", "--parsable", *options, script_path, *study, "--out", name)


def wait_for_exit_code(job_id):
    wait_until(lambda: not run_command("squeue", "--noheader", f"--jobs={job_id}"), TIMEOUT_SECONDS)
    return run_command("scontrol", "show", "job", job_id).partition(" ExitCode=")[2].split()[0]


def run_proof(cluster):
    from shapenas.data.synthetic import write_synthetic_dataset
    from tests.support.tiny_settings import STUDY

    write_synthetic_dataset(cluster.directory / "parts", train_count=6, test_count=2)
    (cluster.directory / "study.toml").write_text(STUDY)
    ray_directories = set(Path("/tmp").glob("ray-*"))
    start_slurm(cluster)
    stopped_job, finished_job = submit_job(cluster, "stopped", "0-99"), submit_job(cluster, "finished", "0-7")
    log_progress("Two jobs share both nodes")

    wait_until(lambda: "Running 100" in cluster.read_log("stopped"), TIMEOUT_SECONDS)
    run_command("scancel", "--batch", "--signal=TERM", stopped_job)  # As SLURM does before the time limit.
    assert wait_for_exit_code(stopped_job) == "130:0"
    assert "To resume:" in cluster.read_log("stopped")
    log_progress("SIGTERM stopped one job cleanly")

    assert wait_for_exit_code(finished_job) == "0:0"
    assert "2 of 2 nodes have joined" in cluster.read_log("finished")
    results = read_results(cluster.directory / "finished")
    assert results.status.tolist() == ["complete"] * 8
    assert results.ray_node_id.nunique() == 2
    log_progress("The other job finished, with trials on both nodes")

    def list_ray_processes():
        processes = psutil.process_iter(["name", "status"])
        names = (process.info["name"] for process in processes if process.info["status"] != "zombie")
        return [name for name in names if name.startswith(("ray", "gcs_server"))]

    wait_until(lambda: not list_ray_processes(), 30)
    assert set(Path("/tmp").glob("ray-*")) == ray_directories
    log_progress("No process or directory of Ray is left")


if __name__ == "__main__":
    run_in_namespaces(run_proof)
