"""The study-level values of each preset. Each method supplies the values of its own table."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from shapenas.config.nested_dicts import deep_merge, flatten_dict, unflatten_dict
from shapenas_trainables.methods.registry import METHODS, SEARCH_METHOD_NAMES
from shapenas_trainables.training_presets import IMAGE_PRESETS

DEFAULT_PRESET = "quick"
PRESETS_VERSION = 6  # Increment it when a preset changes, here or in a method.
_SPHERE_CAMERA_COUNT = 20
_SU2015_ROLL_COUNT = 4

PRESETS: dict[str, dict[str, Any]] = {
    "smoke": {"seeds": [0], "channels": [8], "views": {"size": 32}},
    "quick": {"seeds": [0, 1, 2], "channels": [16], "views": {"size": 64}},
    "full": {"seeds": [0, 1, 2, 3, 4], "channels": [24, 36], "views": {"size": 224}, "controls": True},
    "paper": {
        "seeds": [0, 1, 2, 3, 4],
        "channels": [24, 36],
        # The published scores were measured on the data as it is distributed.
        "subset": [80, 20],
        "leaks": "keep",
        "pose": "upright",
        "views": {"size": 224, "protocol": "su2018"},
        "voxels": {"protocol": "shapenets"},
    },
}


def get_preset_values(preset: str, user_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested settings of `preset`, including the defaults that depend on `user_settings`."""
    values = {"methods": SEARCH_METHOD_NAMES, "pretraining": asdict(IMAGE_PRESETS[preset]), **PRESETS[preset]}
    for name, method in METHODS.items():
        finetuning_presets = method.finetuning_presets if user_settings.get("pretrained") else {}
        values[name] = asdict(finetuning_presets.get(preset, method.presets[preset]))
    return deep_merge(values, unflatten_dict(_get_dependent_defaults(preset, flatten_dict(user_settings))))


def _get_dependent_defaults(preset: str, user_settings: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    if user_settings.get("pose") == "any":
        roll_count = _SU2015_ROLL_COUNT if user_settings.get("views.protocol") == "su2015" else 1
        defaults["views.count"] = _SPHERE_CAMERA_COUNT * roll_count
    match user_settings.get("methods"):
        case [str(name)] if name in METHODS and preset in METHODS[name].preset_channels:
            defaults["channels"] = METHODS[name].preset_channels[preset]
    return defaults
