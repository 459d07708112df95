"""The description of a search method or a baseline."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

from shapenas_trainables.training_config import TrainingConfig

if TYPE_CHECKING:
    from torch import Tensor

    from shapenas_spaces.architecture import Architecture
    from shapenas_spaces.cost import Cost
    from shapenas_trainables.data.cached_dataset import CachedDataset
    from shapenas_trainables.methods.base import Search, SearchContext, SearchResult
    from shapenas_trainables.training.losses import LossTerm

AffectedStage = Literal["search", "derivation", "training"]


def lazy_callable(qualified_name: str) -> Callable[..., Any]:
    """Return a proxy that imports the callable `qualified_name` (`module:name`) when it is called."""
    return partial(_import_and_call, qualified_name)


def _import_and_call(qualified_name: str, *arguments: Any) -> Any:
    return resolve_name(qualified_name)(*arguments)


class MethodSettings(Protocol):
    """A frozen dataclass with a method's settings.

    A field's metadata may hold pydantic's bounds, such as `ge`, and `affects`: the first stage that reads
    the field. The default stage is "search", and "training" for `retrain`. A field that may name a
    directory has `directory_file`: the name of the file that is read there.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def retrain(self) -> TrainingConfig:
        """The settings for training the final architecture."""


class Control(NamedTuple):
    """An unsearched network that shows whether a search improved the score.

    Attributes:
        name: The method name of its trials.
        plan: Maps the settings, the context and the searched architecture to the architecture that is
            trained from scratch, and its training settings.
    """

    name: str
    plan: Callable[[Any, "SearchContext", Any], tuple["Architecture", TrainingConfig]]


@dataclass(frozen=True, kw_only=True)
class Method:
    """A search method or a baseline. Every callable but `loss` takes the method's settings first.

    The built-in methods use `lazy_callable`, so that validating settings does not import torch.

    Attributes:
        name: The name in `--method`, and of the method's table in a study file.
        input: The network input: "views" or "voxels".
        presets: The settings under each of the presets smoke, quick, full and paper.
        finetuning_presets: Replaces entries of `presets` when training starts from `pretrained` weights.
        search: Creates the search from a `SearchContext`.
        make_architecture: Creates a baseline's architecture from a `SearchContext`, in place of `search`.
        loss: Maps the final architecture to the loss terms that train it.
        derive_result: Maps a stored search result to the result under these settings. It reads the
            fields that affect "derivation".
        make_initial_weights: Maps a `SearchContext` and an architecture to weights that replace random ones.
        check_settings: Raises ValueError, before any trial, if the settings cannot work on a data set.
        compute_min_cost: Returns the smallest budget that the method can meet on a data set. A method
            without it refuses budgets.
        compute_backtracks: Maps a finished search's candidates to each round's best leaves and kept nodes.
        control: The control that `--controls` adds.
        shares_search_across_widths: Whether one search per seed serves every width and budget, through
            `Architecture.with_channels`.
        has_fixed_width: Whether the method ignores `channels`.
        supports_parallel_jobs: Whether the search uses `SearchContext.run_jobs`.
        preset_channels: The widths under presets where they differ from the study's.
        space: The search space whose architectures `shapenas train` trains with this method.
        retraining_only_keys: The fields that the search file names of study formats 1 to 6 ignore.
    """

    name: str
    input: str
    presets: Mapping[str, MethodSettings]
    finetuning_presets: Mapping[str, MethodSettings] = field(default_factory=dict)
    search: Callable[[Any, "SearchContext"], "Search"] | None = None
    make_architecture: Callable[[Any, "SearchContext"], "Architecture"] | None = None
    loss: Callable[[Any], list["LossTerm"]] = field(
        default=lazy_callable("shapenas_trainables.training.losses:build_classification_loss")
    )
    derive_result: Callable[[Any, "SearchResult"], "SearchResult"] | None = None
    make_initial_weights: Callable[[Any, "SearchContext", Any], dict[str, "Tensor"]] | None = None
    check_settings: Callable[[Any, "CachedDataset"], None] | None = None
    compute_min_cost: Callable[[Any, "CachedDataset"], "Cost"] | None = None
    compute_backtracks: Callable[[Any, Any], list[tuple[str, str]]] | None = None
    control: Control | None = None
    shares_search_across_widths: bool = False
    has_fixed_width: bool = False
    supports_parallel_jobs: bool = False
    preset_channels: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    space: str | None = None
    retraining_only_keys: tuple[str, ...] = ("retrain",)

    def __post_init__(self) -> None:
        if (self.search is None) == (self.make_architecture is None):
            raise ValueError(
                f"method {self.name!r} must have exactly one of search and make_architecture; "
                f"got search={self.search!r}, make_architecture={self.make_architecture!r}"
            )

    @property
    def is_baseline(self) -> bool:
        """Whether the method has no search."""
        return self.search is None

    def get_affected_stage(self, dotted_name: str) -> AffectedStage:
        """Return the first stage that reads the setting `dotted_name` of this method's table."""
        field_name = dotted_name.partition(".")[0]
        settings = next(iter(self.presets.values()))
        stages = {field.name: field.metadata.get("affects") for field in fields(settings)}
        return stages.get(field_name) or ("training" if field_name == "retrain" else "search")
