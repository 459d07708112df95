"""PNG previews: the network inputs of one shape, and contact sheets of thumbnails."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from shapenas.errors import SettingsError
from shapenas.geometry.poses import Pose
from shapenas.geometry.protocols import GRID_SIZE
from shapenas.geometry.shape import Shape
from shapenas_trainables.storage.files import atomic_write_path

_PIXELS_PER_VOXEL = 4
_CELL_WIDTH, _TITLE_HEIGHT, _ROW_HEIGHT = 120, 22, 150  # In pixels.


def save_preview(shape: Shape, path: str | Path, pose: Pose) -> None:
    """Write the network inputs of `shape` in `pose` to the PNG file `path`.

    The rows are the 12 views, then depth images (nearer is brighter) of the 12 voxel grids from the front
    and from the top.
    """
    from shapenas.geometry.render import render_views
    from shapenas.geometry.voxelizer import voxelize

    grids = voxelize(shape, pose=pose)
    front, top = grids.transpose(0, 3, 1, 2)[:, ::-1], grids.transpose(0, 2, 1, 3)[:, ::-1, :, ::-1]
    rows = [render_views(shape, size=GRID_SIZE * _PIXELS_PER_VOXEL, pose=pose)]
    for rays in (front, top):
        shades = np.where(rays.any(axis=3), 255 - 6 * rays.argmax(axis=3), 0).astype(np.uint8)
        rows.append(shades.repeat(_PIXELS_PER_VOXEL, axis=1).repeat(_PIXELS_PER_VOXEL, axis=2))
    _save_png(Image.fromarray(np.block([list(row) for row in rows])), path)


def save_contact_sheet(
    rows: Sequence[tuple[str, Sequence[tuple[NDArray[np.uint8], str]]]], path: str | Path
) -> None:
    """Write `rows`, each a title and its (thumbnail, caption) pairs, to the PNG file `path`."""
    sheet = Image.new(
        "L", (_CELL_WIDTH * max(3, *(len(cells) for _, cells in rows)), _ROW_HEIGHT * len(rows))
    )
    draw, title_font, font = ImageDraw.Draw(sheet), _load_font(14), _load_font(10)

    def fits_in_cell(text: str) -> bool:
        return font.getlength(_replace_surrogates(text)) <= _CELL_WIDTH - 4

    for row_index, (title, cells) in enumerate(rows):
        top = row_index * _ROW_HEIGHT
        draw.text((6, top + 3), _replace_surrogates(title), 255, title_font)
        captions = shorten_captions([caption for _, caption in cells], fits_in_cell)
        for column_index, ((pixels, _), caption) in enumerate(zip(cells, captions, strict=True)):
            center = column_index * _CELL_WIDTH + _CELL_WIDTH // 2
            sheet.paste(Image.fromarray(pixels), (center - len(pixels) // 2, top + _TITLE_HEIGHT))
            for line_index, line in enumerate(map(_replace_surrogates, caption.splitlines())):
                while not fits_in_cell(line):
                    line = f"…{line[2:]}"
                draw.text(
                    (center, top + _TITLE_HEIGHT + len(pixels) + 12 * line_index), line, 190, font, "ma"
                )
    _save_png(sheet, path)


def shorten_captions(captions: Sequence[str], fits: Callable[[str], bool]) -> list[str]:
    """Elide words from the first line of each of `captions` until `fits` accepts it.

    The words that most captions share go first, so that each keeps the part that differs.
    """
    lines = [caption.partition("\n") for caption in captions]
    word_lists = [re.findall(r"[^\s_./-]+[\s_./-]*|[\s_./-]+", name) for name, _, _ in lines]
    counts = Counter(word for words in word_lists for word in set(words))
    shortened_captions = []
    for (name, separator, other_lines), words in zip(lines, word_lists, strict=True):
        for index in sorted(range(len(words)), key=lambda index: (-counts[words[index]], -index))[:-1]:
            if fits(name):
                break
            words[index] = "…"
            name = re.sub("…+", "…", "".join(words))
        shortened_captions.append(name + separator + other_lines)
    return shortened_captions


def validate_png_path(path: str | Path) -> Path:
    """Return `path` with `~` expanded.

    Raises:
        SettingsError: If its suffix is not .png, so that a typo such as `--to part.stl` overwrites no mesh.
    """
    if Path(path).suffix.lower() != ".png":
        raise SettingsError(f"to: the file name must end in .png; got {Path(path).name!r}")
    return Path(path).expanduser()


def _save_png(image: Image.Image, path: str | Path) -> None:
    with atomic_write_path(validate_png_path(path)) as temporary_path:
        image.save(temporary_path, "PNG")


def _replace_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()


def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load matplotlib's font, which covers more scripts than Pillow's, without its one-second import."""
    package = find_spec("matplotlib")
    assert package and package.origin
    return ImageFont.truetype(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)
