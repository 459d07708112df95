"""The transform matrices of Winograd's convolution (Lavin and Gray, 2016).

A convolution is a product of polynomials. Along each axis, both factors are evaluated at a few points and
multiplied there, and the product is interpolated. A strided or long filter is split into short subfilters,
which count as additional input channels.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapenas_spaces.backends.cpu.jit import FloatArray, IndexArray
from shapenas_spaces.backends.cpu.taps import TapList, make_tap_lists

# With infinity, these suffice for five outputs of three taps. More points would lose too much precision.
_POINTS = (0, 1, -1, 0.5, -2, 2)
_MAX_POINT_COUNT = len(_POINTS) + 1
_MAX_TAPS, _MAX_TILE_OUTPUTS = 3, 5

_Matrix = NDArray[np.floating[Any]]


class Transform(NamedTuple):
    """A sparse matrix that is applied along each of the three axes of a cube."""

    weights: FloatArray
    tap_list: TapList
    reverse_list: TapList
    sources: IndexArray  # The input row of each position of the cube.
    targets: IndexArray  # The output row of each position of the transformed cube.


class WinogradPlan(NamedTuple):
    """The three transforms of one convolution geometry, and the sizes of their results."""

    input_transform: Transform
    filter_transform: Transform
    output_transform: Transform
    point_count: int
    filter_row_count: int  # Transformed filter values, and so multiplications, per pair of channels.
    output_size: int


class _AxisMatrices(NamedTuple):
    inputs: _Matrix  # (point, subfilter, input position)
    filters: _Matrix  # (point, subfilter, tap)
    outputs: _Matrix  # (output position, point)

    @property
    def multiplication_count(self) -> int:
        return int(self.filters.shape[0] * self.filters.shape[1])


@cache
def make_plan(input_size: int, kernel_size: int, stride: int, padding: int) -> WinogradPlan:
    """Return the plan for a cube of `input_size`, with `kernel_size`, `stride` and zero `padding`."""
    output_size = (input_size + 2 * padding - kernel_size) // stride + 1
    candidates = [_make_tiled_matrices(input_size, kernel_size, stride, padding, output_size)]
    if stride == 1 and input_size + output_size - 1 <= _MAX_POINT_COUNT:
        candidates.append(_make_swapped_matrices(input_size, kernel_size, padding, output_size))
    matrices = min(candidates, key=lambda candidate: candidate.multiplication_count)
    return WinogradPlan(
        _make_transform(matrices.inputs),
        _make_transform(matrices.filters),
        _make_transform(matrices.outputs[:, None]),
        len(matrices.filters) ** 3,
        matrices.multiplication_count**3,
        output_size,
    )


def _make_tiled_matrices(
    input_size: int, kernel_size: int, stride: int, padding: int, output_size: int
) -> _AxisMatrices:
    """Slide short subfilters over tiles of the input."""
    phases = [range(phase, kernel_size, stride) for phase in range(min(stride, kernel_size))]
    subfilters = [
        phase[start : start + _MAX_TAPS] for phase in phases for start in range(0, len(phase), _MAX_TAPS)
    ]
    tile_count = -(-output_size // _MAX_TILE_OUTPUTS)
    tile_size = -(-output_size // tile_count)
    point_count = tile_size + len(subfilters[0]) - 1

    evaluation = _make_vandermonde(point_count, len(subfilters[0]))
    inputs = np.zeros((tile_count, point_count, len(subfilters), input_size))
    filters = np.zeros((tile_count, point_count, len(subfilters), kernel_size))
    for index, subfilter in enumerate(subfilters):
        filters[:, :, index, subfilter] = evaluation[:, : len(subfilter)]
        for tile in range(tile_count):
            positions = subfilter[0] - padding + stride * (tile * tile_size + np.arange(point_count))
            inputs[tile, :, index] = _make_interpolation(positions, input_size)
    return _AxisMatrices(
        inputs.reshape(-1, len(subfilters), input_size),
        filters.reshape(-1, len(subfilters), kernel_size),
        np.kron(np.eye(tile_count), _make_vandermonde(point_count, tile_size).T)[:output_size],
    )


def _make_swapped_matrices(
    input_size: int, kernel_size: int, padding: int, output_size: int
) -> _AxisMatrices:
    """Slide the input over the filter, which is cheaper if the filter is the longer of the two.

    `output[o]` is the sum of `input[i] * filter[i - o + padding]`: a correlation of the filter with the
    input, in reverse order of `o`. A padded 5³ filter on a 3³ input takes 125 multiplications, not 1,000.
    """
    point_count = input_size + output_size - 1
    taps = padding - (output_size - 1) + np.arange(point_count)
    return _AxisMatrices(
        _make_vandermonde(point_count, input_size)[:, None],
        _make_interpolation(taps, kernel_size)[:, None],
        _make_vandermonde(point_count, output_size).T[::-1],
    )


def _make_vandermonde(point_count: int, coefficient_count: int) -> _Matrix:
    """Return the matrix that evaluates a polynomial. The last point, infinity, reads the top coefficient."""
    finite_rows = np.vander(_POINTS[: point_count - 1], coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


def _make_interpolation(positions: IndexArray, length: int) -> _Matrix:
    """Return the transposed interpolation of the entries `positions` of a zero-padded vector of `length`."""
    inverse = np.linalg.inv(_make_vandermonde(len(positions), len(positions)))
    selection = positions[:, None] == np.arange(length)
    return np.asarray(inverse.T.round(12) @ selection, np.float64)


def _make_transform(matrix: _Matrix) -> Transform:
    """Return the transform that applies `matrix` (point, subfilter, position) along all three axes."""
    point_count, subfilter_count, side = matrix.shape
    flat = matrix.reshape(-1, side)
    rows, columns = np.nonzero(flat)
    targets = np.arange(len(flat) ** 3).reshape((point_count,) * 3 + (subfilter_count,) * 3)
    return Transform(
        flat[rows, columns].astype(np.float32),
        *make_tap_lists(columns, side, rows, len(flat), np.arange(len(rows))),
        np.arange(side**3).reshape((side,) * 3),
        np.ascontiguousarray(targets.transpose(0, 3, 1, 4, 2, 5)).reshape((len(flat),) * 3),
    )
