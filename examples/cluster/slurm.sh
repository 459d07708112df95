#!/bin/bash
# Starts Ray on a SLURM allocation and passes its arguments to `shapenas run`. See docs/how-to/use-a-cluster.md.
#   sbatch examples/cluster/slurm.sh DATA --out DIR --preset full
#SBATCH --job-name=shapenas
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=4
#SBATCH --time=12:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@120
set -euo pipefail

export STARTUP_TIMEOUT_SECONDS=300
export RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
# Other users of the cluster can reach Ray's ports.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

# Runs a Ray node until SIGTERM. $1 is a private directory for its files; the rest goes to `ray start`.
# Other jobs may share the machine. So the system picks every port (0), and the node is stopped by its
# process id: `ray stop` would also end this user's other jobs.
run_ray_node() {
    local directory=$1 pid
    ray start --block --disable-usage-stats --num-cpus="$SLURM_CPUS_PER_TASK" --temp-dir="$directory/ray" \
        --object-store-memory=$((1 << 30)) --min-worker-port=0 --max-worker-port=0 \
        --dashboard-agent-listen-port=0 "${@:2}" > /dev/null &
    pid=$!
    trap 'kill "$pid" 2> /dev/null || true' TERM
    wait "$pid" || wait "$pid" || true  # The signal interrupts the first wait.
    rm -rf "$directory"
}
export -f run_ray_node

service_pids=()
trap 'kill "${service_pids[@]}" 2> /dev/null || true; wait' EXIT

head_directory=$(mktemp -d /tmp/ray-XXXXXX)  # Short, because it holds sockets.
run_ray_node "$head_directory" --head --port=0 --include-dashboard=false &
service_pids+=($!)
until address=$(grep -s . "$head_directory/ray/ray_current_cluster"); do
    if ! kill -0 "${service_pids[0]}" 2> /dev/null || ((SECONDS > STARTUP_TIMEOUT_SECONDS)); then
        echo "The Ray head did not start" >&2
        exit 1
    fi
    sleep 1
done

worker_count=$((SLURM_JOB_NUM_NODES - 1))
if ((worker_count)); then
    # shellcheck disable=SC2016  # Each node makes its own directory.
    srun --nodes="$worker_count" --ntasks="$worker_count" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
        --exclude="$SLURMD_NODENAME" --no-kill --kill-on-bad-exit=0 --wait=0 --job-name=ray \
        bash -c 'run_ray_node "$(mktemp -d /tmp/ray-XXXXXX)" --address="$0"' "$address" &
    # srun answers SIGTERM by killing its tasks, which would leave their files. scancel passes it on.
    trap 'scancel --quiet --signal=TERM "$SLURM_JOB_ID"; kill "${service_pids[@]}" 2> /dev/null || true; wait' EXIT
fi

# The study sizes its trials from the nodes that it sees at its start.
python - "$address" << 'END'
import os, sys, time
import ray, shapenas

expected_count = int(os.environ["SLURM_JOB_NUM_NODES"])
deadline = time.monotonic() + int(os.environ["STARTUP_TIMEOUT_SECONDS"])
with shapenas.start_ray(sys.argv[1]):
    while (count := sum(node["Alive"] for node in ray.nodes())) < expected_count and time.monotonic() < deadline:
        time.sleep(1)
print(f"{count} of {expected_count} nodes have joined Ray at {sys.argv[1]}", file=sys.stderr)
END

shapenas run "$@" --address "$address" &
study_pid=$!
trap 'kill "$study_pid" 2> /dev/null || true' TERM  # The study stops cleanly before the time limit.
wait "$study_pid" || wait "$study_pid"
