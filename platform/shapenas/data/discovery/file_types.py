"""Classification of files by type: readable shapes, 3D files without a reader, and everything else."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from shapenas.readers.images import IMAGE_SUFFIXES
from shapenas.readers.registry import CAD_SUFFIXES, SHAPE_SUFFIXES


def _parse_suffixes(names: str) -> tuple[str, ...]:
    return tuple(f".{name}" for name in names.split())


UNSUPPORTED_SUFFIXES = _parse_suffixes(
    "3dm 3ds 3dxml 3mf abc amf asm blend brep brp c4d catpart catproduct dae drc dwg dxf e57 f3d f3z fbx "
    "fcstd "
    "iam ifc iges igs ipt jt las laz lwo ma max mb msh par pcd prt psm pts ptx sab sat scad skp sldasm "
    "sldprt "
    "splat spz stpz u3d usd usda usdc usdz vox vrml vtk vtp vtu wrl x3d x_b x_t"
)
# The only types that split version 1 reads, so that a stored study's files stay the same.
VERSION_1_SUFFIXES = _parse_suffixes("off obj stl ply glb gltf step stp xyz npy binvox mat")
# These types also hold labels, features, materials, or points and voxels derived from an adjacent mesh.
SIDECAR_SUFFIXES = _parse_suffixes("npy xyz mat binvox txt csv asc h5 hdf5")
TABLE_SUFFIXES = _parse_suffixes("csv tsv txt xlsx")
# A directory that holds only these is not a class.
NON_SHAPE_SUFFIXES = (
    *IMAGE_SUFFIXES,
    *TABLE_SUFFIXES,
    *SIDECAR_SUFFIXES,
    *_parse_suffixes(
        "bat bin cfg css db doc docx exr gif hdr htm html ini ipynb js json jsonl lock log m md mp4 mtl npz "
        "ods "
        "onnx pdf pkl pptx pt pth py pyc rst safetensors seg sh svg tga toml xls xml yaml yml"
    ),
    "",
)

_GENERAL_TEXT_SUFFIXES = _parse_suffixes("txt csv asc")
_CLOUD_SUFFIXES = _parse_suffixes("pcd las laz pts xyzn xyzrgb")
_SNIFFED_BYTES = 16384
_MIN_CLOUD_ROWS = 30  # Fewer than a cloud needs, and more than the usual list of camera poses.
_MAX_HEADER_LINES = 10
_NUMBER = re.compile(rb"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|[-+]?(?:nan|inf)")
_FIELD = re.compile(rb'[^\s,;"]+')


def is_3d_file(path: Path) -> bool:
    """Return whether `path` is a shape by its type, readable or not. Text must hold rows of points."""
    suffix = path.suffix.lower()
    if suffix in _GENERAL_TEXT_SUFFIXES:
        return suffix in SHAPE_SUFFIXES and _has_point_rows(path)
    return suffix in SHAPE_SUFFIXES or suffix in UNSUPPORTED_SUFFIXES


def explain_unsupported_type(path: Path) -> str | None:
    """Return why `path` cannot be read if it is a 3D file of a type without a reader, and otherwise None."""
    suffix = path.suffix.lower()
    if suffix in UNSUPPORTED_SUFFIXES and suffix not in SHAPE_SUFFIXES:
        return (
            f"it is a {suffix} file, which cannot be read; export it as STL, STEP or PLY with the same name"
        )
    return None


def rank_format(path: Path) -> tuple[int, int]:
    """Return the sort key of the export `path`: meshes, CAD models, clouds, sidecars, the rest."""
    if (suffix := path.suffix.lower()) not in SHAPE_SUFFIXES:
        return 4, 0
    tier = (
        3 if suffix in SIDECAR_SUFFIXES else 2 if suffix in _CLOUD_SUFFIXES else int(suffix in CAD_SUFFIXES)
    )
    return tier, SHAPE_SUFFIXES.index(suffix)


def count_by_type(paths: Iterable[Path]) -> dict[str, int]:
    """Return the number of `paths` with each suffix, most frequent first."""
    return dict(Counter(path.suffix.lower() or "without suffix" for path in paths).most_common())


def _has_point_rows(path: Path) -> bool:
    if not path.is_file():  # Opening a FIFO would block.
        return False
    try:
        with path.open("rb") as file:
            start = file.read(_SNIFFED_BYTES)
    except OSError:
        return True  # The reader reports the error.
    lines = start.replace(b"\0", b"").lower().splitlines()  # The null bytes of UTF-16.
    # Text columns make it a table of something else, unless a header names the coordinates.
    has_header = any(
        {b"x", b"y", b"z"} <= set(re.findall(rb"[a-z]+", line)) for line in lines[:_MAX_HEADER_LINES]
    )
    row_count = 0
    for fields in map(_FIELD.findall, lines):
        number_count = sum(1 for field in fields if _NUMBER.fullmatch(field))
        row_count += number_count >= 3 and (has_header or number_count == len(fields))
        if row_count >= _MIN_CLOUD_ROWS:
            return True
    return False
