"""Agreement between the architectures that different seeds found, tested against chance."""

from collections.abc import Iterator, Mapping, Sequence
from math import comb
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shapenas.report.formats import Number, format_percent
from shapenas.report.statistics import MIN_SEED_COUNT, SIGNIFICANCE_LEVEL, compute_monte_carlo_p_value
from shapenas.report.tables import make_group_columns, make_table
from shapenas.study.results import GROUP_COLUMNS, Results, format_group_name

_SIMULATION_COUNT = 1999
_SKIP, _ZERO = "skip", "zero"
_MAX_SKIP_FRACTION = 0.25  # A cell with a larger fraction of skip connections has collapsed.
_INPUT_COUNT = 2  # Node n of a cell can read this many inputs and the n nodes before it.

type Cell = Sequence[Sequence[tuple[str, int]]]  # For each node, the operation and source of each edge.


@runtime_checkable
class CellArchitecture(Protocol):
    """An architecture that is built from searched cells."""

    @property
    def cells(self) -> Mapping[str, Cell]:
        """The cells, by kind."""

    @property
    def cell_layout(self) -> Sequence[str]:
        """The kind of each cell in the network."""

    @property
    def operations(self) -> Sequence[str]:
        """The names of the operations that the search could choose."""


class SearchedCells(NamedTuple):
    """The cells of one method and variant.

    Attributes:
        trials: One row per seed.
        kinds: The names of the cell kinds.
        operations: The names of the operations that an edge can have.
        edges: Whether each edge exists, with shape (seeds, kinds, nodes, sources, operations).
    """

    trials: pd.DataFrame
    kinds: list[str]
    operations: list[str]
    edges: NDArray[np.bool_]


class Agreement(NamedTuple):
    """The fraction of choices that two seeds share, the fraction expected by chance, and the p-value."""

    observed: float
    expected: float
    p_value: float


class GroupAgreement(NamedTuple):
    """The agreement of one group's `trials`, one per seed, on `subject`, which is a plural noun."""

    trials: pd.DataFrame
    channels: int
    subject: str
    agreement: Agreement


def collect_searched_cells(results: Results) -> list[SearchedCells]:
    """Return the cells that the searches in `results` found, and those of their controls."""
    trials = results.compared_trials
    trials = trials[trials["search_id"].notna() | trials["control_of"].notna()]
    searches = []
    for _, group in trials.groupby(["method", "variant"], sort=False):
        if isinstance(results.load_architecture(group["trial"].iloc[0]), CellArchitecture):
            seeds = group.drop_duplicates("seed")
            architectures: list[Any] = [results.load_architecture(name) for name in seeds["trial"]]
            searches.append(encode_cells(seeds, architectures))
    return searches


def encode_cells(trials: pd.DataFrame, architectures: Sequence[CellArchitecture]) -> SearchedCells:
    """Encode the cells of `architectures`, one for each row of `trials`, as a Boolean array."""
    kinds = [kind for kind in architectures[0].cells if kind in architectures[0].cell_layout]
    operations = [name for name in architectures[0].operations if name != _ZERO]
    node_count = len(architectures[0].cells[kinds[0]])
    edges = np.zeros(
        (len(architectures), len(kinds), node_count, _INPUT_COUNT + node_count, len(operations)), bool
    )
    for seed_edges, architecture in zip(edges, architectures, strict=True):
        for cell_edges, kind in zip(seed_edges, kinds, strict=True):
            for node, incoming in enumerate(architecture.cells[kind]):
                for operation, source in incoming:
                    cell_edges[node, source, operations.index(operation)] = True
    return SearchedCells(trials, kinds, operations, edges)


def compute_cell_distances(edges: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return, for each pair of seeds along the first axis of `edges`, the fraction of edges not shared."""
    flat = edges.reshape(len(edges), -1).astype(float)
    shared, sizes = flat @ flat.T, flat.sum(axis=1)
    return np.asarray(1 - 2 * shared / (sizes[:, None] + sizes))[np.triu_indices(len(edges), 1)]


def measure_cell_agreement(search: SearchedCells, rng: np.random.Generator) -> Agreement:
    """Test whether the seeds of `search` share more edges than chance, by a permutation test with `rng`.

    Under the null hypothesis, each node's sources and each edge's operation are exchangeable.
    """
    edges = search.edges
    if _SKIP in search.operations and not edges[..., search.operations.index(_SKIP)].any():
        # A limit may have forbidden skip connections, and obeying it is not agreement.
        edges = np.delete(edges, search.operations.index(_SKIP), axis=-1)
    counts = np.zeros((_SIMULATION_COUNT, *edges.shape[1:]), np.int64)
    simulations = np.arange(_SIMULATION_COUNT)[:, None]
    for seed, kind, node in np.ndindex(edges.shape[:3]):
        operation_counts = edges[seed, kind, node].sum(axis=1)
        sources = _draw_permutations(rng, _INPUT_COUNT + node)
        for source in np.flatnonzero(operation_counts):
            operations = _draw_permutations(rng, edges.shape[-1])[:, : operation_counts[source]]
            counts[simulations, kind, node, sources[:, [source]], operations] += 1
    return _compare_with_chance(edges.sum(axis=0), counts, len(edges), edges.sum() / len(edges))


def measure_selection_agreement(
    selected: Sequence[str], candidates: Sequence[Sequence[str]], rng: np.random.Generator
) -> Agreement:
    """Test whether seeds select the same candidate more often than uniform draws from their own would.

    Args:
        selected: The name of the candidate that each seed selected.
        candidates: The names of all candidates that each seed trained.
        rng: The generator for the simulation.
    """
    names = list(dict.fromkeys(name for group in (selected, *candidates) for name in group))
    indices = {name: index for index, name in enumerate(names)}
    counts = np.zeros((_SIMULATION_COUNT, len(names)), np.int64)
    for seed_candidates in candidates:
        draws = rng.choice([indices[name] for name in seed_candidates], _SIMULATION_COUNT)
        counts[np.arange(_SIMULATION_COUNT), draws] += 1
    return _compare_with_chance(np.bincount([indices[name] for name in selected]), counts, len(selected), 1)


def measure_agreements(results: Results, searches: Sequence[SearchedCells]) -> list[GroupAgreement]:
    """Test each search in `results` that has enough seeds. P-values are Bonferroni-corrected."""
    rng = np.random.default_rng(0)  # The same results always give the same report.
    groups = [
        GroupAgreement(search.trials, 0, "edges", measure_cell_agreement(search, rng))
        for search in searches
        if len(search.trials) >= MIN_SEED_COUNT and search.trials["control_of"].isna().all()
    ]
    for (*_, channels), seeds in _get_selections(results).groupby(GROUP_COLUMNS, sort=False):
        candidates = [
            [candidate.name for candidate in results.find_search_result(name).candidates]
            for name in seeds["trial"]
        ]
        if len(seeds) >= MIN_SEED_COUNT and all(candidates):
            agreement = measure_selection_agreement(list(seeds["candidate"]), candidates, rng)
            groups.append(GroupAgreement(seeds, channels, "selected networks", agreement))
    return [
        group._replace(
            agreement=group.agreement._replace(p_value=min(1, group.agreement.p_value * len(groups)))
        )
        for group in groups
    ]


def make_agreement_table(groups: Sequence[GroupAgreement]) -> pd.DataFrame:
    """Return one row for each of `groups`."""
    return make_table(
        make_group_columns(dict(trials.iloc[0]) | {"channels": channels})
        | {"Seeds": len(trials), "Compared": subject}
        | {"Shared": Number.from_fraction(observed), "By chance": Number.from_fraction(expected)}
        | {"p": Number(p_value, ".3f")}
        | {"Verdict": "More than chance" if p_value <= SIGNIFICANCE_LEVEL else "No more than chance"}
        for trials, channels, subject, (observed, expected, p_value) in groups
    )


def describe_agreements(groups: Sequence[GroupAgreement]) -> list[str]:
    """Return the verdict on each of `groups` in words."""
    lines = []
    for trials, channels, subject, (observed, expected, p_value) in groups:
        name = format_group_name(trials["method"].iloc[0], trials["variant"].iloc[0], channels)
        verdict = "more than chance" if p_value <= SIGNIFICANCE_LEVEL else "no more than chance explains"
        lines.append(
            f"{name}: the seeds agree {verdict}. Two seeds share {format_percent(observed)}% of their "
            f"{subject}, and random choices {format_percent(expected)}% (p = {p_value:.3f})."
        )
    return lines


def make_cell_table(searches: Sequence[SearchedCells]) -> pd.DataFrame:
    """Return the operation frequencies and pairwise cell distances of `searches`."""
    operations = list(dict.fromkeys(name for search in searches for name in search.operations))
    return make_table(row for search in searches for row in _iterate_cell_rows(search, operations))


def describe_skip_collapse(searches: Sequence[SearchedCells]) -> list[str]:
    """Return sentences that say which seeds of `searches` collapsed to skip connections."""
    lines = []
    for trials, _, operations, edges in searches:
        if trials["control_of"].notna().any() or _SKIP not in operations:
            continue
        name = format_group_name(trials["method"].iloc[0], trials["variant"].iloc[0], 0)
        counts = edges.sum(axis=(2, 3))
        fractions = (counts[..., operations.index(_SKIP)] / counts.sum(axis=-1)).max(axis=1)
        collapsed = trials[fractions > _MAX_SKIP_FRACTION]
        limited = trials[trials.reindex(columns=["skips_removed"])["skips_removed"] > 0]
        if len(collapsed):
            lines.append(
                f"{name}: seed {_join_integers(collapsed['seed'])} collapsed: over a quarter of a cell's "
                "edges are skip connections."
            )
        if len(limited):
            lines.append(
                f"{name}: seed {_join_integers(limited['seed'])} exceeded the limit on skip connections, "
                f"which replaced {_join_integers(limited['skips_removed'])} edges."
            )
        if collapsed.empty and limited.empty:
            lines.append(
                f"{name}: no seed collapsed to skip connections. "
                f"No cell has over {fractions.max():.0%} of them."
            )
    return lines


def make_winner_table(results: Results) -> pd.DataFrame:
    """Return the candidate that each seed selected, for the searches in `results` that train candidates."""
    return make_table(
        make_group_columns(seeds.iloc[0])
        | {"Winner": winner, "Times": len(seeds), "Seeds": _join_integers(seeds["seed"])}
        for (*_, winner), seeds in _get_selections(results).groupby([*GROUP_COLUMNS, "candidate"], sort=False)
    )


def _get_selections(results: Results) -> pd.DataFrame:
    trials = results.compared_trials.reindex(columns=[*GROUP_COLUMNS, "seed", "candidate", "trial"])
    return trials.dropna().drop_duplicates([*GROUP_COLUMNS, "seed"])


def _draw_permutations(rng: np.random.Generator, length: int) -> NDArray[np.intp]:
    return rng.random((_SIMULATION_COUNT, length)).argsort(axis=1)


def _compare_with_chance(
    counts: NDArray[np.int64], simulated_counts: NDArray[np.int64], seed_count: int, choice_count: float
) -> Agreement:
    """Compare the number of equal choices between pairs of seeds, given how many seeds made each choice."""
    matches = (counts * (counts - 1) // 2).sum()
    simulated_matches = (simulated_counts * (simulated_counts - 1) // 2).reshape(_SIMULATION_COUNT, -1).sum(1)
    maximum = comb(seed_count, 2) * choice_count
    p_value = compute_monte_carlo_p_value(int(matches), simulated_matches)
    return Agreement(matches / maximum, simulated_matches.mean() / maximum, p_value)


def _iterate_cell_rows(search: SearchedCells, operations: Sequence[str]) -> Iterator[dict[str, Any]]:
    first = search.trials.iloc[0]
    for kind, edges in zip(search.kinds, search.edges.swapaxes(0, 1), strict=True):
        fractions = dict(zip(search.operations, edges.sum(axis=(0, 1, 2)) / edges.sum(), strict=True))
        distances = pd.Series(compute_cell_distances(edges))
        yield (
            {"Method": first["method"], "Variant": first["variant"], "Cell": kind, "Seeds": len(edges)}
            | {name: Number.from_fraction(fractions.get(name, np.nan)) for name in operations}
            | {"Mean distance": Number.from_fraction(distances.mean())}
            | {"Least distance": Number.from_fraction(distances.min())}
        )


def _join_integers(numbers: pd.Series) -> str:
    return ", ".join(str(int(number)) for number in numbers)
