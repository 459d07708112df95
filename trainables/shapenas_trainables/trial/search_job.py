"""A search, and the storage of its result."""

from typing import Any

from shapenas_spaces import load_architecture
from shapenas_trainables.methods.base import SearchContext, SearchResult
from shapenas_trainables.trial.history import MetricHistory, make_candidate_record
from shapenas_trainables.trial.spec import TrialSpec
from shapenas_trainables.trial.timer import Timer


class SearchJob:
    """Runs the search of `spec` on `context` in steps, and adds each step to `history`.

    It continues from `state`, a result of `state_dict`, unless that is empty.
    """

    def __init__(
        self, spec: TrialSpec, context: SearchContext, history: MetricHistory, state: dict[str, Any]
    ) -> None:
        assert spec.method.search is not None
        self.search = spec.method.search(spec.settings, context)
        self._history, self._samples_per_shape = history, spec.samples_per_shape
        if "search" in state:
            self.search.load_state_dict(state["search"])

    def run_step(self) -> None:
        """Run the search up to its next checkpoint."""
        with Timer() as timer:
            metrics = self.search.step()
        new_candidates = self.search.get_candidates()[len(self._history.candidates) :]
        records = [make_candidate_record(candidate, self._samples_per_shape) for candidate in new_candidates]
        self._history.add_step("search", timer.seconds, metrics, records)

    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint entries of the unfinished search."""
        return {"search": self.search.state_dict()}


def encode_search_result(result: SearchResult) -> dict[str, Any]:
    """Return the checkpoint entries that store `result`."""
    fields = {
        "architecture": result.architecture.to_json(),
        "candidate": result.candidate,
        "facts": result.metrics,
        "retrain": result.retrain,
        "tensors": result.tensors,
    }
    return {"found": fields, "weights": result.weights}


def decode_search_result(checkpoint: dict[str, Any]) -> SearchResult | None:
    """Return the search result in `checkpoint`, or None if it has none."""
    if not (fields := checkpoint.get("found")):
        return None
    return SearchResult(
        architecture=load_architecture(fields["architecture"]),
        weights=checkpoint.get("weights"),
        candidate=fields["candidate"],
        metrics=fields["facts"],
        retrain=fields["retrain"],
        tensors=fields["tensors"],
    )
