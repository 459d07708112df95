import DracoPy
import meshopt
import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from shapenas import ShapeError
from shapenas.readers.scenes.gltf import read_glb
from tests.readers.writers import GlbBuilder, make_3mf, make_3mf_model, make_3mf_object, make_dae
from tests.support.solids import U_AREA, U_VERTICES

BOX = trimesh.creation.box(bounds=[(0, 0, 0), (1, 2, 3)])
VERTICES, FACES = np.asarray(BOX.vertices), np.asarray(BOX.faces)
BOX_OBJECT = make_3mf_object(VERTICES, FACES)


def put_below_camera(builder):
    builder.node["camera"] = 0
    builder.document["nodes"].append({"camera": 0, "children": [0]})
    builder.document.update(scenes=[{"nodes": [1]}], cameras=[{"type": "perspective"}])


def add_ignored_primitives(builder):
    attributes = {"POSITION": builder.add_accessor(9 * VERTICES)}
    builder.document["meshes"][0]["primitives"] += [
        {"attributes": {}},
        {"attributes": attributes, "mode": 0},
        {"attributes": attributes, "mode": 1},
    ]


def add_hidden_node(builder):
    builder.document["nodes"].append(
        {"mesh": 0, "scale": [9] * 3, "extensions": {"KHR_node_visibility": {"visible": False}}}
    )
    builder.document["scenes"][0]["nodes"].append(1)


def remove_scenes(builder):
    del builder.document["scenes"]


def add_dangling_material(builder):
    builder.primitive["material"] = 7


def quantize(builder):
    padded = np.column_stack([VERTICES * 85, np.zeros(8)])
    index = builder.primitive["attributes"]["POSITION"] = builder.add_accessor(
        padded, "uint8", type="VEC3", normalized=True
    )
    builder.document["bufferViews"][index]["byteStride"] = 4
    builder.document["extensionsRequired"] = ["KHR_mesh_quantization"]
    builder.node["scale"] = [3] * 3


def make_sparse(builder):
    sparse = {
        "count": 7,
        "indices": {"bufferView": builder.add_view(bytes(range(1, 8))), "componentType": 5121},
        "values": {"bufferView": builder.add_view(VERTICES[1:].astype("<f4").tobytes())},
    }
    del builder.document["accessors"][0]["bufferView"]
    builder.document["accessors"][0]["sparse"] = sparse


def add_morph(builder):
    builder.primitive["attributes"]["POSITION"] = builder.add_accessor(VERTICES / 2)
    builder.primitive["targets"] = [{"POSITION": builder.add_accessor(2 * VERTICES)}]
    builder.document["meshes"][0]["weights"] = [0.25]


def add_skin(builder):
    # The joint's world matrix scales by 4 and its inverse bind matrix by 1/2; the mesh is half-size.
    builder.primitive["attributes"] = {
        "POSITION": builder.add_accessor(VERTICES / 2 + 1),
        "JOINTS_0": builder.add_accessor([[1, 0, 0, 0]] * 8, "uint8"),
        "WEIGHTS_0": builder.add_accessor([[255, 0, 0, 0]] * 8, "uint8", normalized=True),
    }
    inverse = np.diag([0.5, 0.5, 0.5, 1])
    inverse[:3, 3] = -0.5
    inverses = builder.add_accessor([np.eye(4).ravel(), inverse.T.ravel()])
    builder.document["nodes"] += [{"scale": [2] * 3, "children": [2]}, {"scale": [2] * 3}]
    builder.document["skins"] = [{"joints": [1, 2], "inverseBindMatrices": inverses}]
    builder.node.update(skin=0, scale=[1, 5, 1])


def compress_with_draco(builder):
    content = DracoPy.encode(VERTICES, FACES, quantization_bits=24)
    extension = {"bufferView": builder.add_view(content), "attributes": {"POSITION": 0}}
    builder.primitive["extensions"] = {"KHR_draco_mesh_compression": extension}
    builder.document["extensionsRequired"] = ["KHR_draco_mesh_compression"]
    for accessor in builder.document["accessors"]:
        del accessor["bufferView"]


def compress_with_meshopt(builder):
    views = builder.document["bufferViews"]
    filtered = meshopt.encode_filter_exp(VERTICES, 20)
    for index, array, stride, fields in (
        (0, filtered, 12, {"mode": "ATTRIBUTES", "filter": "EXPONENTIAL"}),
        (1, FACES.astype(np.uint32).ravel(), 4, {"mode": "TRIANGLES"}),
    ):
        view = builder.add_view(
            meshopt.encode_gltf_buffer(array, fields["mode"]), count=len(array), byteStride=stride
        )
        views[index].update(buffer=1, extensions={"EXT_meshopt_compression": views[view] | fields})
    builder.document["buffers"] = [{"byteLength": len(builder.data)}, {"byteLength": 999}]
    builder.document["extensionsRequired"] = ["EXT_meshopt_compression"]


GLB_EDITS = [
    put_below_camera,
    add_ignored_primitives,
    add_hidden_node,
    remove_scenes,
    add_dangling_material,
    quantize,
    make_sparse,
    add_morph,
    add_skin,
    compress_with_draco,
    compress_with_meshopt,
]


def make_edited_box(edit):
    edit(builder := GlbBuilder(VERTICES, FACES))
    return builder.to_bytes()


@pytest.mark.parametrize("edit", GLB_EDITS)
def test_glb_gives_same_box_for_each_feature(edit):
    mesh = read_glb(make_edited_box(edit) + b"trailing bytes")
    corners = mesh.vertices[mesh.faces]
    assert np.allclose([corners.min(axis=(0, 1)), corners.max(axis=(0, 1))], BOX.bounds, atol=1e-5)
    assert trimesh.triangles.area(corners).sum() == pytest.approx(BOX.area, rel=1e-5)


def test_glb_is_y_up_and_in_meters(load_content):
    shape = load_content("box.glb", GlbBuilder(VERTICES, FACES).to_bytes(), up="x")
    assert shape.has_units
    assert shape.dimensions == pytest.approx([1000, 3000, 2000])


@pytest.mark.parametrize(("mode", "indices"), [(5, [0, 1, 3, 2]), (6, [0, 1, 2, 3])])
def test_glb_reads_strips_and_fans(load_content, mode, indices):
    builder = GlbBuilder([(0, 0, 0), (2, 0, 0), (3, 1, 0), (0, 1, 0)], indices)
    builder.primitive["mode"] = mode
    assert load_content("quad.glb", builder.to_bytes()).area == pytest.approx(2.5)


def test_glb_expands_gpu_instances(load_content):
    builder = GlbBuilder(VERTICES, FACES)
    attributes = {
        "TRANSLATION": builder.add_accessor([(0, 0, 0), (4, 0, 0)]),
        "SCALE": builder.add_accessor([(1, 1, 1), (2, 2, 2)]),
    }
    builder.node["extensions"] = {"EXT_mesh_gpu_instancing": {"attributes": attributes}}
    shape = load_content("instances.glb", builder.to_bytes())
    assert (shape.dimensions[0], shape.area) == pytest.approx((6000, 5 * BOX.area))


@given(seed=st.integers(0, 999))
def test_glb_node_transforms_match_trimesh(seed):
    rng, builder = np.random.default_rng(seed), GlbBuilder(VERTICES, FACES)
    builder.document["nodes"] += [{"children": [0, 2]}, {"mesh": 0}]
    builder.document["scenes"] = [{"nodes": [1]}]
    for node in builder.document["nodes"]:
        node["rotation"] = Rotation.random(rng=rng).as_quat().tolist()
        node["translation"], node["scale"] = rng.normal(size=(2, 3)).tolist()
    scene = trimesh.load_scene(trimesh.util.wrap_as_stream(builder.to_bytes()), "glb", process=False)
    assert np.allclose(read_glb(builder.to_bytes()).vertices, scene.to_mesh().vertices)


def test_3mf_applies_components_parts_and_units(load_content):
    components = (
        '<component p:path="/3D/box.model" objectid="1"/>'
        '<component p:path="/3D/box.model" objectid="1" transform="0 1 0 -1 0 0 0 0 1 9 0 0"/>'
    )
    support = make_3mf_object(9 * VERTICES, FACES, 'id="2" type="support"')
    objects = f'<object id="1"><components>{components}</components></object>{support}'
    model = make_3mf_model(objects, '<item objectid="1"/><item objectid="2"/>', unit="inch")
    shape = load_content("part.3mf", make_3mf(model, {"3D/box.model": make_3mf_model(BOX_OBJECT, "")}))
    assert shape.dimensions == pytest.approx(25.4 * np.array([9, 2, 3]))
    assert shape.area == pytest.approx(2 * BOX.area)


CONTROLLER = (
    '<library_controllers><controller id="skin"><skin source="#part"><bind_shape_matrix>'
    "1 0 0 5 0 1 0 0 0 0 1 0 0 0 0 1</bind_shape_matrix></skin></controller></library_controllers>"
)
DANGLING_MATERIAL = (
    '<instance_light url="#gone"/><instance_geometry url="#part"><bind_material><technique_common>'
    '<instance_material symbol="a" target="#gone"/></technique_common></bind_material></instance_geometry>'
)
EQUIVALENT_DAE_FILES = {
    "plain": make_dae(),
    "version_1_5": make_dae().replace("2005/11", "2008/03"),
    "trailing_bytes": make_dae() + "\0\0",
    "decimal_commas": make_dae([(f"{x},0", y, z) for x, y, z in U_VERTICES]),
    "dangling_material": make_dae(nodes=DANGLING_MATERIAL),
    "skinned": make_dae(libraries=CONTROLLER, nodes='<instance_controller url="#skin"/>'),
    "instanced": make_dae(
        libraries='<library_nodes><node id="a"><instance_geometry url="#part"/></node></library_nodes>',
        nodes='<instance_node url="#a"/>',
    ),
    "scaled": make_dae(
        np.divide(U_VERTICES, 2), nodes='<scale>2 2 2</scale><instance_geometry url="#part"/>'
    ),
}


@pytest.mark.parametrize("name", EQUIVALENT_DAE_FILES)
def test_dae_gives_same_concave_solid_for_each_feature(load_content, name):
    shape = load_content("part.dae", EQUIVALENT_DAE_FILES[name])
    assert (*shape.dimensions, shape.area) == pytest.approx((3, 3, 2, U_AREA))
    assert not shape.has_units


@pytest.mark.parametrize(
    ("tool", "axis", "up", "expected_height"),
    [
        ("Maya", "Y_UP", "z", 30),
        ("", "Y_UP", "z", 20),
        ("VCGLib | MeshLab", "Y_UP", "y", 30),
        ("", "Z_UP", "y", 20),
    ],
)
def test_dae_trusts_up_axis_unless_it_is_converter_default(load_content, tool, axis, up, expected_height):
    asset = f"<contributor><authoring_tool>{tool}</authoring_tool></contributor>"
    asset += f'<unit meter="0.01"/><up_axis>{axis}</up_axis>'
    assert load_content("part.dae", make_dae(asset=asset), up).dimensions[2] == pytest.approx(expected_height)


def make_doubling_3mf(level_count):
    objects = "".join(
        f'<object id="{level + 1}"><components>{f'<component objectid="{level}"/>' * 2}</components></object>'
        for level in range(1, level_count)
    )
    return make_3mf(make_3mf_model(BOX_OBJECT + objects, f'<item objectid="{level_count}"/>'))


def make_doubling_dae(level_count):
    nodes = '<node id="n0"><instance_geometry url="#part"/></node>' + "".join(
        f'<node id="n{level + 1}">{f'<instance_node url="#n{level}"/>' * 2}</node>'
        for level in range(level_count)
    )
    return make_dae(
        libraries=f"<library_nodes>{nodes}</library_nodes>", nodes=f'<instance_node url="#n{level_count}"/>'
    )


def repeat_large_mesh(builder):
    builder.primitive["indices"] = builder.add_accessor(np.tile(FACES, (1000, 1)).reshape(-1, 1), "uint8")
    builder.document.update(nodes=[{"mesh": 0}] * 2000, scenes=[])


def inflate_meshopt_count(builder):
    compress_with_meshopt(builder)
    builder.document["bufferViews"][0]["extensions"]["EXT_meshopt_compression"]["count"] = 10**9


def truncate_draco_data(builder):
    compress_with_draco(builder)
    builder.document["bufferViews"][-1]["byteLength"] -= 30


CYCLE = '<object id="1"><components><component objectid="1"/></components></object>'
INVALID_FILES = {
    "extension.glb": (
        make_edited_box(lambda builder: builder.document.update(extensionsRequired=["X_y"])),
        "X_y",
    ),
    "missing_mesh.glb": (
        make_edited_box(lambda builder: builder.node.update(mesh=3)),
        "structure is invalid",
    ),
    "instances.glb": (make_edited_box(repeat_large_mesh), "limit of 20,000,000"),
    "meshopt.glb": (make_edited_box(inflate_meshopt_count), "over the limit"),
    "draco.glb": (make_edited_box(truncate_draco_data), "Draco"),
    "index.glb": (GlbBuilder(VERTICES[:7], FACES).to_bytes(), "out of range"),
    "truncated.3mf": (make_3mf(make_3mf_model(BOX_OBJECT))[:-30], "truncated"),
    "missing_object.3mf": (make_3mf(make_3mf_model(BOX_OBJECT, '<item objectid="5"/>')), "does not define"),
    "cycle.3mf": (make_3mf(make_3mf_model(CYCLE)), "cycle"),
    "doubling.3mf": (make_doubling_3mf(40), "limit of 1,000,000"),
    "deep.3mf": (make_3mf("<a>" * 300), "limit of 200"),
    "truncated.dae": (make_dae()[:-30], "truncated"),
    "missing_geometry.dae": (make_dae(nodes='<instance_geometry url="#gone"/>'), "gone"),
    "nan.dae": (make_dae([("NaN", 0, 0), *U_VERTICES[1:]]), "NaN"),
    "doubling.dae": (make_doubling_dae(40), "limit of 1,000,000"),
    "deep.dae": (make_dae(nodes="<node>" * 300 + "</node>" * 300), "limit of 200"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_load_shape_reports_cause_for_invalid_scene(load_content, name):
    content, expected_cause = INVALID_FILES[name]
    with pytest.raises(ShapeError) as caught:
        load_content(name, content)
    assert expected_cause in caught.value.cause
