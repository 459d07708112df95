"""Beam search logic, independent of networks: lookahead, backtracking, caching and the stopping rule."""

from collections.abc import Callable, Iterator
from typing import Any

from shapenas_trainables.methods.beam.settings import BeamSettings

ActionSequence = tuple[str, ...]  # Identifies a node by the actions that lead to it from the root.
Rank = tuple[float, ...]  # The score, followed by tie-breakers. Higher is better.


class BeamTree:
    """Lists the nodes to train and records their ranks. No node is listed again once it has a rank.

    Args:
        settings: Beam width, lookahead depth and stopping rule.
        list_children: Returns the permitted children of a node.
    """

    def __init__(
        self, settings: BeamSettings, list_children: Callable[[ActionSequence], list[ActionSequence]]
    ) -> None:
        self.settings, self._list_children = settings, list_children
        self.ranks: dict[ActionSequence, Rank] = {}
        self.beam: list[ActionSequence] = [()]  # Empty once the search has stopped.
        self.rounds = 0
        # Each round's best leaves, paired with the ancestors that entered the beam.
        self.backtracks: list[tuple[ActionSequence, ActionSequence]] = []
        self._score_before_round = 0.0

    @property
    def best_node(self) -> ActionSequence:
        """The node with the highest rank so far."""
        return max(self.ranks, key=self.ranks.__getitem__)

    def list_untrained_nodes(self) -> list[ActionSequence]:
        """Return the current round's nodes without a rank, each after its parent."""
        return [node for node, _ in self._iterate_lookahead() if node not in self.ranks]

    def record_rank(self, node: ActionSequence, rank: Rank) -> None:
        """Store the `rank` of `node`, and finish every round that has no untrained node left."""
        self.ranks[node] = rank
        if not node:
            self._score_before_round = rank[0]
        while self.beam and not self.list_untrained_nodes():
            self._finish_round()

    def is_expandable(self, node: ActionSequence) -> bool:
        """Return whether `node` is in or below the beam, so that children may still inherit its weights."""
        return any(node[: len(state)] == state for state in self.beam)

    def _iterate_lookahead(self) -> Iterator[tuple[ActionSequence, bool]]:
        """Yield each node within the depth limit of the beam, and whether it is a leaf."""

        def iterate_subtree(node: ActionSequence, depth: int) -> Iterator[tuple[ActionSequence, bool]]:
            children = self._list_children(node) if depth else []
            yield node, not children
            for child in children:
                yield from iterate_subtree(child, depth - 1)

        for state in self.beam:
            yield from iterate_subtree(state, self.settings.depth)

    def _compute_leaf_priority(self, leaf: ActionSequence) -> Rank:
        score, *tie_breakers = self.ranks[leaf]
        baseline = self.ranks[leaf[:-1]][0] if self.settings.rank_by == "training_gain" else 0
        return score - baseline, *tie_breakers

    def _finish_round(self) -> None:
        settings = self.settings
        self.rounds += 1
        # A beam state without children has no successor, so it does not count towards the width.
        leaves = [node for node, is_leaf in self._iterate_lookahead() if is_leaf and node not in self.beam]
        best_leaves = sorted(leaves, key=self._compute_leaf_priority, reverse=True)[: settings.width]
        self.backtracks += [(leaf, leaf[: self.rounds]) for leaf in best_leaves]
        self.beam = list(dict.fromkeys(leaf[: self.rounds] for leaf in best_leaves))

        score = self.ranks[self.best_node][0]
        stalled = score - self._score_before_round < settings.tolerance and self.rounds >= settings.min_rounds
        self._score_before_round = score
        if stalled or self.rounds >= settings.max_rounds:
            self.beam = []

    def state_dict(self) -> dict[str, Any]:
        """Return the state that `load_state_dict` restores."""
        return {
            "ranks": self.ranks,
            "beam": self.beam,
            "rounds": self.rounds,
            "score": self._score_before_round,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`, a result of `state_dict`."""
        self.ranks, self.beam, self.rounds = dict(state["ranks"]), list(state["beam"]), state["rounds"]
        self._score_before_round = state["score"]
