"""Conversion between nested tables of settings and dictionaries with dotted names."""

import json
from collections.abc import Mapping
from functools import reduce
from typing import Any


def unflatten_dict(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `flat`, such as `{"a.b": 1}`, to nested tables, such as `{"a": {"b": 1}}`."""
    layers = (
        reduce(lambda inner, key: {key: inner}, name.split(".")[::-1], value) for name, value in flat.items()
    )
    return deep_merge(*layers)


def flatten_dict(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of the nested `table` by dotted name, with `prefix` before each name."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        name = f"{prefix}{key}"
        flat |= flatten_dict(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def deep_merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested tables into a new one. Each of `layers` overrides those before it."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            are_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = deep_merge(merged[key], value) if are_tables else value
    return merged


def normalize_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` as nested tables. A top-level key may be dotted, and None counts as absent."""
    return unflatten_dict({name: value for name, value in settings.items() if value is not None})


def to_json_value(value: Any) -> Any:
    """Convert a `value` that JSON lacks, such as a range or a NumPy array, to one that it has."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, range) else repr(value)


def format_value(value: Any) -> str:
    """Return `value` itself if it is a string, and otherwise its compact JSON."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
