"""Nearest-neighbour search in a library of shapes. Descriptors are cached by file content."""

from collections.abc import Callable
from dataclasses import dataclass, field
from os.path import samestat
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapenas.data.auxiliary import Thumbnail
from shapenas.data.cache.preprocessing import load_source
from shapenas.data.cached_files import cache_files, format_errors
from shapenas.data.discovery.listing import Listing, SourceType, list_unlabelled_files
from shapenas.data.discovery.samples import merge_numbered_files
from shapenas.data.discovery.shape_file import ShapeFile
from shapenas.deploy.geometric_descriptor import DESCRIPTOR_VERSION, compute_geometric_descriptor
from shapenas.deploy.recognition.size_model import measure_size, parse_units
from shapenas.errors import DataError, SettingsError, ShapeError
from shapenas.geometry.shape import Shape
from shapenas.readers.images import PrerenderedViews
from shapenas.readers.registry import Up, parse_up_axis, read_content

_HEADER_LENGTH = 5
_SIMILARITY_DECIMALS = 3  # Exports of one part in two tessellations differ by about this much.
_ROWS_PER_BATCH = 4096
_MAX_THUMBNAIL_COUNT = 100
_THUMBNAILS_PER_ROW = 10

EmbeddingFunction = Callable[[Shape | PrerenderedViews], NDArray[np.float32]]


@dataclass(frozen=True)
class Match:
    """A shape of the library.

    Attributes:
        file: Its path.
        similarity: The cosine between its descriptor and the query's, to three decimals.
        dimensions: Its extents along X, Y and Z. None for prepared views and grids.
        units: "mm", or None if its format has no units and `dimensions` are the file's own numbers.
    """

    file: str
    similarity: float
    dimensions: tuple[float, ...] | None = None
    units: str | None = None

    def format_dimensions(self) -> str:
        """Return the dimensions and their units as text, or an empty string if there are none."""
        extents = " × ".join(f"{extent:.4g}" for extent in self.dimensions or ())
        return f"{extents} {self.units}" if self.units else extents


class Embedder(NamedTuple):
    """A mapping from shapes to unit descriptors.

    Attributes:
        embed: Computes one shape's descriptor. It must be picklable.
        cache_name: Identifies the mapping in the cache; it changes whenever a descriptor may.
        source: The kind of files that `embed` accepts.
    """

    embed: EmbeddingFunction
    cache_name: str
    source: SourceType


GEOMETRIC_EMBEDDER = Embedder(compute_geometric_descriptor, f"geometric{DESCRIPTOR_VERSION}", "shapes")


@dataclass(frozen=True)
class DescriptorEncoder:
    """Encodes float32 values: size, whether there are units, three extents, and then the descriptor."""

    name: ClassVar[str] = "descriptors"
    version: ClassVar[int] = 2
    upright: ClassVar[bool] = True

    embed: EmbeddingFunction = field(compare=False)  # Worker processes return copies of the encoder.
    descriptor_length: int
    cache_name: str

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The number of bytes in a row."""
        return (4 * (_HEADER_LENGTH + self.descriptor_length),)

    def decode(self, rows: NDArray[np.uint8]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the five leading values and the descriptor of each of `rows`."""
        values = rows.view(np.float32)
        return values[:, :_HEADER_LENGTH], values[:, _HEADER_LENGTH:]

    def encode(self, shape: Shape | PrerenderedViews) -> NDArray[np.uint8]:
        """Return the row of `shape`."""
        header = np.full(_HEADER_LENGTH, np.nan, np.float32)
        if isinstance(shape, Shape) and shape.grids is None:
            header[:] = measure_size(shape, 1), shape.has_units, *shape.dimensions
        return np.concatenate([header, self.embed(shape)]).view(np.uint8)


def find_similar(
    embedder: Embedder,
    file: str | Path,
    library: str | Path,
    *,
    top: int,
    to: str | Path | None,
    up: str,
    units: str | None,
) -> list[Match]:
    """Return the `top` shapes in `library` that are most similar to the one in `file`, except `file` itself.

    Of shapes with equal similarity, those nearest to the query's size come first.

    Args:
        embedder: Computes the descriptors.
        file: The query.
        library: A directory or zip archive of shapes.
        top: The number of matches to return.
        to: A PNG file that receives a contact sheet of the matches.
        up: The up axis of all files.
        units: The unit of `file`, if it states none.
    """
    query_path, library_path = Path(file).expanduser(), Path(library).expanduser()
    up_axis, millimeters_per_unit = parse_up_axis(up), parse_units(units)
    if top < 1:
        raise SettingsError(f"top must be at least 1; got {top}")
    if query_path.is_dir():
        raise DataError(f"{query_path} is a directory; the query must be one shape")
    if not library_path.exists():
        raise DataError(f"{library_path} does not exist")
    query = load_source(_list_query_paths(query_path, embedder.source), read_content, up_axis)
    try:
        descriptor = embedder.embed(query)
    except ValueError as error:
        raise ShapeError(query_path, str(error)) from None

    encoder = DescriptorEncoder(embedder.embed, len(descriptor), embedder.cache_name)
    library_files = list_unlabelled_files([library_path], embedder.source)
    cached_files = cache_files(
        Listing(library_path, library_path.name, library_files, []), [encoder], up_axis
    )
    query_status = query_path.stat()
    files = [
        library_file
        for library_file in cached_files.usable
        if not any(samestat(path.stat(), query_status) for path in library_file.paths)
    ]
    if not files:
        raise DataError(
            f"{library_path} holds no usable shape other than the query{format_errors(cached_files.skipped)}"
        )
    cached_files.log_skipped_files()
    headers, cosines = np.empty((len(files), _HEADER_LENGTH)), np.empty(len(files))
    for start in range(0, len(files), _ROWS_PER_BATCH):
        batch = slice(start, start + _ROWS_PER_BATCH)
        headers[batch], descriptors = encoder.decode(cached_files.read_rows(encoder, files[batch]))
        cosines[batch] = descriptors @ descriptor
    similarities = cosines.clip(-1, 1).round(_SIMILARITY_DECIMALS)
    size_differences = np.abs(np.log(headers[:, 0] / measure_size(query, millimeters_per_unit)))
    order = np.lexsort((-cosines, np.nan_to_num(size_differences), -similarities))[:top]
    matches = [_make_match(files[index], float(similarities[index]), headers[index]) for index in order]
    if to is not None:
        nearest = [(files[index], match) for index, match in zip(order, matches, strict=True)]
        _save_matches(query, query_path.name, nearest[:_MAX_THUMBNAIL_COUNT], up_axis, to)
    return matches


def _make_match(file: ShapeFile, similarity: float, header: NDArray[np.float64]) -> Match:
    size, has_units, *extents = header
    if np.isnan(size):
        return Match(str(file.path), similarity)
    dimensions = tuple(float(f"{extent:.6g}") for extent in extents)  # Without float32's rounding error.
    return Match(str(file.path), similarity, dimensions, "mm" if has_units else None)


def _list_query_paths(query_path: Path, source: SourceType) -> tuple[Path, ...]:
    """Return `query_path` with the shape's other numbered files, if `source` has several for a shape."""
    if source == "shapes" or not query_path.exists():
        return (query_path,)
    siblings = merge_numbered_files(ShapeFile(path, "", "") for path in query_path.parent.iterdir())
    return next(file.paths for file in siblings if query_path in file.paths)


def _save_matches(
    query: Shape | PrerenderedViews,
    query_name: str,
    nearest: list[tuple[ShapeFile, Match]],
    up: Up,
    output_path: str | Path,
) -> None:
    from shapenas.data.previews import save_contact_sheet

    cells = [
        (
            Thumbnail().encode(load_source(file.paths, read_content, up))[0],
            f"{file.path.name}\n{match.similarity:.3f}",
        )
        for file, match in nearest
    ]
    rows = [
        ("" if start else "Nearest", cells[start : start + _THUMBNAILS_PER_ROW])
        for start in range(0, len(cells), _THUMBNAILS_PER_ROW)
    ]
    save_contact_sheet([("Query", [(Thumbnail().encode(query)[0], query_name)]), *rows], output_path)
