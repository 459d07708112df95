"""glTF 2 scenes in their default pose.

trimesh drops the meshes at or below a camera's node, and ignores skins, morph weights and GPU instancing.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapenas.geometry.limits import check_face_count, check_nesting_depth, check_node_count
from shapenas.geometry.shape import Floats, Indices
from shapenas.readers.parsed import ParsedGeometry, drop_invisible_splats
from shapenas.readers.scenes.gltf_accessors import MESHOPT_EXTENSIONS, AccessorReader
from shapenas.readers.scenes.gltf_container import Json, parse_json, split_glb
from shapenas.readers.scenes.graph import IDENTITY, SceneNode, flatten_scene

_DRACO, _INSTANCING, _SPLATS = (
    "KHR_draco_mesh_compression",
    "EXT_mesh_gpu_instancing",
    "KHR_gaussian_splatting",
)
_VISIBILITY = "KHR_node_visibility"
_GEOMETRY_EXTENSIONS = (
    _DRACO,
    _INSTANCING,
    _SPLATS,
    _VISIBILITY,
    "KHR_mesh_quantization",
    *MESHOPT_EXTENSIONS,
)
# Prefixes of the extensions that change how a surface looks or moves, not where it is.
_APPEARANCE_EXTENSIONS = (
    "KHR_materials_",
    "KHR_texture_",
    "EXT_texture_",
    "KHR_lights_",
    "EXT_lights_",
    "KHR_animation_",
)
_POINTS, _TRIANGLES, _TRIANGLE_STRIP, _TRIANGLE_FAN = 0, 4, 5, 6


def read_glb(content: bytes) -> ParsedGeometry:
    """Parse the binary glTF file in `content`."""
    return _read_document(*split_glb(content), len(content))


def read_gltf(content: bytes) -> ParsedGeometry:
    """Parse the JSON glTF file in `content`, whose buffers must be embedded."""
    return _read_document(parse_json(content), memoryview(b""), len(content))


def _read_document(document: Json, binary_chunk: memoryview, file_size: int) -> ParsedGeometry:
    try:
        if isinstance(document.get("nodes"), dict):
            raise ValueError("it is glTF 1; export it as glTF 2")
        for extension in document.get("extensionsRequired", []):
            if extension not in _GEOMETRY_EXTENSIONS and not extension.startswith(_APPEARANCE_EXTENSIONS):
                raise ValueError(f"it uses the extension {extension}; export it again as plain triangles")
        with np.errstate(all="ignore"):
            builder = _SceneBuilder(document, AccessorReader(document, binary_chunk, file_size))
            geometry = flatten_scene(builder.build_scene())
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"its glTF structure is invalid ({type(error).__name__}: {error})") from error
    return replace(geometry, millimeters_per_unit=1000.0, up="y")


class _SceneBuilder:
    """Converts the default scene of `document` to a scene graph."""

    def __init__(self, document: Json, accessors: AccessorReader) -> None:
        self._document, self._accessors = document, accessors
        self._nodes: list[Json] = document.get("nodes", [])
        self._parents: dict[int, int] = {}
        for index, node in enumerate(self._nodes):
            for child in node.get("children", []):
                if child in self._parents:
                    raise ValueError("a node has two parents, which glTF forbids")
                self._parents[child] = index
        self._meshes: dict[tuple[Any, ...], list[ParsedGeometry]] = {}
        self._skinned_meshes: list[ParsedGeometry] = []
        self._instance_count = 0

    def build_scene(self) -> SceneNode:
        if scenes := self._document.get("scenes"):
            roots = dict.fromkeys(scenes[self._document.get("scene", 0)].get("nodes", []))
        else:
            roots = dict.fromkeys(index for index in range(len(self._nodes)) if index not in self._parents)
        children = [self._build_node(index, 1) for index in roots]
        # Only its joints place a skinned mesh: the transform of its own node is ignored.
        return SceneNode(meshes=self._skinned_meshes, children=children)

    def _build_node(self, index: int, depth: int) -> SceneNode:
        check_nesting_depth(depth)
        self._count_instances(1)
        source = self._nodes[index]
        extensions = source.get("extensions", {})
        if not extensions.get(_VISIBILITY, {}).get("visible", True):
            return SceneNode()
        node = SceneNode(_compute_node_matrix(source))
        node.children = [self._build_node(child, depth + 1) for child in source.get("children", [])]
        if "mesh" not in source:
            return node
        meshes = self._get_meshes(source)
        if "skin" in source:
            self._skinned_meshes += meshes
        elif attributes := extensions.get(_INSTANCING, {}).get("attributes"):
            names = [name for name in ("translation", "rotation", "scale") if name.upper() in attributes]
            columns = [self._accessors.read(attributes[name.upper()]) for name in names]
            self._count_instances(max(map(len, columns), default=0))
            instances = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
            node.children += [SceneNode(_compute_node_matrix(instance), meshes) for instance in instances]
        else:
            node.meshes = meshes
        return node

    def _count_instances(self, count: int) -> None:
        self._instance_count += count
        check_node_count(self._instance_count)

    def _get_meshes(self, node: Json) -> list[ParsedGeometry]:
        mesh = self._document["meshes"][node["mesh"]]
        weights = node.get("weights", mesh.get("weights", []))
        primitives = [primitive for primitive in mesh["primitives"] if "POSITION" in primitive["attributes"]]
        self._count_instances(len(primitives))
        if (key := (node["mesh"], node.get("skin"), *weights)) not in self._meshes:
            joint_matrices = self._compute_joint_matrices(node["skin"]) if "skin" in node else None
            self._meshes[key] = [
                self._read_primitive(primitive, weights, joint_matrices)
                for primitive in primitives
                if primitive.get("mode", _TRIANGLES) in (_POINTS, _TRIANGLES, _TRIANGLE_STRIP, _TRIANGLE_FAN)
            ]
        return self._meshes[key]

    def _read_primitive(
        self, primitive: Json, weights: Sequence[float], joint_matrices: Floats | None
    ) -> ParsedGeometry:
        attributes, mode = primitive["attributes"], primitive.get("mode", _TRIANGLES)
        decoded, indices = self._decode_draco(primitive)

        def read_attribute(name: str) -> NDArray[Any]:
            return decoded[name] if name in decoded else self._accessors.read(attributes[name])

        vertices = read_attribute("POSITION").astype(np.float64)
        if vertices.shape[1] != 3:
            raise ValueError(f"its positions have {vertices.shape[1]} coordinates, not 3")
        for weight, target in zip(weights, primitive.get("targets", []), strict=False):
            if weight and "POSITION" in target:
                vertices += weight * self._accessors.read(target["POSITION"])
        influence_count = sum(name.startswith("JOINTS_") for name in attributes)
        if joint_matrices is not None and influence_count:
            joints, joint_weights = (
                np.hstack([read_attribute(f"{prefix}_{index}") for index in range(influence_count)])
                for prefix in ("JOINTS", "WEIGHTS")
            )
            vertices = _apply_skin(vertices, joint_matrices, joints.astype(np.int64), joint_weights)
        if indices is not None:
            mode = _TRIANGLES
        elif "indices" in primitive:
            indices = self._accessors.read(primitive["indices"]).ravel().astype(np.int64)
        else:
            indices = np.arange(len(vertices))
        if mode != _POINTS:
            return ParsedGeometry(vertices, _assemble_triangles(indices, mode))
        if (opacity := f"{_SPLATS}:OPACITY") in attributes:
            return drop_invisible_splats(vertices[indices], read_attribute(opacity)[indices, 0])
        return ParsedGeometry(vertices[indices])

    def _decode_draco(self, primitive: Json) -> tuple[dict[str, NDArray[Any]], Indices | None]:
        """Return the compressed attributes of `primitive` by name, and the indices of its triangles."""
        if (extension := primitive.get("extensions", {}).get(_DRACO)) is None:
            return {}, None
        accessors, attributes = self._document["accessors"], primitive["attributes"]
        if "indices" in primitive:
            check_face_count(accessors[primitive["indices"]]["count"] // 3)
        mesh = self._accessors.decode_draco(extension, accessors[attributes["POSITION"]]["count"])
        decoded = {
            name: self._accessors.normalize(
                attributes[name], mesh.get_attribute_by_unique_id(unique_id)["data"]
            )
            for name, unique_id in extension["attributes"].items()
            if name.startswith(("POSITION", "JOINTS_", "WEIGHTS_"))
        }
        indices = np.asarray(getattr(mesh, "faces", []), np.int64).ravel()
        self._accessors.count_values(len(indices) + sum(values.size for values in decoded.values()))
        return decoded, indices if len(indices) else None

    def _compute_joint_matrices(self, skin_index: int) -> Floats:
        skin = self._document["skins"][skin_index]
        self._accessors.count_values(16 * len(skin["joints"]))
        matrices: Floats = self._world_matrices[skin["joints"]]
        if "inverseBindMatrices" in skin:
            inverses = self._accessors.read(skin["inverseBindMatrices"])[: len(matrices)]
            matrices = matrices @ inverses.reshape(-1, 4, 4).swapaxes(1, 2)
        return matrices

    @cached_property
    def _world_matrices(self) -> Floats:
        matrices = np.full((len(self._nodes), 4, 4), np.nan)
        stack = [(index, IDENTITY) for index in range(len(self._nodes)) if index not in self._parents]
        while stack:
            self._count_instances(1)
            index, parent_matrix = stack.pop()
            matrices[index] = parent_matrix @ _compute_node_matrix(self._nodes[index])
            stack += [(child, matrices[index]) for child in self._nodes[index].get("children", [])]
        return matrices


def _compute_node_matrix(node: Json) -> Floats:
    matrix = np.array(node["matrix"], np.float64).reshape(4, 4).T if "matrix" in node else IDENTITY
    if not node.keys() & {"translation", "rotation", "scale"}:
        return matrix
    x, y, z, w = quaternion = np.array(node.get("rotation", (0, 0, 0, 1)), np.float64)
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    rotation = IDENTITY[:3, :3] + 2 * (w * cross + cross @ cross) / (quaternion @ quaternion or 1)
    transform = IDENTITY.copy()
    transform[:3, :3], transform[:3, 3] = rotation * node.get("scale", 1), node.get("translation", 0)
    return matrix @ transform


def _apply_skin(vertices: Floats, joint_matrices: Floats, joints: Indices, weights: Floats) -> Floats:
    """Return `vertices` blended by the `joints` and `weights` (vertex, influence)."""
    weights = weights / weights.sum(axis=1, keepdims=True)
    is_bound = np.isfinite(weights).all(axis=1)  # Exporters leave some vertices without weights.
    skinned = np.zeros_like(vertices)
    for joint_indices, joint_weights in zip(joints.T, weights.T, strict=True):
        matrices = joint_matrices[np.where(joint_weights > 0, joint_indices, 0), :3]
        skinned += joint_weights[:, None] * (
            np.einsum("vij,vj->vi", matrices[..., :3], vertices) + matrices[..., 3]
        )
    return np.where(is_bound[:, None], skinned, vertices)


def _assemble_triangles(indices: Indices, mode: int) -> Indices:
    if mode == _TRIANGLES:
        if len(indices) % 3:
            raise ValueError(f"a list of triangles has {len(indices)} corners, which is no multiple of 3")
        return indices.reshape(-1, 3)
    faces = np.stack([indices[:-2], indices[1:-1], indices[2:]], axis=1)
    if mode == _TRIANGLE_FAN:
        faces[:, 0] = indices[:1]
    else:
        faces[1::2] = faces[1::2, ::-1]
    return faces
