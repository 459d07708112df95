"""Numba decorators, types and helpers shared by the geometry and reader kernels."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np

from shapenas.geometry.shape import Floats
from shapenas_spaces.kernel_cache import enable_cache

# numpy's error model drops the checks for division by zero, which prevent vectorization.
inlined = numba.njit(error_model="numpy", forceinline=True)  # For helpers called by kernels.

# An unsigned index drops numba's check for negative indices, which also prevents vectorization.
unsigned = numba.uintp

Vector = tuple[float, float, float]  # Tuples stay in registers.


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on its first call, and cache it on disk if any cache directory is writable."""
    return cast(Function, enable_cache(numba.njit(nogil=True, error_model="numpy")(function)))


@inlined
def compute_normal(vertices: Floats, a: int, b: int, c: int) -> tuple[Vector, float]:
    """Return the unit normal and the area of the triangle abc. A degenerate one has zeros."""
    ux, uy, uz = (
        vertices[b, 0] - vertices[a, 0],
        vertices[b, 1] - vertices[a, 1],
        vertices[b, 2] - vertices[a, 2],
    )
    vx, vy, vz = (
        vertices[c, 0] - vertices[a, 0],
        vertices[c, 1] - vertices[a, 1],
        vertices[c, 2] - vertices[a, 2],
    )
    x, y, z = uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx
    length = np.sqrt(x * x + y * y + z * z)
    scale = 1 / length if length else 0.0
    return (x * scale, y * scale, z * scale), length / 2
