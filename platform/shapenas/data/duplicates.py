"""Detection of duplicate shapes by their signatures.

A signature is a row of `SIGNATURE_LENGTH` floats, made by `compute_signature`. Two shapes are duplicates if
they are not mirror images of each other, and either
- their proportions are equal up to rounding, at any size; or
- they are two tessellations of one part: their triangle counts differ, and their proportions, areas and sizes
  are equal up to the error of faceting a curved surface.
"""

from collections.abc import Sequence

import numpy as np

from shapenas.geometry.shape import Floats, Indices, Shape

INVARIANT_COUNT, SIGNATURE_LENGTH = 8, 18
_RMS_RADIUS, _AREA, _MAX_RADIUS, _FACE_COUNT = range(INVARIANT_COUNT, 12)
_CHIRALITY = slice(12, SIGNATURE_LENGTH)

# Relative differences. Among 907 FreeCAD standard parts, the STL and STEP exports of one part differ by less
# than 0.005, and two different parts by more than 0.008.
_ROUNDING_TOLERANCE = 3e-4
_TESSELLATION_TOLERANCE = 5e-3
# Added to each principal length, at an RMS radius of 1, so that rounding cannot dominate a sheet's thickness.
_LENGTH_OFFSET = 3e-3
# Ratios between millimeters, centimeters, inches and meters. Most mesh formats do not state their unit.
_UNIT_RATIOS = (1, 2.54, 10, 25.4, 1000 / 25.4, 100, 1000)
_MIN_CHIRALITY_DIFFERENCE = 2e-4
_MAX_MIRROR_RESIDUAL = 0.2  # Of |a + b| relative to |a - b|, for the chiralities a and b of mirror images.
_INVARIANT_TOLERANCE = 2e-5  # Absolute. Stored splits and fingerprints depend on it.


def compute_signature(shape: Shape) -> Floats:
    """Return the signature of `shape`, which starts with its `INVARIANT_COUNT` moment invariants."""
    from shapenas.geometry.moments import compute_surface_descriptors

    invariants, rms_radius, area, max_radius, chirality = compute_surface_descriptors(shape)
    return np.concatenate([invariants, [rms_radius, area, max_radius, len(shape.faces)], chirality])


def get_area(signature: Floats) -> float:
    """Return the surface area that `signature` records, in its file's units."""
    return float(signature[_AREA] * signature[_RMS_RADIUS] ** 2)


def make_digest_signature(digest: bytes) -> Floats:
    """Return a signature that matches only that of the same 32-byte `digest`."""
    signature = np.ones(SIGNATURE_LENGTH)
    signature[:INVARIANT_COUNT] = np.frombuffer(digest, np.uint32)
    return signature


def find_duplicate_pairs(signatures: Floats) -> Indices:
    """Return enough pairs of row indices of `signatures`, as (pair, 2), to connect all duplicates."""
    lengths = np.sqrt(np.abs(signatures[:, :6])) + _LENGTH_OFFSET
    proportions = np.column_stack([np.log(lengths), signatures[:, 6:INVARIANT_COUNT]])
    chirality = signatures[:, _CHIRALITY]
    chirality_cells = chirality / _MIN_CHIRALITY_DIFFERENCE
    copies = _find_close_pairs(proportions, _ROUNDING_TOLERANCE, chirality_cells)

    features = np.column_stack([proportions, np.log(signatures[:, [_AREA, _MAX_RADIUS, _RMS_RADIUS]])])
    face_counts = signatures[:, _FACE_COUNT]
    tessellations = _find_close_pairs(
        features,
        _TESSELLATION_TOLERANCE,
        np.column_stack([chirality_cells, face_counts]),
        np.log(_UNIT_RATIOS),
    )
    # Neighbors in a parametric family, such as bars of 300 and 301 mm, have equal triangle counts.
    tessellations = tessellations[face_counts[tessellations[:, 0]] != face_counts[tessellations[:, 1]]]

    pairs = np.concatenate([copies, tessellations])
    first, second = chirality[pairs[:, 0]], chirality[pairs[:, 1]]
    difference, residual = np.abs(first - second).max(axis=1), np.abs(first + second).max(axis=1)
    is_mirrored = (difference > _MIN_CHIRALITY_DIFFERENCE) & (residual < _MAX_MIRROR_RESIDUAL * difference)
    return np.asarray(pairs[~is_mirrored])


def find_invariant_pairs(signatures: Floats) -> Indices:
    """Like `find_duplicate_pairs`, by the moment invariants alone, which is the rule of split version 1."""
    return _find_close_pairs(signatures[:, :INVARIANT_COUNT], _INVARIANT_TOLERANCE, signatures[:, :0])


def label_components(node_count: int, pairs: Indices) -> Indices:
    """Return the connected component of each of `node_count` nodes, given the edges `pairs`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(pairs), bool), (pairs[:, 0], pairs[:, 1])), shape=(node_count, node_count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def _find_close_pairs(
    features: Floats, tolerance: float, cell_keys: Floats, offsets: Sequence[float] | Floats = (0,)
) -> Indices:
    """Return pairs that connect the rows of `features` within `tolerance`.

    The last column may also differ by any of `offsets`.
    Rows that round to the same features and `cell_keys` are represented by the first of them, since n copies
    of one shape would otherwise yield O(n²) pairs.
    """
    from scipy.spatial import KDTree

    cells = np.rint(np.column_stack([features * (4 / tolerance), cell_keys]))
    _, representatives, inverse = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    pairs = [np.column_stack([np.arange(len(features)), representatives[inverse.ravel()]])]
    tree = KDTree(features[representatives])
    for offset in offsets:
        shifted = features[representatives]
        shifted[:, -1] += offset
        matches = tree.sparse_distance_matrix(KDTree(shifted), tolerance, p=np.inf, output_type="ndarray")
        pairs.append(np.column_stack([representatives[matches["i"]], representatives[matches["j"]]]))
    return np.concatenate(pairs)
