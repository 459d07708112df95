"""Pre-rendered views and other images."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from shapenas.errors import ShapeError

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (".jpeg", ".jpg", ".png", ".bmp", ".webp", ".tif", ".tiff")


@dataclass(frozen=True)
class PrerenderedViews:
    """The grayscale views of one shape, in camera order."""

    images: list[Image]

    def to_array(self, count: int, size: int, white_background: bool) -> NDArray[np.uint8]:
        """Return `count` evenly spaced views, padded to `size` × `size`.

        A view is inverted if its background does not match `white_background`.
        """
        from PIL import ImageOps

        if len(self.images) % count:
            raise ValueError(f"it has {len(self.images)} views, but views.count is {count}")
        views = []
        for image in self.images[:: len(self.images) // count]:
            pixels = np.asarray(image)
            is_light = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])) > 127
            views.append(
                ImageOps.pad(
                    image if is_light == white_background else ImageOps.invert(image),
                    (size, size),
                    color=255 * white_background,
                )
            )
        return np.stack([np.asarray(view) for view in views])


def parse_image(path: Path, content: bytes) -> Image:
    """Decode `content` as a grayscale image, with EXIF rotation applied and transparent pixels black.

    Raises:
        ShapeError: Naming `path`, if `content` is not a readable image.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(content), formats=["JPEG", "PNG", "BMP", "WEBP", "TIFF"]) as source:
            image = ImageOps.exif_transpose(source)
            if image.mode.startswith("I;16"):  # converting would clip it to white
                return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
            return image.convert("L")
    except UnidentifiedImageError:
        raise ShapeError(path, "it is not a readable image") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ShapeError(path, f"it is not a readable image ({error})") from error
