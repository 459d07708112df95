"""The validated settings of a study, and the pure function that resolves them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, create_model, field_validator
from pydantic_core import to_json

from shapenas.config.nested_dicts import (
    deep_merge,
    flatten_dict,
    normalize_settings,
    to_json_value,
    unflatten_dict,
)
from shapenas.config.presets import DEFAULT_PRESET, PRESETS, get_preset_values
from shapenas.config.ranges import TuningConfig
from shapenas.config.validation_errors import convert_validation_error
from shapenas.data.representations import InputRepresentation, ViewEncoder, VoxelEncoder, with_pose
from shapenas.data.split_config import (
    DuplicateCriterion,
    LeakPolicy,
    ShrecVersion,
    SplitConfig,
    SplitVersion,
    UpSetting,
)
from shapenas.errors import SettingsError
from shapenas.geometry.poses import Pose
from shapenas.readers.registry import normalize_axis_name
from shapenas.utils.text_encoding import check_encoding_name
from shapenas_trainables.methods.registry import METHODS
from shapenas_trainables.methods.spec import MethodSettings
from shapenas_trainables.storage.files import ARCHITECTURE_FILENAME, WEIGHTS_FILENAME
from shapenas_trainables.training_config import TrainingConfig

MAX_SEED = 2**32 - 1
MIN_CHANNELS = 4
MAX_CHANNELS = 1024
MAX_RETRAININGS = 100
AUTO_POSE = "auto"
# Keys that accompany the settings: in a study file, and in calls of the Python API.
PLAN_TABLES = ("grid", "variants", "ranges")
API_PARAMETERS = ("data", "out", "address", "study", "images", "to")

# A trial's stages, in order. A setting that affects one can change the scores for a given seed and width.
RESULT_STAGES = ("data", "search", "derivation", "training")
Stage = Literal["data", "search", "derivation", "training", "trials", "pretraining", "runtime"]


@dataclass(frozen=True)
class Affects:
    """Declares what a field of `StudyConfig` affects. Every field has one.

    Attributes:
        stage: The first of `RESULT_STAGES` that may read it; or "trials" if it selects which trials run,
            "pretraining" if only `pretrain` reads it, and "runtime" if it selects how and where they run.
        is_input: Whether it configures an input representation, and so only the methods with that input.
        is_budget: Whether it limits the cost of a network.
        is_local: Whether it describes the user's infrastructure, and so stays out of published commands.
        directory_file: For a setting that names a file, the file that is read if the value is a directory.
    """

    stage: Stage
    is_input: bool = False
    is_budget: bool = False
    is_local: bool = False
    directory_file: str | None = None


_DATA = Affects("data")
_INPUT = Affects("data", is_input=True)
_BUDGET = Affects("search", is_budget=True)
_TRIALS = Affects("trials")
_RUNTIME = Affects("runtime")
_LOCAL = Affects("runtime", is_local=True)

_Seed = Annotated[int, Field(ge=0, le=MAX_SEED)]
_ChannelCount = Annotated[int, Field(ge=MIN_CHANNELS, le=MAX_CHANNELS)]
_Subset = tuple[Annotated[int, Field(ge=2)], Annotated[int, Field(ge=1)]]


class StudyConfig(BaseModel):
    """The settings of a study. `resolve_config` adds a field for each method's table.

    docs/reference/settings.md describes each field.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    preset: Annotated[str, _TRIALS]
    methods: Annotated[tuple[str, ...], _TRIALS]
    seeds: Annotated[tuple[_Seed, ...], _TRIALS]
    channels: Annotated[tuple[_ChannelCount, ...], _TRIALS]
    validation_fraction: Annotated[float, _DATA] = Field(0.1, gt=0, le=0.5)
    test_fraction: Annotated[float, _DATA] = Field(0.2, gt=0, le=0.5)
    split_seed: Annotated[int, _DATA] = Field(0, ge=0)
    duplicates: Annotated[DuplicateCriterion, _DATA] = "geometry"
    leaks: Annotated[LeakPolicy, _DATA] = "drop"
    split_version: Annotated[SplitVersion, _DATA] = 2
    encoding: Annotated[str | None, _RUNTIME] = None
    up: Annotated[UpSetting, _DATA] = "auto"
    subset: Annotated[_Subset | None, _DATA] = None
    pose: Annotated[Pose, _DATA]
    max_parameters: Annotated[int | None, _BUDGET] = Field(None, ge=1)
    max_macs: Annotated[int | None, _BUDGET] = Field(None, ge=1)
    shrec: Annotated[ShrecVersion | None, _DATA] = None
    architecture: Annotated[str | None, Affects("search", directory_file=ARCHITECTURE_FILENAME)] = None
    pretrained: Annotated[str | None, Affects("training", directory_file=WEIGHTS_FILENAME)] = None
    controls: Annotated[bool, _TRIALS] = False
    retrainings: Annotated[int, _TRIALS] = Field(1, ge=1, le=MAX_RETRAININGS)
    cpus_per_trial: Annotated[float | None, _RUNTIME] = Field(None, ge=0.01)
    gpus_per_trial: Annotated[float | None, _RUNTIME] = Field(None, ge=0)
    workers_per_search: Annotated[int, _RUNTIME] = Field(1, ge=1, le=64)
    wait_for_nodes: Annotated[bool | None, _LOCAL] = None
    retries: Annotated[int, _RUNTIME] = Field(1, ge=0, le=10)
    deterministic: Annotated[bool, _RUNTIME] = True
    plugins: Annotated[tuple[str, ...], _RUNTIME] = ()
    optuna_url: Annotated[str | None, _LOCAL] = Field(None, repr=False)
    mlflow_url: Annotated[str | None, _LOCAL] = Field(None, repr=False)
    storage: Annotated[str | None, _LOCAL] = None
    tuning: Annotated[TuningConfig, _TRIALS] = TuningConfig()
    views: Annotated[ViewEncoder, _INPUT]
    voxels: Annotated[VoxelEncoder, _INPUT] = VoxelEncoder()
    pretraining: Annotated[TrainingConfig, Affects("pretraining")]

    _file_hashes: dict[str, str] = PrivateAttr(default_factory=dict)
    _is_pose_automatic: bool = PrivateAttr(False)

    @field_validator("methods", "seeds", "channels")
    @classmethod
    def _check_distinct_values(cls, values: tuple[Any, ...]) -> tuple[Any, ...]:
        if not values:
            raise ValueError("give at least one value")
        if len(set(values)) < len(values):
            raise ValueError("give each value once")
        return values

    @field_validator("methods")
    @classmethod
    def _check_method_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if not set(names) <= set(METHODS):
            raise ValueError(f"choose from {', '.join(METHODS)}")
        return names

    @field_validator("subset", mode="before")
    @classmethod
    def _parse_subset(cls, counts: Any) -> Any:
        if counts is False:  # TOML has no null, and a study file may need to clear the preset's subset.
            return None
        if counts is not None and not (isinstance(counts, list | tuple) and len(counts) == 2):
            raise ValueError("give two counts, of training and of test files, such as 80, 20")
        return counts and tuple(counts)

    @field_validator("up", mode="before")
    @classmethod
    def _normalize_up_axis(cls, axis: Any) -> Any:
        return normalize_axis_name(axis) if isinstance(axis, str) else axis

    @field_validator("pose", mode="before")
    @classmethod
    def _check_pose(cls, pose: Any) -> Any:
        if pose not in get_args(Pose):  # `resolve_config` has replaced "auto".
            raise ValueError(f"choose from {', '.join((AUTO_POSE, *get_args(Pose)))}")
        return pose

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        if encoding is not None:
            check_encoding_name(encoding)
        return encoding

    @field_validator("gpus_per_trial")
    @classmethod
    def _check_gpu_count(cls, gpu_count: float | None) -> float | None:
        if gpu_count and gpu_count > 1:
            raise ValueError("a trial trains on one GPU at most")
        return gpu_count

    @property
    def is_pose_automatic(self) -> bool:
        """Whether the setting was "auto", so that `pose` is the `auto_pose` given to `resolve_config`."""
        return self._is_pose_automatic

    @property
    def split_config(self) -> SplitConfig:
        """The settings that determine the splits."""
        return SplitConfig.from_settings(vars(self))

    @property
    def representations(self) -> list[InputRepresentation]:
        """The distinct input representations of `methods`."""
        return list(dict.fromkeys(map(self.get_representation, self.methods)))

    def get_method_settings(self, method: str) -> MethodSettings:
        """Return the table of `method`, as the method's own dataclass."""
        settings: MethodSettings = getattr(self, method)
        return settings

    def get_representation(self, method: str) -> InputRepresentation:
        """Return the input representation of `method`, in this study's pose."""
        return with_pose(getattr(self, METHODS[method].input), self.pose)

    def get_result_settings(self, *methods: str) -> dict[str, Any]:
        """Return, by dotted name, the settings that determine the scores of `methods` for a seed and width.

        A file that `with_file_hashes` covers is represented by its hash.
        """
        values = flatten_dict(self.model_dump(mode="json", include=get_result_keys(*methods)))
        return {name: self._file_hashes.get(name, value) for name, value in values.items()}

    def with_file_hashes(self, file_hashes: Mapping[str, str]) -> Self:
        """Return a copy that has `file_hashes`, the content hash of each file setting by dotted name."""
        config = self.model_copy()
        config._file_hashes = dict(file_hashes)
        return config


# What each setting outside the methods' tables affects. A field without a declaration fails here.
DECLARATIONS: dict[str, Affects] = {
    name: next(item for item in field.metadata if isinstance(item, Affects))
    for name, field in StudyConfig.model_fields.items()
}


def get_affected_stage(name: str, method: str) -> str:
    """Return the `Stage` that the setting with the dotted `name` affects in the trials of `method`."""
    key, _, nested_name = name.partition(".")
    if key == method:
        return METHODS[method].get_affected_stage(nested_name)
    if DECLARATIONS[key].is_budget and METHODS[method].shares_search_across_widths:
        return "derivation"  # Such a method meets a budget by narrowing the derived network.
    return DECLARATIONS[key].stage


def get_result_keys(*methods: str) -> set[str]:
    """Return the top-level settings and tables that determine the scores of `methods`.

    An unregistered method, from a stored study whose plugin is not imported, may read any input.
    """
    shared_keys = {
        name
        for name, affects in DECLARATIONS.items()
        if affects.stage in RESULT_STAGES and not affects.is_input
    }
    input_keys = {name for name, affects in DECLARATIONS.items() if affects.is_input}
    if all(method in METHODS for method in methods):
        input_keys = {METHODS[method].input for method in methods}
    return shared_keys | input_keys | set(methods)


def resolve_config(
    user_settings: Mapping[str, Any],
    stored_settings: Mapping[str, Any] | None = None,
    auto_pose: Pose = "upright",
) -> StudyConfig:
    """Apply settings over their preset, and validate them. It reads no file.

    Args:
        user_settings: Settings by study-file name, nested or dotted. A top-level None counts as absent.
        stored_settings: Values by dotted name that replace the preset's, from a study that was started
            under an older version of the presets.
        auto_pose: The pose that `pose = "auto"` resolves to.

    Raises:
        SettingsError: If a setting is unknown or invalid.
    """
    settings = normalize_settings(user_settings)
    preset = settings.setdefault("preset", DEFAULT_PRESET)
    if not isinstance(preset, str) or preset not in PRESETS:
        raise SettingsError(f"preset: {preset!r} is unknown; choose from {', '.join(PRESETS)}")
    for name in ("methods", "seeds", "channels", "plugins"):
        if isinstance(settings.get(name), str | int):
            settings[name] = [settings[name]]
    settings = deep_merge(unflatten_dict(stored_settings or {}), settings)
    is_pose_automatic = settings.setdefault("pose", PRESETS[preset].get("pose", AUTO_POSE)) == AUTO_POSE
    if is_pose_automatic:
        settings["pose"] = auto_pose
    values = deep_merge(get_preset_values(preset, settings), settings)
    model = _create_config_model(
        tuple((name, type(method.presets[DEFAULT_PRESET])) for name, method in METHODS.items())
    )
    try:
        # In JSON, strict mode accepts a list for a tuple, but still rejects "3" or true for an integer.
        config = model.model_validate_json(to_json(values, fallback=to_json_value))
    except ValidationError as error:
        raise convert_validation_error(error, model) from None
    config._is_pose_automatic = is_pose_automatic
    return config


@cache
def _create_config_model(method_tables: tuple[tuple[str, Any], ...]) -> type[StudyConfig]:
    """Return `StudyConfig` with a field for each (method name, settings class) in `method_tables`."""
    for name, _ in method_tables:
        if name in (*DECLARATIONS, *PLAN_TABLES, *API_PARAMETERS) or hasattr(StudyConfig, name):
            raise SettingsError(f"a method cannot be named {name!r}: the name is reserved")
    return create_model("StudyConfig", __base__=StudyConfig, **dict(method_tables))
