"""Beam search over voxel networks. Each node is trained from its parent's weights."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch

from shapenas_spaces.cost import measure_cost
from shapenas_spaces.voxel.architecture import VoxelArchitecture
from shapenas_spaces.voxel.morphisms import Deepen, Morphism, Pool, StateDict, Widen
from shapenas_trainables.evaluation.evaluator import evaluate_network
from shapenas_trainables.methods.base import Candidate, SearchContext, SearchResult, run_first_job_locally
from shapenas_trainables.methods.beam.architectures import make_root
from shapenas_trainables.methods.beam.concurrency import run_jobs_on_streams
from shapenas_trainables.methods.beam.settings import BeamSettings
from shapenas_trainables.methods.beam.tree import ActionSequence, BeamTree, Rank
from shapenas_trainables.methods.generative.stack import make_initial_weights
from shapenas_trainables.seeding import derive_seed, make_generator
from shapenas_trainables.training.losses import CLASSIFICATION_LOSS
from shapenas_trainables.training.trainer import Trainer

# For each value of `rank_by`: the metric, and the sign that makes higher better.
_RANKING_METRICS = {
    "loss": ("val_loss", -1),
    "accuracy": ("val_accuracy", 1),
    "training_gain": ("train_accuracy", 1),
}

NodeResult = tuple[StateDict, dict[str, float]]  # A trained node's weights and metrics.


class BeamSearch:
    """Grows a root network by morphisms, as `settings` describes, on the data of `context`."""

    def __init__(self, settings: BeamSettings, context: SearchContext) -> None:
        self.settings, self.context = settings, context
        self.root = make_root(settings, context)
        self.actions: dict[str, Morphism] = {"widen": Widen(), "deepen": Deepen(settings.deepen_size)}
        if settings.max_pool:
            self.actions["pool"] = Pool()
        self.tree = BeamTree(settings, self.list_children)
        self.weights: dict[ActionSequence, StateDict] = {}  # Of the best node and the expandable ones.
        self.metrics: dict[ActionSequence, dict[str, float]] = {}
        self._pending_results: dict[ActionSequence, NodeResult] = {}  # Trained, but not yet ranked.

    @property
    def done(self) -> bool:
        """Whether the search has stopped."""
        return not self.tree.beam

    @property
    def progress(self) -> float:
        """The estimated fraction completed."""
        if self.done or not self.metrics:
            return float(self.done)
        # The root's longer training counts as one round. Later rounds are assumed to match this one.
        untrained_count = len(self.tree.list_untrained_nodes())
        trained_count = sum(metrics["round"] > self.tree.rounds for metrics in self.metrics.values())
        remaining_fraction = untrained_count / (untrained_count + trained_count)
        return (2 + self.tree.rounds - remaining_fraction) / (1 + self.settings.max_rounds)

    def build_architecture(self, node: ActionSequence) -> VoxelArchitecture:
        """Apply the actions of `node` to the root."""
        return reduce(lambda parent, action: self.actions[action].grow_architecture(parent), node, self.root)

    def list_children(self, node: ActionSequence) -> list[ActionSequence]:
        """Return the children of `node` that differ from it and stay within the budget and `max_growth`."""
        max_macs = self.settings.max_growth * measure_cost(self.root).macs
        budget = self.context.budget._replace(macs=min(max_macs, self.context.budget.macs))
        parent = self.build_architecture(node)
        return [
            (*node, name)
            for name, action in self.actions.items()
            if (child := action.grow_architecture(parent)) != parent and budget.allows_architecture(child)
        ]

    def step(self) -> dict[str, float]:
        """Rank one node and return its metrics. The order does not depend on how many train concurrently."""
        untrained_nodes = self.tree.list_untrained_nodes()
        if (node := untrained_nodes[0]) not in self._pending_results:
            self._train_ready_nodes(untrained_nodes)
        self.weights[node], metrics = self._pending_results.pop(node)
        self.metrics[node] = metrics | {"round": self.tree.rounds + 1 if node else 0}
        self.tree.record_rank(node, self.compute_rank(node, metrics))
        best_node = self.tree.best_node
        self.weights = {
            other: weights
            for other, weights in self.weights.items()
            if other == best_node or self.tree.is_expandable(other)
        }
        return self.metrics[node] | {"best_val_accuracy": self.metrics[best_node]["val_accuracy"]}

    def _train_ready_nodes(self, nodes: Sequence[ActionSequence]) -> None:
        """Train the first of `nodes`, and any others with a trained parent for which there is capacity."""
        parents = self.weights | {node: weights for node, (weights, _) in self._pending_results.items()}
        jobs = {
            node: (node, parents[node[:-1]] if node else None)
            for node in nodes
            if node not in self._pending_results and (not node or node[:-1] in parents)
        }
        run_jobs = self.context.run_jobs
        if run_jobs is run_first_job_locally and self.context.device.type == "cuda":
            run_jobs = run_jobs_on_streams
        self._pending_results |= run_jobs(partial(_train_node, self.settings), self.context, jobs)

    def train_node(self, node: ActionSequence, parent_weights: StateDict | None) -> NodeResult:
        """Train `node` from `parent_weights`, which is None for the root.

        Seeds derive from `node` alone, so neither caching nor the order of training changes a result.
        """
        context, backend = self.context, self.context.implementation.backend
        generator = make_generator(context.seed, "node", *node)
        if parent_weights is None:
            network = self.root.build(backend, generator)
            network.load_state_dict(make_initial_weights(self.settings, context, self.root), strict=False)
        else:
            with torch.device("meta"):  # Random weights would only be overwritten.
                network = self.build_architecture(node).build(backend)
            parent = self.build_architecture(node[:-1])
            inherited = self.actions[node[-1]].transfer_weights(parent, parent_weights, generator)
            network.to_empty(device=context.device).load_state_dict(inherited)
        trainer = Trainer(
            network,
            [CLASSIFICATION_LOSS],
            context.train,
            self.settings.child if node else self.settings.root,
            derive_seed(context.seed, *node),
            implementation=context.implementation,
            generator=generator,
        )
        while not trainer.done:
            metrics = trainer.run_epoch()
        metrics |= evaluate_network(network, context.validation, "val")
        if self.settings.rank_by == "training_gain":  # Needs the final accuracy, not the epoch's mean.
            metrics["train_accuracy"] = evaluate_network(network, context.train, "train")["train_accuracy"]
        return dict(network.cpu().state_dict()), metrics

    def compute_rank(self, node: ActionSequence, metrics: dict[str, float]) -> Rank:
        """Return the rank of `node` from its `metrics`. Fewer parameters break ties."""
        return _compute_rank(self.settings, metrics, measure_cost(self.build_architecture(node)).parameters)

    def get_candidates(self) -> list[Candidate]:
        """Return the ranked nodes, in order."""
        return [
            Candidate(
                _format_name(node),
                _format_name(node[:-1]) if node else None,
                self.build_architecture(node),
                metrics,
            )
            for node, metrics in self.metrics.items()
        ]

    def get_result(self) -> SearchResult:
        """Return the best node, with its weights."""
        node = self.tree.best_node
        metrics = {"rounds": float(self.tree.rounds), "nodes": len(self.metrics)}
        metrics["train_accuracy"] = self.metrics[node]["train_accuracy"]
        return SearchResult(
            self.build_architecture(node),
            self.weights[node],
            _format_name(node),
            metrics,
            self.settings.retrain_winner,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the state that `load_state_dict` restores."""
        nodes = {"weights": self.weights, "metrics": self.metrics, "ahead": self._pending_results}
        return {"tree": self.tree.state_dict(), **nodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`, a result of `state_dict`."""
        self.tree.load_state_dict(state["tree"])
        self.weights, self.metrics = dict(state["weights"]), dict(state["metrics"])
        self._pending_results = dict(state["ahead"])


def compute_backtracks(
    settings: BeamSettings, candidates: Sequence[Mapping[str, Any]]
) -> list[tuple[str, str]]:
    """Replay the `candidates` of a search with `settings`; return each round's (best leaf, kept ancestor)."""
    rows = {tuple(row["candidate"].split("-")[1:]): row for row in candidates}
    tree = BeamTree(settings, lambda parent: [node for node in rows if node and node[:-1] == parent])
    for node, row in rows.items():
        tree.record_rank(node, _compute_rank(settings, row, row["parameters"]))
    return [(_format_name(leaf), _format_name(ancestor)) for leaf, ancestor in tree.backtracks]


def _compute_rank(settings: BeamSettings, metrics: Mapping[str, float], parameter_count: float) -> Rank:
    name, sign = _RANKING_METRICS[settings.rank_by]
    return sign * metrics[name], -parameter_count


def _train_node(
    settings: BeamSettings, context: SearchContext, node: ActionSequence, parent_weights: StateDict | None
) -> NodeResult:
    return BeamSearch(settings, context).train_node(node, parent_weights)


def _format_name(node: ActionSequence) -> str:
    return "-".join(("root", *node))
