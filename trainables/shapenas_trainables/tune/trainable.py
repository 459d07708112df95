"""The Ray Tune trainable, which runs a trial of any method for a study or for a user's own `Tuner`."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import ray
from ray import tune

from shapenas_trainables.storage.files import LocalStorage, MemoryStorage, Storage, get_trial_prefix
from shapenas_trainables.storage.workspace import TrialWorkspace
from shapenas_trainables.trial.spec import SEARCHES_PREFIX, TrialSpec
from shapenas_trainables.tune.session import TrialSession
from shapenas_trainables.tune.shared_process import HostedSession, SharedProcesses
from shapenas_trainables.tune.updates import WorkerLocation

UPDATE_KEY = "update"


@dataclass(frozen=True, kw_only=True)
class TrainableOptions:
    """What all trials of one trainable class have in common.

    Attributes:
        make_spec: Maps a Tune config to its trial.
        make_workspace: Maps the storage behind the trial's Tune checkpoints to its workspace.
        is_in_study: Whether the driver of a study runs the trials. Their checkpoints are then in the study's
            storage, their first step only restores, and each result has its `TrialUpdate` in `UPDATE_KEY`.
        helper_count: The additional workers that a search may use.
        shared_processes: Runs the trials of each GPU in one process, if given.
    """

    make_spec: Callable[[dict[str, Any]], TrialSpec]
    make_workspace: Callable[[Storage], TrialWorkspace] = TrialWorkspace
    is_in_study: bool = False
    helper_count: int = 0
    shared_processes: SharedProcesses | None = None


class TrialTrainable(tune.Trainable):
    """Runs one step of the search, or one epoch of training, in each Tune iteration."""

    options: ClassVar[TrainableOptions]

    @classmethod
    def with_options(cls, name: str, options: TrainableOptions) -> type["TrialTrainable"]:
        """Return a subclass called `name` whose trials use `options`."""
        # `tune.with_parameters` stores its values by class, so two trainables would overwrite each other's.
        return type(name, (cls,), {"options": options})

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        """Request one CPU, and one GPU if the cluster has any, whatever the `config`."""
        has_gpus = ray.is_initialized() and "GPU" in ray.cluster_resources()
        return tune.PlacementGroupFactory([{"CPU": 1, "GPU": int(has_gpus)}])

    def setup(self, config: dict[str, Any]) -> None:
        """Prepare the trial that `config` describes."""
        gc.freeze()  # The collection between trials then skips the libraries' own objects.
        self._session: TrialSession | HostedSession | None = None
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Reuse this worker, which takes seconds to start, for the trial that `new_config` describes."""
        self.cleanup()
        self._spec, self._checkpoint_storage = self.options.make_spec(new_config), MemoryStorage()
        return True

    def step(self) -> dict[str, Any]:
        """Run one step and return its flat metrics.

        Raises:
            TrialError: If the step fails.
        """
        only_restore = self.options.is_in_study and self._session is None
        self._session = self._session or self._open_session()
        try:
            update = self._session.step(only_restore=only_restore)
        except Exception:
            self.cleanup()
            raise
        extra = {UPDATE_KEY: update} if self.options.is_in_study else {"should_checkpoint": True}
        return update.to_tune_result() | extra

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Write the files of the trial to `checkpoint_dir`, and its search to a subdirectory."""
        prefix = get_trial_prefix(self._spec.name)
        files = {
            name.removeprefix(prefix): content for name, content in self._checkpoint_storage.files.items()
        }
        LocalStorage(Path(checkpoint_dir)).write(files)

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Continue from the directory `checkpoint`, which `save_checkpoint` wrote."""
        self.cleanup()
        self._checkpoint_storage = MemoryStorage()
        for path in filter(Path.is_file, Path(checkpoint).rglob("*")):
            name = path.relative_to(checkpoint).as_posix()
            prefix = "" if name.startswith(SEARCHES_PREFIX) else get_trial_prefix(self._spec.name)
            self._checkpoint_storage.write({prefix + name: path.read_bytes()})

    def cleanup(self) -> None:
        """Release the current trial's workers and memory."""
        session, self._session = self._session, None
        if session:
            session.close()

    def _open_session(self) -> TrialSession | HostedSession:
        context, options = ray.get_runtime_context(), self.options
        location = WorkerLocation(
            node_id=context.get_node_id(),
            node_address=ray.util.get_node_ip_address(),
            gpu_id=next(iter(context.get_accelerator_ids()["GPU"]), None),
        )
        assert self.trial_resources is not None
        resources = {"CPU": 1.0, "GPU": 0.0} | self.trial_resources.bundles[0]
        workspace = options.make_workspace(self._checkpoint_storage)
        session = TrialSession(self._spec, workspace, location, resources, options.helper_count)
        return options.shared_processes.host_session(session) if options.shared_processes else session
