"""Converts pydantic's errors to messages that use the names of a study file."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from shapenas.errors import SettingsError


class InvalidSettingsError(SettingsError):
    """Settings failed validation.

    Attributes:
        setting_names: The dotted names of the invalid settings, or of their tables.
    """

    def __init__(self, message: str, setting_names: Collection[str] = ()) -> None:
        super().__init__(message)
        self.setting_names = frozenset(setting_names)


def convert_validation_error(error: ValidationError, model: type[BaseModel]) -> InvalidSettingsError:
    """Return an error with a line for each problem in `error`, which validation against `model` raised."""
    # pydantic adds a location for each member of a union, such as "tuple[float, float]".
    names = [
        ".".join(part for part in details["loc"] if isinstance(part, str) and "[" not in part)
        for details in error.errors()
    ]
    lines = (
        f"{name}: {_describe_problem(name, details, model)}"
        for name, details in zip(names, error.errors(), strict=True)
    )
    return InvalidSettingsError("\n".join(dict.fromkeys(lines)), names)


def _describe_problem(name: str, details: Mapping[str, Any], model: type[BaseModel]) -> str:
    if details["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        suggestions = _suggest_names(name, model)
        return "unknown setting" + (f"; did you mean {' or '.join(suggestions)}?" if suggestions else "")
    message: str = details["msg"].removeprefix("Value error, ")
    return message if isinstance(details["input"], Mapping) else f"{message}, not {details['input']!r}"


def _suggest_names(name: str, model: type[BaseModel]) -> list[str]:
    """Return the settings that end in the unknown `name`, or else the most similar one."""
    known_names = [
        known for key, field in model.model_fields.items() for known in _iterate_names(key, field.annotation)
    ]
    if suffix_matches := [known for known in known_names if known.endswith(f".{name}")]:
        return suffix_matches
    leaf_matches = [known for known in known_names if known.rpartition(".")[2] == name.rpartition(".")[2]]
    return difflib.get_close_matches(
        name, leaf_matches or known_names, n=1, cutoff=0 if leaf_matches else 0.6
    )


def _iterate_names(name: str, annotation: Any) -> Iterator[str]:
    yield name
    for field in fields(annotation) if is_dataclass(annotation) else ():
        yield from _iterate_names(f"{name}.{field.name}", field.type)
