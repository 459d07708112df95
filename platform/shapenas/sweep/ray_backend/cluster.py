"""Connects to the user's Ray cluster, or starts a private one that uses only the loopback interface."""

import logging
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray.exceptions import RayError

from shapenas.errors import StudyError
from shapenas.sweep.ray_backend import gpu_inspection, ray_compat
from shapenas.utils.environment import override_environment

logger = logging.getLogger(__name__)

_PRIVATE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",  # Tune cannot use prestarted workers.
    "RAY_worker_niceness": "0",  # At Ray's default of 15, any other busy program starves the trials.
    # Idle OpenMP threads would spin for milliseconds, which beside a busy program slows a step 40-fold.
    "GOMP_SPINCOUNT": "2000",
}
# By default Ray refuses a driver with another patch release of Python, although pickles are compatible.
_CLIENT_ENVIRONMENT = {"RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor"}
# A trial reports its own errors. Other output of workers is noise from their shutdown.
_QUIET_OPTIONS: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_OBJECT_STORE_BYTES = 256 << 20  # Trials read their data from the cache, not from the object store.
_CONNECT_TIMEOUT_SECONDS = 10
_WAIT_TIMEOUT_SECONDS = 60


@contextmanager
def start_ray(address: str | None = None) -> Iterator[None]:
    """Run Ray for the duration of a `with` block, as `shapenas run` does.

    Without `address`, this starts a private cluster on this machine. Unlike the one of a plain `ray.init()`,
    it listens on loopback only, contacts no other address, and offers only the GPUs that torch can use.
    If this process is already connected to Ray, that session is used and left running.

    Args:
        address: The `HOST:PORT` of the head of an existing cluster, or `auto`.

    Raises:
        StudyError: If the cluster at `address` cannot be joined, or Ray is already connected.
    """
    if ray.is_initialized():
        if address:
            raise StudyError(
                f"Ray is already connected in this process; omit address={address!r} to use that session"
            )
        yield
        return
    previous_handler = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        with ray_compat.hide_command_line():
            if address:
                _connect_to_cluster(address, stack)
            else:
                _start_private_cluster(stack)
        # Ray's own handler kills the cluster first, and the driver then aborts during its cleanup.
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, previous_handler)
            is_default = previous_handler == signal.SIG_DFL
            signal.signal(signal.SIGTERM, _exit_on_signal if is_default else previous_handler)
        yield


class Cluster:
    """A Ray session that opens on first use, because a finished study needs none.

    Args:
        address: As for `start_ray`. Inside a Ray Job, the default is the job's cluster.
        stack: The stack that closes the session.

    Attributes:
        is_local: Whether the cluster is a private one on this machine.
    """

    def __init__(self, address: str | None, stack: ExitStack) -> None:
        self._address = address or ("auto" if ray_compat.is_ray_job() and not ray.is_initialized() else None)
        self._stack = stack
        self._is_connected = False
        self.is_local = not self._address and not ray.is_initialized()

    def connect(self) -> None:
        """Open the session, unless it is open."""
        if not self._is_connected:
            self._stack.enter_context(start_ray(self._address))
            self._is_connected = True

    def map_unordered(self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """Yield `function(*arguments)` for each of `calls`, computed on the cluster, in completion order.

        Few tasks are submitted at once, which bounds the driver's memory. Ray retries those of a lost node.
        """
        self.connect()
        remote_function = ray.remote(function)
        # An autoscaler would add nodes for queued tasks, GPU nodes included.
        tasks_per_cpu = 1 if ray_compat.has_autoscaler() else 2
        pending: list[Any] = []
        for arguments in calls:
            while len(pending) >= max(1, tasks_per_cpu * ray.cluster_resources().get("CPU", 0)):
                yield _pop_next_result(pending)
            pending.append(remote_function.remote(*arguments))
        while pending:
            yield _pop_next_result(pending)


def list_alive_nodes() -> list[dict[str, Any]]:
    """Return the entries of `ray.nodes()` for the nodes that are alive."""
    return [node for node in ray.nodes() if node["Alive"]]


def make_worker_error(summary: str, error: RayError) -> StudyError:
    """Return the error for a task that failed with `error`, with `summary` and the most likely remedy."""
    cause = str(error).strip().splitlines()[-1]
    return StudyError(f"{summary}; every node needs the driver's release of shapenas: {cause}")


def _pop_next_result(pending: list[Any]) -> Any:
    while not (ready := ray.wait(pending, timeout=_WAIT_TIMEOUT_SECONDS)[0]):
        if not ray.available_resources().get("CPU"):
            logger.info("Waiting for the cluster's CPUs")
    pending.remove(ready[0])
    try:
        return ray.get(ready[0])
    except RayError as error:
        raise make_worker_error("a node failed", error) from None


def _connect_to_cluster(address: str, stack: ExitStack) -> None:
    host, _, port = address.rpartition(":")
    if address != "auto" and ("://" in address or not host or not port.isdigit()):
        raise StudyError(f"--address takes the head node's HOST:PORT or `auto`, not {address}")
    stack.callback(ray.shutdown)
    try:
        if host:  # Ray itself retries a wrong address for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
        with override_environment(_CLIENT_ENVIRONMENT):
            ray.init(address=address, **_QUIET_OPTIONS)
    except (OSError, OverflowError, ValueError, RuntimeError, RayError) as error:
        cause = " ".join(str(error).split())
        raise StudyError(f"cannot join the Ray cluster at {address}: {cause}") from None


def _start_private_cluster(stack: ExitStack) -> None:
    gpus = gpu_inspection.inspect_local_gpus()
    usable_ids = [gpu.gpu_id for gpu in gpus if not gpu.problem]
    for gpu in gpus:
        if gpu.problem:
            action = f"Not using GPU {gpu.gpu_id}" if usable_ids else "Using CPUs only"
            logger.warning("%s: %s", action, gpu.problem)
    visible_devices = {"CUDA_VISIBLE_DEVICES": ",".join(usable_ids)} if len(usable_ids) < len(gpus) else {}
    stack.enter_context(override_environment(_PRIVATE_ENVIRONMENT))
    stack.enter_context(ray_compat.restrict_to_loopback())
    # Ray makes its directories world-writable, so they go in a private one. Socket paths need it short.
    temporary_directory = stack.enter_context(
        tempfile.TemporaryDirectory(dir="/tmp" if os.name == "posix" else None, ignore_cleanup_errors=True)
    )
    stack.callback(ray.shutdown)
    with ray_compat.skip_monitors(), override_environment(visible_devices):
        ray_compat.init_local_cluster(
            f"{temporary_directory}/ray",
            num_gpus=len(usable_ids),
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            **_QUIET_OPTIONS,
        )


def _exit_on_signal(signal_number: int, _frame: object) -> None:
    raise SystemExit(128 + signal_number)
