"""Loads settings: reads the study file and the files that settings name, around `resolve_config`."""

import tomllib
from collections.abc import Mapping
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

from shapenas.config.file_settings import (
    get_file_settings,
    hash_setting_file,
    read_architecture_defaults,
    read_model_pose,
)
from shapenas.config.nested_dicts import deep_merge, flatten_dict, normalize_settings, unflatten_dict
from shapenas.config.study_config import AUTO_POSE, DECLARATIONS, StudyConfig, resolve_config
from shapenas.errors import SettingsError
from shapenas.geometry.poses import Pose
from shapenas.plugins import load_plugins
from shapenas.utils.text_encoding import decode_text

_MAX_QUOTED_LINE_LENGTH = 200


class ConfigLoader:
    """Resolves the configs of one study, and reads each file that they name only once."""

    def __init__(self, stored_settings: Mapping[str, Any] | None = None, auto_pose: Pose = "upright") -> None:
        """`stored_settings` and `auto_pose` are passed to `resolve_config`."""
        self._stored_settings = stored_settings
        self._auto_pose = auto_pose
        self._load_plugins = cache(load_plugins)
        self._hash_file = cache(hash_setting_file)
        self._read_defaults = cache(lambda path: read_model_pose(path) | read_architecture_defaults(path))

    def load(self, user_settings: Mapping[str, Any]) -> StudyConfig:
        """Return the config for `user_settings`, with the hashes of the files that it names.

        It first imports the installed plugins and those in the setting `plugins`.
        """
        settings = normalize_settings(user_settings)
        self._load_plugins(_parse_plugin_names(settings.get("plugins", ())))
        if settings.get("architecture"):
            settings = self._add_architecture_defaults(settings)
        config = resolve_config(_make_directories_absolute(settings), self._stored_settings, self._auto_pose)
        paths: dict[str, Any] = {name: attrgetter(name)(config) for name in get_file_settings()}
        return config.with_file_hashes(
            {name: self._hash_file(name, path) for name, path in paths.items() if path}
        )

    def _add_architecture_defaults(self, settings: dict[str, Any]) -> dict[str, Any]:
        defaults = self._read_defaults(str(settings["architecture"]))
        # `methods` only selects among the methods of the architecture's space, so that any study file works.
        requested = settings.get("methods", ())
        requested = requested if isinstance(requested, list | tuple) else [requested]
        method = next((name for name in defaults["methods"] if name in requested), defaults["methods"][0])
        fixed = {"architecture": defaults["architecture"], "methods": [method]}
        if settings.get("pose") == AUTO_POSE and "pose" in defaults:
            fixed["pose"] = defaults["pose"]  # An exported model records its pose.
        return defaults | settings | fixed


def _parse_plugin_names(value: Any) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise SettingsError(f"plugins: give a list of module names, not {value!r}")
    return tuple(names)


def _make_directories_absolute(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with absolute paths for the methods' directories, which workers open."""
    values = flatten_dict(settings)
    directories = {
        name: str(path.absolute())
        for name in get_file_settings().keys() - DECLARATIONS.keys()
        if isinstance(value := values.get(name), str | Path)
        and value
        and (path := Path(value).expanduser()).is_dir()
    }
    return deep_merge(settings, unflatten_dict(directories))


def load_config(path: Path | None, overrides: Mapping[str, Any]) -> StudyConfig:
    """Return the config of the study file `path`, which has no grid, variants or ranges.

    `overrides` has the study file's keys, and overrides it. A value of None counts as absent.
    """
    overrides = normalize_settings(overrides)
    return ConfigLoader().load(deep_merge(read_study_file(path, overrides.get("encoding")), overrides))


def read_study_file(path: Path | None, encoding: str | None = None) -> dict[str, Any]:
    """Return the settings in the TOML file `path`, or no settings if `path` is None.

    `encoding` applies only if the file is neither UTF-8 nor UTF-16 with a byte-order mark.
    """
    try:
        return (
            normalize_settings(tomllib.loads(_decode_study_file(path.read_bytes(), encoding))) if path else {}
        )
    except OSError as error:
        raise SettingsError(f"cannot read the study file {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise SettingsError(
            f"cannot read the study file {path}: {error}. "
            "Save it as UTF-8, or name its encoding, as in --encoding cp1252"
        ) from None
    except tomllib.TOMLDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1][:_MAX_QUOTED_LINE_LENGTH]
        # `repr` reveals invisible characters, such as a non-breaking space.
        raise SettingsError(f"{path} is not valid TOML: {error}: {line!r}") from None


def _decode_study_file(content: bytes, encoding: str | None) -> str:
    try:
        return decode_text(content)  # First, because `encoding` is usually meant for a label table.
    except UnicodeError:
        if encoding is None:
            raise
        return decode_text(content, resolve_config({"encoding": encoding}).encoding)
