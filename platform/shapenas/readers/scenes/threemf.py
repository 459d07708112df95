"""3MF: XML meshes in a zip archive.

trimesh expands components without a limit, and skips missing ones with only a log message.
"""

import io
import zipfile
import zlib
from array import array
from collections.abc import Callable
from dataclasses import replace
from urllib.parse import unquote
from xml.parsers import expat

import numpy as np

from shapenas.geometry.limits import check_decompressed_size, check_nesting_depth, check_node_count
from shapenas.readers.parsed import ParsedGeometry
from shapenas.readers.scenes.graph import IDENTITY, SceneNode, flatten_scene

Attributes = dict[str, str]

_MILLIMETERS_PER_UNIT = {
    "micron": 1e-3,
    "millimeter": 1.0,
    "centimeter": 10.0,
    "inch": 25.4,
    "foot": 304.8,
    "meter": 1e3,
}
_RELATIONSHIPS_PATH, _DEFAULT_MODEL_PATH = "_rels/.rels", "3d/3dmodel.model"
_SKIPPED_OBJECT_TYPES = ("support", "solidsupport", "other")  # Slicers use "other" for modifier volumes.


def read_3mf(content: bytes) -> ParsedGeometry:
    """Parse the build items of the 3MF file in `content`."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return _Package(archive, len(content)).read_build()
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, OSError) as error:
        raise ValueError(f"it is truncated or not a 3MF archive ({error})") from error
    except (expat.ExpatError, LookupError, OverflowError) as error:
        raise ValueError(f"its 3MF model is invalid ({type(error).__name__}: {error})") from error


class _Package:
    """The model parts of `archive`, a file of `file_size` bytes."""

    def __init__(self, archive: zipfile.ZipFile, file_size: int) -> None:
        self._archive, self._file_size, self._decompressed_bytes = archive, file_size, 0
        self._entries = {_normalize_path(entry.filename): entry for entry in archive.infolist()}
        self._objects: dict[tuple[str, str], SceneNode] = {}
        self._references: list[tuple[SceneNode, str, str]] = []  # A node, and its object's part and ID.

    def read_build(self) -> ParsedGeometry:
        root_path = self._find_root_path()
        build, unit = self._read_model(root_path)
        read_paths = {root_path}
        for node, path, object_id in self._references:  # Reading a part appends its references.
            if path not in read_paths:
                read_paths.add(path)
                self._read_model(path)
            if (path, object_id) not in self._objects:
                raise ValueError(f"it refers to the object {object_id!r}, which {path} does not define")
            node.children.append(self._objects[path, object_id])
        with np.errstate(all="ignore"):
            return replace(flatten_scene(build), millimeters_per_unit=_MILLIMETERS_PER_UNIT.get(unit))

    def _find_root_path(self) -> str:
        targets = []

        def handle_element(name: str, attributes: Attributes) -> None:
            if name == "Relationship" and attributes.get("Type", "").endswith("/3dmodel"):
                targets.append(_normalize_path(attributes["Target"]))

        if _RELATIONSHIPS_PATH in self._entries:
            self._parse_xml(_RELATIONSHIPS_PATH, handle_element)
        return targets[0] if targets else _DEFAULT_MODEL_PATH

    def _read_model(self, path: str) -> tuple[SceneNode, str]:
        """Register the objects of the part at `path`, and return its build and its unit."""
        build = current = SceneNode()
        unit, coordinates, indices = "millimeter", array("d"), array("q")
        meshes = []

        def handle_element(name: str, attributes: Attributes) -> None:
            nonlocal current, unit, coordinates, indices
            if name == "vertex":
                coordinates.extend([float(attributes[axis].replace(",", ".")) for axis in "xyz"])
            elif name == "triangle":
                indices.extend((int(attributes["v1"]), int(attributes["v2"]), int(attributes["v3"])))
            elif name == "mesh":
                coordinates, indices = array("d"), array("q")
                meshes.append((current, coordinates, indices))
            elif name == "object":
                current = SceneNode()
                is_skipped = attributes.get("type") in _SKIPPED_OBJECT_TYPES
                self._objects[path, attributes["id"]] = SceneNode() if is_skipped else current
            elif name in ("component", "item"):
                (build if name == "item" else current).children.append(self._add_reference(attributes, path))
            elif name == "model":
                unit = attributes.get("unit", unit)
            check_node_count(len(meshes) + len(self._objects) + len(self._references))

        self._parse_xml(path, handle_element)
        for node, values, corners in meshes:
            if corners:
                node.meshes.append(
                    ParsedGeometry(np.array(values).reshape(-1, 3), np.array(corners).reshape(-1, 3))
                )
        return build, unit

    def _add_reference(self, attributes: Attributes, current_path: str) -> SceneNode:
        matrix = IDENTITY.copy()
        if transform := attributes.get("transform"):  # Four rows of three, for row vectors.
            matrix[:3] = np.array(transform.replace(",", ".").split(), np.float64).reshape(4, 3).T
        path = next((value for name, value in attributes.items() if name.endswith(":path")), current_path)
        self._references.append((node := SceneNode(matrix), _normalize_path(path), attributes["objectid"]))
        return node

    def _parse_xml(self, path: str, handle_element: Callable[[str, Attributes], None]) -> None:
        """Stream the part at `path`, calling `handle_element` with each element's local name."""
        if path not in self._entries:
            raise ValueError(f"it has no part called {path}")
        self._decompressed_bytes += self._entries[path].file_size
        check_decompressed_size(self._decompressed_bytes, self._file_size)
        depth = 0

        def start_element(name: str, attributes: Attributes) -> None:
            nonlocal depth
            check_nesting_depth(depth := depth + 1)
            handle_element(name.rpartition(":")[2], attributes)

        def end_element(_: str) -> None:
            nonlocal depth
            depth -= 1

        parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = start_element, end_element
        with self._archive.open(self._entries[path]) as file:
            parser.ParseFile(file)


def _normalize_path(path: str) -> str:
    return unquote(path).replace("\\", "/").lstrip("/").lower()
