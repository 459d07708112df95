"""COLLADA (DAE), through pycollada."""

import io
import re
from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

import collada
import numpy as np

from shapenas.geometry.limits import check_nesting_depth
from shapenas.geometry.polygons import triangulate
from shapenas.readers.binary_records import group_by_size
from shapenas.readers.parsed import ParsedGeometry, Up
from shapenas.readers.scenes.graph import SceneNode, flatten_scene

_NAMESPACE = "{http://www.collada.org/2005/11/COLLADASchema}"
_KEPT_SECTIONS = ("library_geometries", "library_nodes", "library_visual_scenes", "scene")
_IGNORED_ELEMENTS = ("bind_material", "instance_camera", "instance_light", "extra", "asset")
_UP_AXES: dict[str, Up] = {"X_UP": "x", "Y_UP": "y", "Z_UP": "z"}
# These write the default, Y_UP, whatever the mesh's orientation, as does a file that names no tool.
_CONVERTERS = re.compile(r"^$|meshlab|vcglib|assimp|collada|trimesh", re.IGNORECASE)


def read_dae(content: bytes) -> ParsedGeometry:
    """Parse the default scene of the COLLADA file in `content`. A skinned mesh is read in its bind pose."""
    root = _parse_xml(content)
    up, millimeters_per_unit = _read_up_axis(root), _read_unit(root)
    _reduce_to_geometry(root)
    try:
        document = collada.Collada(io.BytesIO(ElementTree.tostring(root)))
    except collada.DaeError as error:
        raise ValueError(f"its COLLADA structure is invalid ({error.msg})") from error
    if (scene := document.scene or next(iter(document.scenes), None)) is None:
        raise ValueError("it has no scene")
    converted: dict[int, SceneNode] = {}
    scene_root = SceneNode(children=[_convert_node(node, 1, converted) for node in scene.nodes])
    return replace(flatten_scene(scene_root), up=up, millimeters_per_unit=millimeters_per_unit)


def _parse_xml(content: bytes) -> ElementTree.Element:
    """Return the root element, with every element in the namespace of COLLADA 1.4."""
    depth = 0
    try:
        for event, element in ElementTree.iterparse(io.BytesIO(content), ("start", "end")):
            check_nesting_depth(depth := depth + (1 if event == "start" else -1))
            if event == "end":
                element.tag = _NAMESPACE + _get_name(element)
                if not depth:  # Anything may follow the root element.
                    root: ElementTree.Element = element
                    return root
    except ElementTree.ParseError as error:
        raise ValueError(f"it is truncated or not XML ({error})") from error
    raise ValueError("it is not XML")


def _get_name(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _read_up_axis(root: ElementTree.Element) -> Up | None:
    up = _UP_AXES.get(root.findtext("{*}asset/{*}up_axis", "").strip())
    tool = root.findtext("{*}asset/{*}contributor/{*}authoring_tool", "").strip()
    return None if up == "y" and _CONVERTERS.match(tool) else up


def _read_unit(root: ElementTree.Element) -> float | None:
    if (unit := root.find("{*}asset/{*}unit[@meter]")) is None:
        return None
    meters = float(unit.attrib["meter"].replace(",", "."))
    return 1000 * meters if 0 < meters < np.inf else None


def _reduce_to_geometry(root: ElementTree.Element) -> None:
    """Remove all that does not place a surface, so that a dangling reference in it does no harm."""
    if root.find(".//{*}polygons/{*}ph") is not None:
        raise ValueError("it has polygons with holes; export it as triangles")
    controllers = {f"#{element.get('id')}": element for element in root.iterfind(".//{*}controller")}
    root[:] = [section for section in root if _get_name(section) in _KEPT_SECTIONS]
    for element in root.iter():
        element[:] = [child for child in element if _get_name(child) not in _IGNORED_ELEMENTS]
        if _get_name(element) in ("float_array", "matrix", "translate", "rotate", "scale"):
            element.text = (element.text or "").replace(",", ".")
            if (
                "nan" in element.text.lower() and "pos" in element.get("id", "").lower()
            ):  # pycollada writes 0.
                raise ValueError("a vertex has a NaN or infinite coordinate")
    for instance in root.findall(".//{*}instance_controller"):
        url, depth = instance.get("url", ""), 0
        instance.clear()
        instance.tag = _NAMESPACE + "node"
        while url in controllers:  # A skin's source may be a morph, whose source is a geometry.
            check_nesting_depth(depth := depth + 1)
            if matrix := controllers[url].findtext("{*}skin/{*}bind_shape_matrix"):
                ElementTree.SubElement(instance, _NAMESPACE + "matrix").text = matrix
            url = next((child.attrib["source"] for child in controllers[url].iterfind("*[@source]")), "")
        ElementTree.SubElement(instance, _NAMESPACE + "instance_geometry", url=url)


def _convert_node(source: Any, depth: int, converted: dict[int, SceneNode]) -> SceneNode:
    """Convert pycollada's node `source`. `converted` holds the nodes and geometries that were converted."""
    check_nesting_depth(depth)
    source = getattr(source, "node", None) or getattr(source, "geometry", source)  # Resolves an instance.
    if id(source) not in converted:
        if isinstance(source, collada.geometry.Geometry):
            node = SceneNode(meshes=_convert_geometry(source))
        else:
            children = [_convert_node(child, depth + 1, converted) for child in source.children]
            node = SceneNode(source.matrix.astype(np.float64), children=children)
        converted[id(source)] = node
    return converted[id(source)]


def _convert_geometry(geometry: Any) -> list[ParsedGeometry]:
    groups_by_source: dict[int, tuple[Any, list[Any]]] = {}  # Primitives usually share their vertices.
    for primitive in geometry.primitives:
        if isinstance(primitive, collada.lineset.LineSet) or primitive.vertex is None:
            continue
        groups = groups_by_source.setdefault(id(primitive.vertex), (primitive.vertex, []))[1]
        indices = primitive.vertex_index.astype(np.int64)
        if isinstance(primitive, collada.triangleset.TriangleSet):
            groups.append(indices)
            continue
        sizes = np.asarray(primitive.vcounts, np.int64)
        if sizes.min() < 0 or sizes.sum() != len(indices):
            raise ValueError(f"its polygons count {sizes.sum()} corners, but have {len(indices)}")
        starts = np.cumsum(sizes) - sizes
        groups += [indices[group[:, None] + np.arange(size)] for size, group in group_by_size(starts, sizes)]
    meshes = [(vertices.astype(np.float64), groups) for vertices, groups in groups_by_source.values()]
    return [ParsedGeometry(vertices, triangulate(vertices, groups)) for vertices, groups in meshes]
