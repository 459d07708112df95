"""Stops Ray from scheduling trials on a faulty GPU.

Ray can neither withdraw one GPU of a node nor grant a specific one. Idle placeholder actors therefore request
shares of the node's GPUs until they hold all of the faulty one, and those that landed on others then exit.
"""

import logging
import threading
import time
from typing import Any, Self

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shapenas.errors import StudyError
from shapenas.sweep.ray_backend.cluster import list_alive_nodes
from shapenas.sweep.ray_backend.resources import WorkerResources

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.2
# Another job may keep the faulty GPU for long. Shares of healthy GPUs are then released for this duration.
_HEALTHY_SHARE_TIMEOUT_SECONDS = 60


class GpuExclusions:
    """A context manager that keeps faulty GPUs reserved until it exits.

    Args:
        resources: What trials request. Its `unusable_gpus` are excluded on entry.
    """

    def __init__(self, resources: WorkerResources) -> None:
        self._resources = resources
        self._excluded_ids: dict[str, set[str]] = {}  # By node id.
        self._reservers: dict[str, _NodeReserver] = {}

    def __enter__(self) -> Self:
        for node_id, gpu_id in self._resources.unusable_gpus:
            self._reserve(node_id, gpu_id)
        self.wait_until_reserved(_HEALTHY_SHARE_TIMEOUT_SECONDS)
        return self

    def __exit__(self, *_exception: object) -> None:
        for reserver in self._reservers.values():
            reserver.stop()

    def exclude(self, node_id: str, gpu_id: str) -> bool:
        """Reserve the GPU `gpu_id` of the node `node_id` as soon as its trials release it, without blocking.

        Returns:
            False if the GPU was already excluded.

        Raises:
            StudyError: If no GPU remains, and the cluster cannot add nodes.
        """
        if gpu_id in self._excluded_ids.get(node_id, ()):
            return False
        self._reserve(node_id, gpu_id)
        if not self._resources.can_autoscale and not any(
            node["Resources"].get("GPU", 0) > len(self._excluded_ids.get(node["NodeID"], ()))
            for node in list_alive_nodes()
        ):
            raise StudyError(
                "every GPU has had a device fault. Repair or replace them and run the same command again, "
                "or add --gpus-per-trial 0 to train on the CPUs"
            )
        return True

    def wait_until_reserved(self, timeout_seconds: float) -> bool:
        """Return whether all excluded GPUs were reserved within `timeout_seconds`."""
        deadline = time.monotonic() + timeout_seconds
        while not all(reserver.is_settled for reserver in self._reservers.values()):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_INTERVAL_SECONDS)
        return True

    def _reserve(self, node_id: str, gpu_id: str) -> None:
        self._excluded_ids.setdefault(node_id, set()).add(gpu_id)
        if node_id not in self._reservers:
            self._reservers[node_id] = _NodeReserver(node_id, self._resources.trial_bundle["GPU"])
        self._reservers[node_id].add_gpu(gpu_id)


class _NodeReserver:
    """A thread that acquires the faulty GPUs of one node, in shares of the size that trials release."""

    def __init__(self, node_id: str, share_size: float) -> None:
        # Local, so that Ray pickles the class by value and the actor imports nothing.
        class Placeholder:
            def get_gpu_id(self) -> str:
                return str(ray.get_runtime_context().get_accelerator_ids()["GPU"][0])

        actor_class: Any = ray.remote(Placeholder)
        strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
        self._actor_class = actor_class.options(num_cpus=0, num_gpus=share_size, scheduling_strategy=strategy)
        self._shares_per_gpu = int(1 / share_size + 1e-9)
        self._faulty_ids: frozenset[str] = frozenset()
        self._settled_ids: frozenset[str] = frozenset()
        self._pending_actors: dict[Any, Any] = {}  # By the reference to their GPU id.
        self._placed_actors: list[tuple[str, Any]] = []  # With their GPU id.
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gpu-exclusion", daemon=True)
        self._thread.start()

    @property
    def is_settled(self) -> bool:
        return self._settled_ids == self._faulty_ids or not self._thread.is_alive()

    def add_gpu(self, gpu_id: str) -> None:
        self._faulty_ids |= {gpu_id}

    def stop(self) -> None:
        self._stop_event.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._stop_event.wait(_POLL_INTERVAL_SECONDS):
                if (faulty_ids := self._faulty_ids) == self._settled_ids:
                    continue
                is_complete = self._acquire(faulty_ids)
                self._release_except(self._faulty_ids)
                if is_complete:
                    self._settled_ids = faulty_ids
                else:
                    self._stop_event.wait(_HEALTHY_SHARE_TIMEOUT_SECONDS)
        except RayError as error:  # The node has died, and its GPUs with it.
            logger.debug("Stopped reserving faulty GPUs: %s", error)
        finally:
            self._release_except(frozenset())

    def _acquire(self, faulty_ids: frozenset[str]) -> bool:
        """Return whether all shares of `faulty_ids` were acquired before the timeout."""
        deadline = time.monotonic() + _HEALTHY_SHARE_TIMEOUT_SECONDS
        while time.monotonic() < deadline and not self._stop_event.is_set():
            held_count = sum(gpu_id in faulty_ids for gpu_id, _ in self._placed_actors)
            if not (missing_count := len(faulty_ids) * self._shares_per_gpu - held_count):
                return True
            for _ in range(missing_count - len(self._pending_actors)):
                actor = self._actor_class.remote()
                self._pending_actors[actor.get_gpu_id.remote()] = actor
            for reference in ray.wait(list(self._pending_actors), timeout=_POLL_INTERVAL_SECONDS)[0]:
                self._placed_actors.append((ray.get(reference), self._pending_actors.pop(reference)))
        return False

    def _release_except(self, gpu_ids: frozenset[str]) -> None:
        released = [actor for gpu_id, actor in self._placed_actors if gpu_id not in gpu_ids]
        for actor in [*self._pending_actors.values(), *released]:
            ray.kill(actor)
        self._pending_actors = {}
        self._placed_actors = [(gpu_id, actor) for gpu_id, actor in self._placed_actors if gpu_id in gpu_ids]
