"""`model.json`: a model's classes, its preprocessing settings and the hashes of its other files."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from shapenas.data.cache.row_cache import get_input_version
from shapenas.data.discovery.listing import SourceType
from shapenas.data.representations import ViewEncoder, VoxelEncoder, with_pose
from shapenas.errors import ModelError, SettingsError
from shapenas.geometry.poses import Pose
from shapenas.readers.registry import Up
from shapenas_trainables.storage.files import ARCHITECTURE_FILENAME, SAFETENSORS_FILENAME

MODEL_FORMAT = 3
METADATA_FILENAME = "model.json"
ONNX_FILENAME = "model.onnx"
FINGERPRINTS_FILENAME = "seen.txt"
REFERENCE_FILENAME = "reference.safetensors"
MLFLOW_FILENAME = "MLmodel"
# Holds the files of a committed export until they have replaced those of the model's directory.
PENDING_DIRECTORY_NAME = ".pending"
_REQUIRED_FILENAMES = {ARCHITECTURE_FILENAME, SAFETENSORS_FILENAME, FINGERPRINTS_FILENAME}


class _FrozenModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DistanceThresholds(_FrozenModel):
    """Limits on the distance from a shape's descriptor to that of the nearest training shape.

    Attributes:
        skip_search: Up to this distance, the file's own orientation is accepted without a search.
        stop_search: Up to this distance, the orientation search tries no further frame.
        rejection: Above this distance, the shape is unknown.
    """

    skip_search: float = Field(gt=0)
    stop_search: float = Field(gt=0)
    rejection: float = Field(gt=0)


class SizeBandwidths(_FrozenModel):
    """The standard deviations of the Gaussian kernels of a model that uses size.

    Attributes:
        distance: Over the distance between descriptors.
        log_size: Over the natural logarithm of size.
    """

    distance: float = Field(gt=0)
    log_size: float = Field(gt=0)


class ModelMetadata(_FrozenModel):
    """The content of `model.json`.

    Attributes:
        format: The model format's version.
        study: The name of the study that trained the model.
        trial: The name of the trial that trained the model.
        data_fingerprint: The hash of the study's data set.
        classes: The class names, in the order of the network's outputs.
        source: Whether the training files were meshes, prerendered views or voxel grids.
        views: The renderer's settings, or None if the network reads voxels.
        voxels: The voxelizer's settings, or None if the network reads views.
        pose: Whether shapes are encoded upright or on their principal axes.
        up: The upright axis of the training files.
        input_version: The version of the readers, and of the renderer or voxelizer.
        temperature: The calibration temperature. None for a trial of a study format below 5.
        scores: The trial's validation, test and cost metrics.
        leaks: Whether training copies of test shapes were dropped or kept. If kept, test scores may be high.
        leaked_test_count: The number of test shapes with a copy in training, or None if it is not known.
        thresholds: None if the model has no reference set. It then never rotates or rejects a shape.
        size_bandwidths: None unless the model uses size.
        sha256: The hash of each other file of the model, by filename.
    """

    format: int = MODEL_FORMAT
    study: str
    trial: str
    data_fingerprint: str
    classes: list[str]
    source: SourceType
    views: ViewEncoder | None = None
    voxels: VoxelEncoder | None = None
    pose: Pose
    up: Up
    input_version: str
    temperature: float | None = Field(gt=0)
    scores: dict[str, int | float]
    leaks: Literal["drop", "keep"]
    leaked_test_count: int | None
    thresholds: DistanceThresholds | None = None
    size_bandwidths: SizeBandwidths | None = None
    sha256: dict[str, str] = {}

    @model_validator(mode="after")
    def _check_single_representation(self) -> Self:
        if (self.views is None) == (self.voxels is None):
            raise ValueError(
                f"exactly one of views and voxels must be set; got views={self.views}, voxels={self.voxels}"
            )
        return self

    @property
    def representation(self) -> ViewEncoder | VoxelEncoder:
        """The encoder that converts a shape to the network's input."""
        return with_pose(self.views or self.voxels or VoxelEncoder(), self.pose)

    @property
    def samples_per_shape(self) -> int:
        """The number of forward passes for one shape: one for each voxel grid, or one for all views."""
        return self.voxels.rotations if self.voxels else 1

    @property
    def can_reorient(self) -> bool:
        """Whether the model searches for a shape's orientation: it needs a reference set of meshes."""
        return self.thresholds is not None and self.source == "shapes"

    def check_source(self, source: SourceType) -> None:
        """Raise `SettingsError` unless the model accepts files of the kind `source`.

        Views or voxels made by another program differ from ours, and would get confident wrong labels.
        """
        if source != self.source and (source == "views" or self.source != "shapes"):
            expected = "meshes" if self.source == "shapes" else f"prepared {self.source}"
            raise SettingsError(f"the model was trained on {expected}, and takes only those; got {source}")

    def check_input_version(self) -> None:
        """Raise `ModelError` if this release encodes shapes differently from the one that trained it."""
        if self.input_version != (current_version := get_input_version(self.representation)):
            raise ModelError(
                f"{self.trial} was trained on {self.representation.name} of version {self.input_version}, "
                f"but this release makes version {current_version}"
            )


def serialize_model(metadata: ModelMetadata, files: dict[str, bytes]) -> dict[str, bytes]:
    """Return `files` and `model.json`, which holds `metadata` and the hashes of `files`."""
    hashes = {filename: _compute_sha256(content) for filename, content in files.items()}
    fields = metadata.model_dump(mode="json") | {"sha256": hashes}
    document = json.dumps(fields | {"checksum": _compute_checksum(fields)}, indent=1)
    return files | {METADATA_FILENAME: document.encode()}


def is_model_directory(directory: Path) -> bool:
    """Return whether `directory` holds an exported model, even a damaged one."""
    return any(
        (directory / name).exists() for name in (METADATA_FILENAME, ONNX_FILENAME, PENDING_DIRECTORY_NAME)
    )


def read_model(model_directory: Path) -> tuple[ModelMetadata, dict[str, bytes]]:
    """Return the metadata in `model_directory`, and the content of each file that it lists.

    Raises:
        ModelError: If a file is missing or modified, or the format is newer than `MODEL_FORMAT`.
    """

    def make_corruption_error(cause: str) -> ModelError:
        return ModelError(f"the model in {model_directory} is damaged: {cause}. Copy or export it again")

    def read_file(filename: str) -> bytes:
        with suppress(FileNotFoundError):
            return (model_directory / PENDING_DIRECTORY_NAME / filename).read_bytes()
        return (model_directory / filename).read_bytes()

    try:
        fields = dict(json.loads(read_file(METADATA_FILENAME)))
        if isinstance(stored_format := fields.get("format"), int) and stored_format > MODEL_FORMAT:
            raise ModelError(
                f"{model_directory} has model format {stored_format}; "
                f"this release reads formats up to {MODEL_FORMAT}, so upgrade it"
            )
        if fields.pop("checksum", None) != _compute_checksum(fields):
            raise make_corruption_error(f"{METADATA_FILENAME} has changed since it was written")
        metadata = ModelMetadata.model_validate(_upgrade_fields(fields))
        expected_filenames = _REQUIRED_FILENAMES | ({REFERENCE_FILENAME} if metadata.thresholds else set())
        if metadata.sha256.keys() - {ONNX_FILENAME} != expected_filenames:
            raise make_corruption_error(f"{METADATA_FILENAME} lists the wrong files")
        files = {filename: read_file(filename) for filename in metadata.sha256}
    except FileNotFoundError as error:
        raise make_corruption_error(f"{Path(error.filename).name} is missing") from None
    except ValueError, TypeError, KeyError, RecursionError:
        raise make_corruption_error(f"{METADATA_FILENAME} cannot be read") from None
    for filename, content in files.items():
        if _compute_sha256(content) != metadata.sha256[filename]:
            raise make_corruption_error(f"{filename} has changed since it was written")
    return metadata, files


def _upgrade_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the `fields` of a `model.json` of any format in the current one.

    Format 1 differs from 2 only in `seen.txt`, which has hashes and no moment invariants.
    """
    if fields["format"] < 3:
        # The latency was torch's for one sample, which is not comparable with ONNX Runtime's for one shape.
        scores = dict(fields["scores"])
        if "latency_seconds" in scores:
            scores["torch_sample_latency_seconds"] = scores.pop("latency_seconds")
        fields = fields | {"scores": scores, "leaks": "keep", "leaked_test_count": None}
    return fields | {"format": MODEL_FORMAT}


def _compute_checksum(fields: dict[str, Any]) -> str:
    """Hash `fields`: an edit of the classes or the preprocessing would give wrong labels with no error."""
    return _compute_sha256(json.dumps(fields, sort_keys=True).encode())[:16]


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
