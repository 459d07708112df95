"""Images for pretraining, in ImageNet's layout: train/CLASS/* and val/CLASS/*."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from shapenas.data.discovery.directories import select_images, walk_files
from shapenas.data.discovery.shape_file import SPLIT_ALIASES, ShapeFile
from shapenas.errors import DataError
from shapenas.readers.images import IMAGE_SUFFIXES, PrerenderedViews


@dataclass(frozen=True)
class ImageEncoder:
    """Encodes an image as a single view of `size` × `size` pixels."""

    name: ClassVar[str] = "images"
    version: ClassVar[int] = 1
    upright: ClassVar[bool] = True

    size: int

    @property
    def row_shape(self) -> tuple[int, ...]:
        return 1, self.size, self.size

    @property
    def cache_name(self) -> str:
        return f"size{self.size}"

    @property
    def dataset_options(self) -> dict[str, Any]:
        return {}

    def encode(self, views: PrerenderedViews) -> NDArray[np.uint8]:
        """Return the first image of `views`, center-cropped and resized."""
        return np.asarray(ImageOps.fit(views.images[0], (self.size, self.size), Image.Resampling.BILINEAR))


def find_image_files(directory: Path) -> list[ShapeFile]:
    """Return the labelled training and validation images in `directory`.

    ImageNet's own `val` has no class directories, so it contributes no file.
    """
    files = [
        ShapeFile(path, parts[1], SPLIT_ALIASES[parts[0].lower()])
        for path, parts in (select_images(list(walk_files(directory))) if directory.is_dir() else ())
        if len(parts) > 1 and SPLIT_ALIASES.get(parts[0].lower(), "test") != "test" and parts[1] != "images"
    ]
    if not files:
        raise DataError(
            f"{directory} is not a directory of images: "
            f"expected train/CLASS/*, of type {', '.join(IMAGE_SUFFIXES)}"
        )
    return files
