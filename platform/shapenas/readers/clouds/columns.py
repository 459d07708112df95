"""Finds the coordinate columns of a table by their names."""

import re
from collections.abc import Sequence

import numpy as np

from shapenas.geometry.shape import Floats

_AXIS_PATTERNS = {
    axis: re.compile(
        rf"(?:(?:p|pos|position|points?|vertex|coords?|coordinate)_?)?(?:{names})(?:_?(?:coord|coordinate|pos|position))?"
    )
    for axis, names in {
        "x": "x|(?<=_)0|easting",
        "y": "y|(?<=_)1|northing",
        "z": "z|(?<=_)2|elevation|height",
    }.items()
}
_UNIT_SUFFIX = re.compile(r"_(mm|cm|m|in|inch|ft|um)$")
_SPLAT_COLUMNS = ("opacity", "scale_0")


def find_columns(names: Sequence[str]) -> dict[str, int] | None:
    """Return the index in `names` of x, y, z and any Gaussian splat columns, or None if an axis is missing.

    Raises:
        ValueError: If two names are equally good matches for one axis.
    """
    normalized = [_UNIT_SUFFIX.sub("", "_".join(re.findall(r"[a-z\d]+", name.lower()))) for name in names]
    matches = {
        axis: [index for index, name in enumerate(normalized) if name == axis]
        or [index for index, name in enumerate(normalized) if pattern.fullmatch(name)]
        for axis, pattern in _AXIS_PATTERNS.items()
    }
    if not all(matches.values()):
        return None
    for axis, indices in matches.items():
        if len(indices) > 1:
            raise ValueError(
                f"two of its columns may be {axis}: {names[indices[0]]!r} and {names[indices[1]]!r}"
            )
    splat_columns = {name: normalized.index(name) for name in _SPLAT_COLUMNS if name in normalized}
    return {axis: indices[0] for axis, indices in matches.items()} | splat_columns


def is_row_index(column: Floats) -> bool:
    """Return whether the unnamed `column` numbers its rows, and so holds no coordinate."""
    with np.errstate(all="ignore"):
        return bool((np.diff(column) == 1).all())
