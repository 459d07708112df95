"""Servers, a Ray head and worker nodes with their own disks, in private network and PID namespaces.

Nothing here can reach another machine, and every process ends with the first one.
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.commands import wait_until

NAMESPACE_PREFIX = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"]
HEAD_ADDRESS = "192.0.2.1"
BIN_DIRECTORY = Path(sys.executable).parent
_NODE_SCRIPT = """
set -e
mount -t tmpfs disk "$1" && mkdir "$1/home" "$1/tmp" && cd "$1" && mount -t tmpfs shm /dev/shm
until ip link set lan up 2> /dev/null; do sleep 0.1; done
ip link set lo up && ip addr add "$2/24" dev lan && ip route add default dev lan
shift 2 && exec "$@"
"""
_RAY_OPTIONS = ["--block", "--disable-usage-stats", f"--object-store-memory={200 << 20}"]
_START_TIME = time.monotonic()


class LocalCluster:
    """Starts programs in `directory`, on a bridge network without a route to the outside."""

    def __init__(self, directory):
        self.directory, self.password, self.nodes = directory, secrets.token_hex(8), {}
        for name in ("home", "tmp", "logs"):
            (directory / name).mkdir()
        directory.chmod(0o755)
        _run_ip_commands(
            "link set lo up", "link add name lab type bridge", f"addr add {HEAD_ADDRESS}/24 dev lab"
        )
        _run_ip_commands("link set lab up", "route add default dev lab")
        os.environ.update(
            HOME=f"{directory}/home",
            TMPDIR=f"{directory}/tmp",
            SHAPENAS_CACHE=f"{directory}/cache",
            PATH=f"{BIN_DIRECTORY}:{BIN_DIRECTORY.parent}/servers/bin:{os.environ['PATH']}",
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(16),
            RAY_worker_niceness="0",
            AWS_ENDPOINT_URL=f"http://{HEAD_ADDRESS}:8333",
            AWS_ACCESS_KEY_ID="lab",
            AWS_SECRET_ACCESS_KEY=secrets.token_hex(16),
            AWS_DEFAULT_REGION="us-east-1",
        )

    def start(self, name, *command, **options):
        with (self.directory / "logs" / name).open("a") as log:
            return psutil.Popen(
                list(map(str, command)), stdout=log, stderr=log, cwd=self.directory, **options
            )

    def read_log(self, name):
        return (self.directory / "logs" / name).read_text()

    def get_database_url(self, name):
        return f"postgresql://lab:{self.password}@127.0.0.1/{name}"

    def start_postgres(self):
        bin_directory, data = max(Path("/usr/lib/postgresql").glob("*/bin")), self.directory / "postgres"
        data.mkdir()
        shutil.chown(data, "nobody")
        (self.directory / "password").write_text(self.password)
        initdb = [bin_directory / "initdb", "-NU", "lab", "-A", "scram-sha-256", "--pwfile=password", data]
        assert self.start("postgres", *initdb, user="nobody").wait() == 0, self.read_log("postgres")
        self.start("postgres", bin_directory / "postgres", "-D", data, "-k", data, user="nobody")
        for name in ("optuna", "mlflow"):
            command = [
                bin_directory / "psql",
                self.get_database_url("postgres"),
                "-c",
                f"CREATE DATABASE {name}",
            ]
            wait_until(lambda command=command: self.start("postgres", *command).wait() == 0)

    def start_s3(self):
        keys = {"accessKey": "lab", "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
        actions = ["Admin", "Read", "Write", "List"]
        identity = {"name": "lab", "credentials": [keys], "actions": actions}
        (self.directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        (self.directory / "s3").mkdir()
        options = ["-dir=s3", f"-ip={HEAD_ADDRESS}", "-s3.config=s3.json", "-master.telemetry=false"]
        self.start("s3", "weed", "mini", *options, "-admin.ui=false", "-webdav=false")

    def start_mlflow(self):
        environment = {
            "MLFLOW_BACKEND_STORE_URI": self.get_database_url("mlflow"),
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        self.mlflow = self.start("mlflow", "mlflow", "server", "--workers=1", env=os.environ | environment)

    def start_head(self):
        options = [f"--node-ip-address={HEAD_ADDRESS}", "--num-cpus=0", f"--temp-dir={self.directory}/ray"]
        self.start("head", "ray", "start", "--head", *options, *_RAY_OPTIONS)

    def start_node(self, address):
        """With one CPU, one declared GPU, and an empty disk in place of the lab's directory."""
        ray = [
            "ray",
            "start",
            f"--address={HEAD_ADDRESS}:6379",
            f"--node-ip-address={address}",
            *_RAY_OPTIONS,
        ]
        shell = ["sh", "-c", _NODE_SCRIPT, "sh", self.directory, address]
        node = self.start(address, *NAMESPACE_PREFIX, *shell, *ray, "--num-cpus=1", "--num-gpus=1")
        wait_until(node.children)
        link = f"node{len(self.nodes)}"
        _run_ip_commands(
            f"link add name {link} type veth peer name lan netns {node.pid}", f"link set {link} master lab up"
        )
        self.nodes[address] = node


def run_in_namespaces(run_proof):
    """Restart the main module in new namespaces, and there call `run_proof` with a `LocalCluster`."""
    if len(sys.argv) == 1:
        with tempfile.TemporaryDirectory(dir="/tmp") as directory:  # Short, for the paths of Ray's sockets.
            command = [
                *NAMESPACE_PREFIX,
                sys.executable,
                "-m",
                sys.modules["__main__"].__spec__.name,
                directory,
            ]
            sys.exit(subprocess.run(command).returncode)
    assert os.getpid() == 1, "outside its own namespaces, Ray would contact other addresses"
    cluster = LocalCluster(Path(sys.argv[1]))
    try:
        run_proof(cluster)
    except BaseException:
        for log in sorted((cluster.directory / "logs").iterdir(), key=lambda log: log.stat().st_mtime):
            print(f"--- {log.name}\n{log.read_text(errors='replace')[-2500:]}")
        raise


def log_progress(message):
    print(f"{time.monotonic() - _START_TIME:4.0f} s  {message}", flush=True)


def kill_process_tree(process):
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()


def is_listening(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def _run_ip_commands(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)
