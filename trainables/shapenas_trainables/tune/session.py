"""A trial in the process that trains it."""

import errno
import logging
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from logging.handlers import QueueHandler
from queue import Empty, SimpleQueue

import torch

from shapenas_trainables.device import (
    describe_device,
    initialize_device,
    is_device_fault,
    is_device_usable,
    is_out_of_memory,
)
from shapenas_trainables.methods.base import run_first_job_locally
from shapenas_trainables.storage.workspace import TrialWorkspace
from shapenas_trainables.training.cuda_graphs import release_device_memory
from shapenas_trainables.training.streams import use_private_stream
from shapenas_trainables.trial.runner import TrialRunner
from shapenas_trainables.trial.spec import TrialSpec
from shapenas_trainables.tune.updates import FailureKind, TrialError, TrialUpdate, WorkerLocation
from shapenas_trainables.tune.worker_pool import WorkerPool

# A study does not relay its workers' output, so updates carry their warnings to the driver.
_warning_queue: SimpleQueue[logging.LogRecord] = SimpleQueue()
_warning_handler = QueueHandler(_warning_queue)
_warning_handler.setLevel(logging.WARNING)


class TrialSession:
    """Sets up the device, steps a `TrialRunner`, and reports on it. It is picklable until its first step.

    Args:
        spec: The trial.
        workspace: Provides the data, and stores the checkpoints.
        location: The trial's node and GPU.
        resources: The trial's CPUs and GPUs, by Ray's names.
        helper_count: The additional workers that the search may use.
    """

    def __init__(
        self,
        spec: TrialSpec,
        workspace: TrialWorkspace,
        location: WorkerLocation,
        resources: Mapping[str, float],
        helper_count: int,
    ) -> None:
        self.trial_name, self.location = spec.name, location
        self._spec, self._workspace, self._resources = spec, workspace, resources
        self._pool = WorkerPool(helper_count, spec, workspace, resources) if helper_count else None
        self._runner: TrialRunner | None = None
        self._stack = ExitStack()
        self._reported_record_count = 0

    def step(self, *, only_restore: bool = False) -> TrialUpdate:
        """Load the checkpoint if this is the first call, and run one step unless `only_restore`.

        All calls must come from one thread, which has the trial's CUDA stream.

        Raises:
            TrialError: If anything fails.
        """
        try:
            self._runner = self._runner or self._start_runner()
            if not only_restore:
                self._runner.run_step()
            return self._make_update(self._runner)
        except Exception as error:
            summary = f"{type(error).__name__}: {error}"
            raise TrialError(summary, self._classify_failure(error), self.location) from error

    def close(self) -> None:
        """Release the helpers, the stream and the trial's memory."""
        self._runner = None
        if self._pool:
            self._pool.shutdown()
        with suppress(RuntimeError):  # After a CUDA error, every later call raises too.
            self._stack.close()

    def _start_runner(self) -> TrialRunner:
        logging.getLogger("shapenas_trainables").addHandler(_warning_handler)
        device = initialize_device(
            self._resources["CPU"], self._resources["GPU"] > 0, self._spec.deterministic
        )
        self._stack.callback(release_device_memory, device)
        self._stack.enter_context(use_private_stream(device))
        run_jobs = self._pool.run_jobs if self._pool else run_first_job_locally
        return TrialRunner(self._spec, device, self._workspace, run_jobs)

    def _make_update(self, runner: TrialRunner) -> TrialUpdate:
        if self._pool and runner.stage != "search":
            self._pool.shutdown()
        records = runner.records
        new_records, self._reported_record_count = records[self._reported_record_count :], len(records)
        return TrialUpdate(
            trial_name=self.trial_name,
            location=self.location,
            stage=runner.stage,
            progress=runner.progress,
            new_records=new_records,
            latest_metrics=records[-1]["metrics"] if records else {},
            architecture=runner.architecture_json,
            final_metrics=runner.final_metrics,
            is_on_gpu=runner.device.type == "cuda",
            hardware=f"{describe_device(runner.device)}, {self._resources['CPU']:g} CPU",
            implementation=asdict(runner.implementation),
            warnings=_pop_warnings(),
            helped_job_count=self._pool.completed_job_count if self._pool else 0,
        )

    def _classify_failure(self, error: Exception) -> FailureKind:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            return "disk"
        if self.location.gpu_id is None:
            return "trial"
        if is_device_fault(error):
            return "device"
        if is_out_of_memory(error) and self._resources["GPU"] < 1:  # Other trials hold some of that memory.
            return "memory"
        # An error of any trial in this process can leave its CUDA context unusable.
        is_context_lost = torch.cuda.is_initialized() and not is_device_usable(torch.device("cuda"))
        return "worker" if is_context_lost else "trial"


def _pop_warnings() -> list[str]:
    messages = []
    with suppress(Empty):
        while True:
            messages.append(_warning_queue.get_nowait().getMessage())
    return messages
