"""Input size limits. Each is well above the size of real parts; a file over a limit is rejected at once."""

MAX_FILE_BYTES = 2 << 30
MAX_FACE_COUNT = 20_000_000  # Triangles, including a scene's instances.
MAX_VERTEX_COUNT = 3 * MAX_FACE_COUNT
MAX_NODE_COUNT = 1_000_000  # Of a scene, including instances.
MAX_POLYGON_VERTEX_COUNT = 100_000  # Ear clipping can take quadratic time.
MAX_NESTING_DEPTH = 200  # Of scene nodes, and of directories in an archive.
MAX_GRID_SIZE = 512
MAX_EXTRACTED_BYTES = 200 << 30
MAX_COMPRESSION_RATIO = 200
MAX_ARCHIVE_FILE_COUNT = 2_000_000
CAD_TIMEOUT_SECONDS = 300
_MIN_DECOMPRESSION_LIMIT = (
    128 << 20
)  # A sparse grid of the largest size compresses far better than the ratio.


def check_face_count(face_count: int) -> None:
    """Raise ValueError if `face_count` exceeds `MAX_FACE_COUNT`."""
    if face_count > MAX_FACE_COUNT:
        raise ValueError(f"it has {face_count:,} faces, over the limit of {MAX_FACE_COUNT:,}")


def check_vertex_count(vertex_count: int) -> None:
    """Raise ValueError if `vertex_count` exceeds `MAX_VERTEX_COUNT`."""
    if vertex_count > MAX_VERTEX_COUNT:
        raise ValueError(f"it has {vertex_count:,} vertices, over the limit of {MAX_VERTEX_COUNT:,}")


def check_node_count(node_count: int) -> None:
    """Raise ValueError if a scene's `node_count` exceeds `MAX_NODE_COUNT`."""
    if node_count > MAX_NODE_COUNT:
        raise ValueError(f"it has more nodes and mesh instances than the limit of {MAX_NODE_COUNT:,}")


def check_nesting_depth(depth: int) -> None:
    """Raise ValueError if `depth` exceeds `MAX_NESTING_DEPTH`."""
    if depth > MAX_NESTING_DEPTH:
        raise ValueError(f"its nodes form a cycle, or nest deeper than the limit of {MAX_NESTING_DEPTH}")


def check_decompressed_size(byte_count: int, file_size: int) -> None:
    """Raise ValueError if a shape file of `file_size` bytes must not decompress to `byte_count` bytes."""
    limit = min(MAX_FILE_BYTES, max(_MIN_DECOMPRESSION_LIMIT, MAX_COMPRESSION_RATIO * file_size))
    if byte_count > limit:
        raise ValueError(f"it decompresses to {byte_count:,} bytes, over the limit of {limit:,} for its size")
