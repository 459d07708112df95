"""Encoders for the rows that are cached beside the network inputs."""

import hashlib
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from shapenas.data.duplicates import SIGNATURE_LENGTH, compute_signature, get_area, make_digest_signature
from shapenas.data.representations import RENDERER_VERSION
from shapenas.geometry.shape import Shape
from shapenas.readers.images import PrerenderedViews

PROPORTION_COUNT = 6


@dataclass(frozen=True)
class Thumbnail:
    """Encodes one grayscale image of a shape, for contact sheets and reports."""

    name: ClassVar[str] = "thumbnails"
    version: ClassVar[int] = RENDERER_VERSION
    upright: ClassVar[bool] = True
    row_shape: ClassVar[tuple[int, ...]] = (1, 96, 96)
    cache_name: ClassVar[str] = "size96"

    def encode(self, shape: Shape | PrerenderedViews) -> NDArray[np.uint8]:
        """Return the thumbnail of `shape`."""
        if isinstance(shape, PrerenderedViews):
            return shape.to_array(1, self.row_shape[1], white_background=False)
        from shapenas.geometry.render import render_thumbnail

        return render_thumbnail(shape, self.row_shape[1])


@dataclass(frozen=True)
class Summary:
    """Encodes a record of type `dtype`, which is cached for every shape.

    Its fields are below. A number that prerendered views or voxel grids lack is NaN.
    - `signature`: By which duplicates are detected.
    - `dimensions`: Of the bounding box, in millimeters if the format has units.
    - `size`: The square root of the surface area, in the same units.
    - `proportions`: The result of `compute_proportions`.
    - `dropped_noise`: `Shape.dropped_noise` in UTF-8.
    """

    name: ClassVar[str] = "summaries"
    version: ClassVar[int] = 2
    upright: ClassVar[bool] = True
    cache_name: ClassVar[str] = "geometry"
    dtype: ClassVar[np.dtype[np.void]] = np.dtype(
        [
            ("signature", "<f8", SIGNATURE_LENGTH),
            ("dimensions", "<f8", 3),
            ("size", "<f8"),
            ("proportions", "<f8", PROPORTION_COUNT),
            ("dropped_noise", "S160"),
        ]
    )
    row_shape: ClassVar[tuple[int, ...]] = (dtype.itemsize,)

    def encode(self, shape: Shape | PrerenderedViews) -> NDArray[np.uint8]:
        """Return the record of `shape` as bytes."""
        record = np.zeros(1, self.dtype)
        if isinstance(shape, PrerenderedViews):  # Images have no surface: only identical pixels match.
            digest = hashlib.sha256(b"".join(image.tobytes() for image in shape.images)).digest()
            record[0] = make_digest_signature(digest), np.nan, np.nan, np.nan, b""
        else:
            from shapenas.geometry.frames import compute_proportions  # Imports numba.

            signature = compute_signature(shape)
            size = (
                np.sqrt(get_area(signature)) * (shape.millimeters_per_unit or 1)
                if shape.grids is None
                else np.nan
            )
            record[0] = (
                signature,
                shape.dimensions,
                size,
                compute_proportions(shape),
                shape.dropped_noise.encode(),
            )
        return record.view(np.uint8)
