"""The settings that name files: an architecture to train, and initial weights."""

import hashlib
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shapenas.config.presets import DEFAULT_PRESET
from shapenas.config.study_config import DECLARATIONS, MIN_CHANNELS
from shapenas.errors import SettingsError
from shapenas.model_metadata import METADATA_FILENAME, read_model
from shapenas_trainables.methods.registry import METHODS

if TYPE_CHECKING:
    from shapenas_spaces.architecture import Architecture


def get_file_settings() -> dict[str, str]:
    """Return, for each setting that can name a directory, the file that is read from it, by dotted name."""
    study_settings = {name: affects.directory_file for name, affects in DECLARATIONS.items()}
    method_settings = {
        f"{name}.{field.name}": field.metadata.get("directory_file")
        for name, method in METHODS.items()
        for field in fields(method.presets[DEFAULT_PRESET])
    }
    return {name: filename for name, filename in (study_settings | method_settings).items() if filename}


def resolve_setting_path(name: str, value: str | Path) -> Path:
    """Return the absolute file path for `value`, a file or directory given as the setting `name`."""
    path = Path(value).expanduser().absolute()
    return path / get_file_settings()[name] if path.is_dir() else path


def hash_setting_file(name: str, value: str) -> str:
    """Return the content hash of the file that `value` gives for the setting `name`.

    A study stores the hash instead of the path, because files move and reports are published.
    """
    path = resolve_setting_path(name, value)
    if name not in DECLARATIONS and not Path(value).is_dir():
        return value  # A method's setting may instead name a Hugging Face repository.
    try:
        with path.open("rb") as file:
            return f"sha256-{hashlib.file_digest(file, 'sha256').hexdigest()[:12]}"
    except OSError as error:
        raise SettingsError(f"{name}: cannot read {path}: {error.strerror}") from None


def read_architecture(value: str | Path) -> Architecture:
    """Read and validate the architecture in `value`, an `architecture.json` or its directory."""
    from shapenas_spaces import load_architecture
    from shapenas_spaces.cost import measure_cost

    path = resolve_setting_path("architecture", value)
    try:
        architecture = load_architecture(path.read_text(encoding="utf-8-sig"))
        measure_cost(architecture)  # Builds the network, which fails if an edit made it inconsistent.
    except OSError as error:
        raise SettingsError(f"architecture: cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, RuntimeError, LookupError, ArithmeticError) as error:
        raise SettingsError(f"architecture: {path} is not a usable architecture.json: {error}") from None
    return architecture


def read_architecture_defaults(value: str) -> dict[str, Any]:
    """Return the settings that train the architecture in `value` once, at its own width.

    `methods` lists every method that can train it, the built-in one first.
    """
    architecture = read_architecture(value)
    methods = [name for name, method in METHODS.items() if method.space == architecture.space]
    if not methods:
        raise SettingsError(f"architecture: no method trains the space {architecture.space!r} of {value}")
    channels = max(architecture.width or 0, MIN_CHANNELS)
    return {"architecture": value, "methods": methods, "seeds": [0], "channels": [channels]}


def read_model_pose(value: str) -> dict[str, Any]:
    """Return the `pose` and `up` of the exported model in `value`. A bare architecture has neither."""
    model_directory = Path(value).expanduser()
    if not (model_directory / METADATA_FILENAME).exists():
        return {}
    metadata, _ = read_model(model_directory)
    return {"pose": metadata.pose, "up": metadata.up}


def check_pretrained(value: str, architecture: Architecture) -> None:
    """Raise SettingsError unless the weights in `value` were trained in `architecture`.

    Their classes and view count may differ.
    """
    import torch

    from shapenas_trainables.storage.pretrained_weights import load_backbone_weights

    path = resolve_setting_path("pretrained", value)
    source = read_architecture(path.parent)
    if source.space == architecture.space and source.width != architecture.width:
        raise SettingsError(f"pretrained: {path} has {source.width} channels, not {architecture.width}")
    if source.adapt_to_dataset(architecture.classes, architecture.input_shape) != architecture:
        raise SettingsError(f"pretrained: {path} belongs to another architecture")
    with torch.device("meta"):
        expected = architecture.build().state_dict()
    try:
        weights = load_backbone_weights(path.read_bytes())
    except Exception as error:  # torch.load has no specific exception for a corrupt file.
        raise SettingsError(f"pretrained: {path} is damaged") from error
    if any(name not in expected or expected[name].shape != tensor.shape for name, tensor in weights.items()):
        raise SettingsError(
            f"pretrained: {path} does not fit; it was trained with views.size = {source.input_shape[-1]}"
        )
