"""The two containers of glTF: JSON with separate buffers, and GLB."""

import base64
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from shapenas.geometry.limits import MAX_FILE_BYTES

Json = dict[str, Any]

_DATA_URI_PREFIX = "data:application/octet-stream;base64,"
_GLB_HEADER_BYTES, _CHUNK_HEADER_BYTES = 12, 8


def embed_buffers(content: bytes, directory: Path, read: Callable[[Path], bytes]) -> bytes:
    """Return the .gltf `content` with its buffers in `directory`, loaded by `read`, embedded as data URIs."""
    document, size = parse_json(content), 0
    for buffer in document.get("buffers", []):
        if (uri := buffer.get("uri", "data:")).startswith("data:"):
            continue
        path = directory / unquote(uri).replace("\\", "/")
        if ":" in uri or not path.resolve().is_relative_to(directory.resolve()):
            raise ValueError(f"its buffer {uri!r} lies outside its directory")
        if (size := size + len(data := read(path))) > MAX_FILE_BYTES:
            raise ValueError(f"its buffers are over the limit of {MAX_FILE_BYTES >> 30} GB")
        buffer["uri"] = _DATA_URI_PREFIX + base64.b64encode(data).decode()
    return json.dumps(document).encode()


def parse_json(text: bytes) -> Json:
    """Parse `text` as a JSON object, ignoring padding with null bytes."""
    try:
        return dict(json.loads(text.rstrip(b"\0") if text[1:2] != b"\0" else text))
    except ValueError, TypeError, RecursionError:
        raise ValueError("it is truncated or not glTF: its JSON cannot be read") from None


def split_glb(content: bytes) -> tuple[Json, memoryview]:
    """Return the JSON document and the binary chunk of the GLB file in `content`."""
    if not content.startswith(b"glTF"):
        raise ValueError("it is not a binary glTF file")
    if (version := int.from_bytes(content[4:8], "little")) == 1:
        raise ValueError(f"it is glTF {version}; export it as glTF 2")
    json_start = _GLB_HEADER_BYTES + _CHUNK_HEADER_BYTES
    json_end = json_start + int.from_bytes(content[_GLB_HEADER_BYTES : _GLB_HEADER_BYTES + 4], "little")
    # The buffer's declared length shows truncation, so the other lengths may be wrong.
    return parse_json(content[json_start:json_end]), memoryview(content)[json_end + _CHUNK_HEADER_BYTES :]


def load_buffer(buffer: Json, binary_chunk: memoryview) -> memoryview:
    """Return the bytes of `buffer`: its data URI, or `binary_chunk` if it has no URI."""
    data = binary_chunk
    if uri := buffer.get("uri"):
        if not uri.startswith("data:"):
            raise ValueError(f"its buffer {uri!r} is another file; save it as one .glb, or as .gltf")
        data = memoryview(base64.b64decode(uri.partition(",")[2]))
    if len(data) < buffer["byteLength"]:
        raise ValueError(f"it is truncated: a buffer has {len(data)} of its {buffer['byteLength']} bytes")
    return data
