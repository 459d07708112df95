"""Additional Ray workers for a search with independent jobs."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from shapenas_trainables.device import initialize_device
from shapenas_trainables.implementation import Implementation
from shapenas_trainables.methods.base import JobFunction, Jobs, SearchContext, run_first_job_locally
from shapenas_trainables.storage.workspace import TrialWorkspace
from shapenas_trainables.trial.runner import make_search_context
from shapenas_trainables.trial.spec import TrialSpec


class _JobWorker:
    def __init__(
        self,
        spec: TrialSpec,
        workspace: TrialWorkspace,
        resources: Mapping[str, float],
        implementation: Implementation,
    ) -> None:
        device = initialize_device(resources["CPU"], resources["GPU"] > 0, spec.deterministic)
        self._context = make_search_context(spec, device, workspace, implementation)

    def confirm_start(self) -> None:
        pass

    def run_job(self, function: JobFunction, arguments: tuple[Any, ...]) -> Any:
        return function(self._context, *arguments)


class WorkerPool:
    """Workers on the cluster's idle resources. A trial never waits for one to start, so it cannot deadlock.

    Args:
        max_worker_count: The size of the pool.
        spec: The trial that the workers serve.
        workspace: Provides their data.
        resources: The CPUs and GPUs of each, by Ray's names.
    """

    def __init__(
        self,
        max_worker_count: int,
        spec: TrialSpec,
        workspace: TrialWorkspace,
        resources: Mapping[str, float],
    ) -> None:
        self._max_worker_count, self._spec = max_worker_count, spec
        self._workspace, self._resources = workspace, resources
        self._workers: dict[
            Any, Any
        ] = {}  # by the object reference that is ready once the worker has started
        self.completed_job_count = 0

    def run_jobs(self, function: JobFunction, context: SearchContext, jobs: Jobs) -> dict[Any, Any]:
        """Call `function` for the first of `jobs` on `context`, and for one more on each started worker."""
        other_keys = list(jobs)[1:]
        while other_keys and len(self._workers) < self._max_worker_count:
            self._start_worker(context.implementation)
        start_references, _ = ray.wait(list(self._workers), num_returns=len(self._workers), timeout=0)
        submitted = [
            (key, start_reference, self._workers[start_reference].run_job.remote(function, jobs[key]))
            for key, start_reference in zip(other_keys, start_references, strict=False)
        ]
        results = run_first_job_locally(function, context, jobs)
        for key, start_reference, result_reference in submitted:
            # The search submits a failed job again. If the job itself is at fault, it then fails the trial.
            with suppress(RayError):
                results[key] = ray.get(result_reference)
            if key not in results:
                ray.kill(self._workers.pop(start_reference))
        self.completed_job_count += len(results) - 1
        return results

    def shutdown(self) -> None:
        """End all workers."""
        while self._workers:
            ray.kill(self._workers.popitem()[1])

    def _start_worker(self, implementation: Implementation) -> None:
        worker_class: Any = ray.remote(_JobWorker)
        worker = worker_class.options(
            num_cpus=self._resources["CPU"],
            num_gpus=self._resources["GPU"],
            scheduling_strategy="DEFAULT",  # outside the trial's placement group
        ).remote(self._spec, self._workspace, self._resources, implementation)
        self._workers[worker.confirm_start.remote()] = worker
