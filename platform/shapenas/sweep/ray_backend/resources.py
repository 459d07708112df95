"""Chooses the CPUs and GPUs that trials request from the cluster."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shapenas.config.plan import Plan
from shapenas.errors import StudyError
from shapenas.sweep.ray_backend import gpu_inspection, ray_compat
from shapenas.sweep.ray_backend.cluster import list_alive_nodes, make_worker_error
from shapenas.sweep.ray_backend.gpu_inspection import GpuInfo, MemoryUsage
from shapenas_trainables.methods.registry import METHODS

logger = logging.getLogger(__name__)

MAX_TRIALS_PER_GPU = 16
# A measurement sees only the first steps, and a beam search later grows its networks.
_MEMORY_SAFETY_FACTOR = 2
_MEASUREMENT_TIMEOUT_SECONDS = 300
_RESOURCE_PRECISION = 10_000  # Ray counts resources in units of 1/10,000.


@dataclass(frozen=True)
class WorkerResources:
    """The resources of one worker process, and the number of trials that share them.

    Attributes:
        cpus: The CPUs of the worker.
        gpus: The GPUs of the worker, from 0 to 1.
        trials_per_worker: How many trials run concurrently in the worker.
        can_autoscale: Whether the cluster may add nodes.
        unusable_gpus: The node id and GPU id of each GPU that torch cannot use.
    """

    cpus: float
    gpus: float
    trials_per_worker: int = 1
    can_autoscale: bool = False
    unusable_gpus: tuple[tuple[str, str], ...] = ()

    @property
    def bundle(self) -> dict[str, float]:
        """The resources of the worker, by Ray's names."""
        return {"CPU": self.cpus, "GPU": self.gpus}

    @property
    def trial_bundle(self) -> dict[str, float]:
        """One trial's share of `bundle`, rounded down so that all shares fit."""
        return {
            name: round(amount * _RESOURCE_PRECISION) // self.trials_per_worker / _RESOURCE_PRECISION
            for name, amount in self.bundle.items()
        }


class _NodeResources(NamedTuple):
    cpus: float
    gpus: float


def resolve_worker_resources(
    plan: Plan, search_count: float, *, is_local: bool, measure_memory: Callable[[], object] | None = None
) -> WorkerResources:
    """Choose the resources of the workers that run `plan` on the connected cluster.

    Args:
        plan: The study's plan, whose `cpus_per_trial` and `gpus_per_trial` override the defaults.
        search_count: The number of trials that could run concurrently, which may be infinite.
        is_local: Whether the cluster is a private one on this machine.
        measure_memory: A workload that uses as much GPU memory as the largest trial. Without one, trials
            do not share a GPU by default.

    Raises:
        StudyError: If the cluster cannot grow, and has no usable node for the request.
    """
    config = plan.config
    can_autoscale = not is_local and _can_autoscale(config.wait_for_nodes)
    if can_autoscale and config.gpus_per_trial is None and not _has_cpu_nodes():
        logger.info("Waiting for a first node with CPUs, to see whether it has GPUs")
        ray.get(ray.remote(lambda: None).remote())
    if any(METHODS[method].supports_parallel_jobs for method in plan.methods):
        search_count *= config.workers_per_search
    cpus, gpus = _choose_bundle(config.cpus_per_trial, config.gpus_per_trial, search_count, can_autoscale)

    inspected_gpus = _inspect_cluster_gpus(is_local) if gpus else []
    unusable_gpus = tuple((node_id, gpu.gpu_id) for node_id, gpu in inspected_gpus if gpu.problem)
    usable_gpu_count = sum(node.gpus for node in _list_node_resources()) - len(unusable_gpus)
    if unusable_gpus and usable_gpu_count < 1:
        problem = next(gpu.problem for _, gpu in inspected_gpus if gpu.problem)
        raise StudyError(
            f"torch can use none of the cluster's GPUs (--gpus-per-trial 0 uses its CPUs): {problem}"
        )

    trial_count = 1
    memory_sizes = [gpu.memory_bytes for _, gpu in inspected_gpus if not gpu.problem]
    if measure_memory and memory_sizes and config.gpus_per_trial is None:
        cpus_per_gpu = min(
            node.cpus / node.gpus for node in _list_node_resources() if node.gpus and node.cpus
        )
        # Only trials that would otherwise wait share a GPU.
        max_trial_count = math.ceil(min(MAX_TRIALS_PER_GPU, search_count / usable_gpu_count))
        if config.cpus_per_trial:
            max_trial_count = min(max_trial_count, int(cpus_per_gpu / config.cpus_per_trial))
        if max_trial_count > 1 and (usage := _measure_on_gpu(measure_memory)):
            trial_count = min(max_trial_count, count_fitting_trials(usage, min(memory_sizes), can_autoscale))
        if trial_count > 1:
            cpus = config.cpus_per_trial * trial_count if config.cpus_per_trial else max(1, int(cpus_per_gpu))

    resources = WorkerResources(cpus, gpus, trial_count, can_autoscale, unusable_gpus)
    if not count_concurrent_trials(resources.bundle):
        logger.info("Waiting for the cluster to add a node with %s", format_resources(resources.bundle))
    return resources


def count_fitting_trials(usage: MemoryUsage, memory_bytes: int, can_autoscale: bool) -> int:
    """Return how many trials with the measured `usage` may share a GPU that has `memory_bytes`.

    With `can_autoscale` only the smallest trials share one, because larger ones finish sooner on new nodes.
    """
    count = (memory_bytes - usage.overhead_bytes) // (_MEMORY_SAFETY_FACTOR * max(1, usage.peak_bytes))
    if count >= MAX_TRIALS_PER_GPU:
        return MAX_TRIALS_PER_GPU
    return 1 if can_autoscale else max(1, count)


def count_concurrent_trials(bundle: Mapping[str, float]) -> int:
    """Return how many trials that each request `bundle` fit on the cluster's current nodes."""
    cpus, gpus = (round(bundle[name] * _RESOURCE_PRECISION) for name in ("CPU", "GPU"))
    count = 0
    for node in _list_node_resources():
        node_count = round(node.cpus * _RESOURCE_PRECISION) // max(1, cpus)
        count += min(node_count, int(node.gpus) * (_RESOURCE_PRECISION // gpus)) if gpus else node_count
    return count


def format_resources(bundle: Mapping[str, float]) -> str:
    """Describe the CPUs and GPUs of `bundle` for a message."""
    return f"{bundle['CPU']:g} CPU and {bundle['GPU']:g} GPU"


def _choose_bundle(
    cpus: float | None, gpus: float | None, search_count: float, can_autoscale: bool
) -> tuple[float, float]:
    """Default to one GPU, if the cluster has any, and to an even share of the CPUs."""
    nodes = _list_node_resources()
    if gpus is None:
        gpus = 1 if any(node.gpus for node in nodes) else 0
    eligible_nodes = [node for node in nodes if node.cpus and node.gpus >= gpus]
    if cpus is None:
        even_share = sum(node.cpus for node in eligible_nodes) // search_count
        node_shares = [node.cpus * gpus // node.gpus if gpus else node.cpus for node in eligible_nodes]
        cpus = max(1, int(min([even_share, *node_shares])))
    # Ray would wait forever, silently, for a request that no node can meet.
    if not can_autoscale and not any(node.cpus >= cpus for node in eligible_nodes):
        offers = "; ".join(dict.fromkeys(f"{node.cpus:g} CPUs and {node.gpus:g} GPUs" for node in nodes))
        raise StudyError(
            f"no node can run a trial with cpus_per_trial = {cpus:g} and gpus_per_trial = {gpus:g}: "
            f"nodes have {offers}. If others will join, set wait_for_nodes = true"
        )
    return cpus, gpus


def _inspect_cluster_gpus(is_local: bool) -> list[tuple[str, GpuInfo]]:
    """Return the GPUs that the nodes offer and really have, each with the id of its node."""
    nodes = [node for node in list_alive_nodes() if node["Resources"].get("GPU")]
    if is_local:  # A private cluster offers only usable GPUs.
        return [(nodes[0]["NodeID"], gpu) for gpu in gpu_inspection.inspect_local_gpus() if not gpu.problem]
    # A task that requests no GPU sees all of its node's. Its process exits afterwards, which frees them.
    inspect_node = ray.remote(num_cpus=0, max_calls=1)(gpu_inspection.inspect_local_gpus)
    tasks = [
        inspect_node.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
        ).remote()
        for node in nodes
    ]
    gpus = []
    for node, task in zip(nodes, tasks, strict=True):
        address = node["NodeManagerAddress"]
        try:
            node_gpus = ray.get(task)[: int(node["Resources"]["GPU"])]
        except RayTaskError as error:
            raise make_worker_error(f"the node {address} cannot inspect its GPUs", error) from None
        except RayError:  # The node has just died.
            continue
        for gpu in node_gpus:
            if gpu.problem:
                logger.warning("Not using GPU %s of the node %s: %s", gpu.gpu_id, address, gpu.problem)
            gpus.append((node["NodeID"], gpu))
    return gpus


def _measure_on_gpu(workload: Callable[[], object]) -> MemoryUsage | None:
    task = ray.remote(num_cpus=0, num_gpus=1, max_calls=1)(gpu_inspection.measure_memory_usage).remote(
        workload
    )
    try:
        usage: MemoryUsage = ray.get(task, timeout=_MEASUREMENT_TIMEOUT_SECONDS)
    except RayError as error:
        ray.cancel(task, force=True)
        cause = str(error).strip().splitlines()[-1]
        logger.warning("Running one trial per GPU, because measuring a trial's memory failed: %s", cause)
        return None
    return usage


def _can_autoscale(wait_for_nodes: bool | None) -> bool:
    if wait_for_nodes is not None:
        return wait_for_nodes
    return ray_compat.has_autoscaler() or not _has_cpu_nodes()


def _has_cpu_nodes() -> bool:
    return any(node.cpus for node in _list_node_resources())


def _list_node_resources() -> list[_NodeResources]:
    return [
        _NodeResources(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0))
        for node in list_alive_nodes()
    ]
