"""One process for all trials on a GPU.

Separate processes take turns on a GPU, and each holds a CUDA context and a copy of the data. In the shared
process each trial has a thread and a stream, and its Tune actor only forwards calls.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shapenas_trainables.tune.session import TrialSession
from shapenas_trainables.tune.updates import TrialError, TrialUpdate, WorkerLocation

_MAX_CONCURRENT_CALLS = 64


class _SessionHost:
    """The actor that runs the sessions of one GPU, each in its own thread."""

    def __init__(self, gpu_id: str) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu_id
        self._sessions: dict[str, tuple[ThreadPoolExecutor, TrialSession]] = {}

    def open_session(self, session: TrialSession) -> None:
        self.close_session(session.trial_name)  # of an attempt whose Tune actor was killed
        self._sessions[session.trial_name] = ThreadPoolExecutor(max_workers=1), session

    def step_session(self, trial_name: str, only_restore: bool) -> TrialUpdate | None:
        """Return the update of a step, or None if a restart has lost the session."""
        if trial_name not in self._sessions:
            return None
        thread, session = self._sessions[trial_name]
        return thread.submit(session.step, only_restore=only_restore).result()

    def close_session(self, trial_name: str) -> None:
        if entry := self._sessions.pop(trial_name, None):
            thread, session = entry
            with thread:
                thread.submit(session.close).result()


class _HostRegistry:
    """The actor that owns the hosts, so that they outlive any one trial but not the driver."""

    def __init__(self) -> None:
        self._hosts: dict[WorkerLocation, Any] = {}

    def get_host(self, location: WorkerLocation) -> Any:
        if location not in self._hosts:
            host_class: Any = ray.remote(_SessionHost)
            self._hosts[location] = host_class.options(
                num_cpus=0,  # The trials' Tune actors reserve the CPUs and the GPU.
                max_concurrency=_MAX_CONCURRENT_CALLS,
                max_restarts=-1,
                scheduling_strategy=NodeAffinitySchedulingStrategy(location.node_id, soft=False),
            ).remote(location.gpu_id)
        return self._hosts[location]


class SharedProcesses:
    """The shared process of each GPU, started on first use. The driver creates and closes this object."""

    def __init__(self) -> None:
        registry_class: Any = ray.remote(_HostRegistry)
        driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._registry = registry_class.options(num_cpus=0, scheduling_strategy=driver_node).remote()

    def host_session(self, session: TrialSession) -> "HostedSession":
        """Return a proxy that runs `session` in the shared process of its GPU."""
        return HostedSession(ray.get(self._registry.get_host.remote(session.location)), session)

    def close(self) -> None:
        """End all shared processes."""
        ray.kill(self._registry)


class HostedSession:
    """A proxy for a `TrialSession` in a shared process."""

    def __init__(self, host: Any, session: TrialSession) -> None:
        self._host, self._trial_name, self._location = host, session.trial_name, session.location
        self._call(host.open_session, session)

    def step(self, *, only_restore: bool = False) -> TrialUpdate:
        """Run `TrialSession.step` with `only_restore` in the shared process."""
        update: TrialUpdate | None = self._call(self._host.step_session, self._trial_name, only_restore)
        if update is None:
            raise TrialError("the GPU's shared process was restarted", "worker", self._location)
        return update

    def close(self) -> None:
        """Release the session's memory in the shared process."""
        with suppress(RayError):
            ray.get(self._host.close_session.remote(self._trial_name))

    def _call(self, method: Any, *arguments: Any) -> Any:
        try:
            return ray.get(method.remote(*arguments))
        except RayError as error:
            cause = getattr(error, "cause", None)
            if not isinstance(cause, TrialError):
                raise TrialError("the GPU's shared process has stopped", "worker", self._location) from error
            if cause.kind in ("device", "worker"):  # The process's CUDA context is unusable.
                ray.kill(self._host, no_restart=False)
            raise TrialError(*cause.args) from error
