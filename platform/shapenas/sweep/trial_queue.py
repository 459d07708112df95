"""The order in which trials start, and the limits on their retries."""

from collections import Counter
from collections.abc import Iterable

from shapenas_trainables.trial.spec import TrialSpec

# A trial fails after this many consecutive worker failures without a new checkpoint.
MAX_WORKER_FAILURES = 4


class TrialQueue:
    """The waiting and running trials. A trial waits while another one runs the search that they share.

    Args:
        specs: The trials to run.
        max_retries: How often a trial is retried after an error of its own.
    """

    def __init__(self, specs: Iterable[TrialSpec], max_retries: int) -> None:
        # The widest trials take longest. Starting them first leaves no core idle at the end.
        self.waiting = sorted(specs, key=lambda spec: (spec.repeat, bool(spec.control), -spec.channels))
        self.running: dict[str, TrialSpec] = {}
        self._max_retries = max_retries
        self._search_owners: dict[str | None, str] = {}  # from a search id to the trial that runs it
        self._finished_search_ids: set[str | None] = {None}
        self._error_counts: Counter[str] = Counter()
        self._worker_failure_counts: Counter[str] = Counter()

    @property
    def is_finished(self) -> bool:
        """Whether no trial is waiting or running."""
        return not self.waiting and not self.running

    def pop_ready_trial(self) -> TrialSpec | None:
        """Mark the first trial that can start as running, and return it."""
        for index, spec in enumerate(self.waiting):
            if spec.search_id not in self._search_owners:
                if spec.search_id not in self._finished_search_ids:
                    self._search_owners[spec.search_id] = spec.name
                self.running[spec.name] = spec
                return self.waiting.pop(index)
        return None

    def mark_search_finished(self, spec: TrialSpec) -> None:
        """Let the trials that share the search of `spec` start."""
        self._finished_search_ids.add(spec.search_id)
        self._release_search(spec)

    def mark_checkpointed(self, spec: TrialSpec) -> None:
        """Reset the worker failures of `spec`, which has made progress."""
        self._worker_failure_counts.pop(spec.name, None)

    def mark_stopped(self, spec: TrialSpec) -> None:
        """Remove `spec` from the running trials."""
        self._release_search(spec)
        del self.running[spec.name]

    def retry_after_error(self, spec: TrialSpec) -> bool:
        """Queue `spec` last if it has a retry left, and return whether it has."""
        self._error_counts[spec.name] += 1
        if can_retry := self._error_counts[spec.name] <= self._max_retries:
            self.waiting.append(spec)
        return can_retry

    def retry_after_worker_failure(self, spec: TrialSpec) -> bool:
        """Queue `spec` first, unless it has reached `MAX_WORKER_FAILURES`. Return whether it was queued."""
        self._worker_failure_counts[spec.name] += 1
        if can_retry := self._worker_failure_counts[spec.name] < MAX_WORKER_FAILURES:
            self.requeue(spec)
        return can_retry

    def requeue(self, spec: TrialSpec) -> None:
        """Queue `spec` first, without counting a failure."""
        self.waiting.insert(0, spec)

    def _release_search(self, spec: TrialSpec) -> None:
        if self._search_owners.get(spec.search_id) == spec.name:
            del self._search_owners[spec.search_id]
