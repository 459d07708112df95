import io
import json
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import trimesh
from scipy.io import savemat

from shapenas import ShapeError, load_shape, voxelize
from shapenas.readers.registry import parse_shape
from tests.support.solids import (
    U_AREA,
    U_POLYGONS,
    U_VERTICES,
    assert_same_inputs,
    format_rows,
    make_binary_ply,
    make_binvox,
    make_obj_text,
    make_off_text,
    make_ply_header,
    make_ply_text,
    make_step_text,
    make_stl_text,
)


def make_relative_obj():
    return "".join(
        format_rows((U_VERTICES[i] for i in polygon), "v ") + format_rows([range(-len(polygon), 0)], "f ")
        for polygon in U_POLYGONS
    )


def make_big_endian_ply():
    """Big-endian doubles among other properties, and an element that is not ours before the faces."""
    header = (
        "ply\nformat binary_big_endian 1.0\ncomment end_header is later\nelement vertex 16\n"
        "property uchar red\nproperty double z\nproperty double y\nproperty double x\n"
        "element edge 1\nproperty list int short ends\nelement face 10\n"
        "property list ushort uint vertex_index\nproperty list uchar float texcoord\nend_header\n"
    )
    vertices = b"".join(b"\n" + np.array(vertex[::-1], ">f8").tobytes() for vertex in U_VERTICES)
    faces = b"".join(bytes([0, len(p)]) + np.array(p, ">u4").tobytes() + b"\1" + bytes(4) for p in U_POLYGONS)
    return header.encode() + vertices + bytes([0, 0, 0, 2, 0, 0, 0, 1]) + faces


def add_decimal_commas(text, keyword):
    return re.sub(rf"{keyword}(\d)", rf"{keyword}\1,0", text)


EQUIVALENT_FILES = {
    "rich.ply": make_big_endian_ply(),
    "one_line.ply": make_ply_header("ascii", 10)
    + make_ply_text().partition("end_header\n")[2].replace("\n", " "),
    "utf16.ply": make_ply_text().encode("utf-16"),
    "polygons.stl": make_stl_text(),
    "upper_case.STL": "\ufeff" + make_stl_text().upper().replace("\n", "\r\n"),
    "one_line.stl": make_stl_text().replace("\n", " "),
    "two_solids.stl": make_stl_text(U_POLYGONS[:3])
    + make_stl_text(U_POLYGONS[3:]).replace(" u\n", " vertex loop\n"),
    "utf16.stl": make_stl_text().encode("utf-16"),
    "free_form.off": "OFF 16 10 0\n" + make_off_text().split("\n", 2)[2].replace("\n", " "),
    "lines_and_points.obj": make_obj_text() + "v 90 0 0\nl 1 17\np 17\n",
    "faceted.step": make_step_text(),
    "glued.off": make_off_text().replace("OFF\n", "OFF"),
    "windows.OFF": "\ufeff" + make_off_text().replace("\n", "\r\n"),
    "comments.off": make_off_text().replace("\n", " # größe\n\n"),
    "tabs.off": make_off_text().replace(" ", "\t"),
    "colours.off": "COFF\n16 10 0\n"
    + format_rows((*v, 1, 0, 0, 1) for v in U_VERTICES)
    + format_rows([len(p), *p, 0.5, 0.5, 0.5] for p in U_POLYGONS),
    "stray.off": make_off_text([*U_VERTICES, (900, 0, 0)]),
    "flipped.off": make_off_text(polygons=[polygon[::-1] for polygon in U_POLYGONS]),
    "far.off": make_off_text([(x / 8 + 5e6, y / 8 - 7e6, z / 8) for x, y, z in U_VERTICES]),
    "old_mac.off": make_off_text().replace("\n", "\r"),
    "no_break_spaces.obj": make_obj_text().replace(" ", "\u00a0"),
    "utf16_no_mark.obj": make_obj_text().encode("utf-16-le"),
    "plain.obj": make_obj_text(),
    "no_last_newline.obj": make_obj_text().rstrip(),
    "windows.ply": make_ply_text().replace("\n", "\r\n") + "\r\n",
    "bom.obj": "\ufeff" + make_obj_text(),
    "utf16.obj": make_obj_text().encode("utf-16"),
    "latin1.obj": ("# pièce\no Stück\n" + make_obj_text()).encode("latin-1"),
    "relative.obj": make_relative_obj(),
    "textured.obj": "mtllib gone.mtl\nvt 0 0\nvn 0 0 1\n"
    + format_rows(U_VERTICES, "v ")
    + format_rows(([f"{i + 1}/1/1" for i in p] for p in U_POLYGONS), "f "),
    "continued.obj": make_obj_text().replace("f 1 2 ", "f 1 2 \\\n"),
    "polygons.ply": make_ply_text(),
    "mixed_sizes.ply": make_binary_ply(U_POLYGONS),
    "shift_jis.obj": ("# 部品の表\n" + make_obj_text()).encode("shift_jis"),
    "utf32.obj": make_obj_text().encode("utf-32"),
    "decimal_commas.obj": add_decimal_commas(make_obj_text(), "v "),
    "decimal_commas.stl": add_decimal_commas(make_stl_text(), "vertex "),
    "decimal_commas.off": make_off_text([(f"{x},0", y, z) for x, y, z in U_VERTICES]),
    "decimal_commas.ply": make_ply_text().replace("\n3 3 2\n", "\n3,0 3,0 2,0\n"),
    "no_end.stl": make_stl_text().removesuffix("endsolid u\n"),
    "null_in_name.stl": make_stl_text().replace("solid u", "solid \0\0", 1),
    "trailer.stl": make_stl_text() + "written by hand\n\x1a",
    "trailer.off": make_off_text() + "written by hand\n\0\0",
    "trailer.obj": make_obj_text() + "\0" * 99,
    "trailer.ply": make_ply_text() + "written by hand\n",
    "binary_trailer.ply": make_binary_ply(U_POLYGONS) + b"\xfe\xed\xfa\xce",
    "binary_padding.ply": make_binary_ply(U_POLYGONS) + bytes(512),
    **{f"count_{count}.off": make_off_text().replace("16 10", f"16 {count}") for count in (0, 9, 11)},
    **{f"count_{count}.ply": make_ply_text().replace("face 10", f"face {count}") for count in (0, 9, 11)},
    **{
        f"binary_count_{count}.ply": make_binary_ply(U_POLYGONS).replace(b"face 10", b"face %d" % count)
        for count in (0, 9, 2_000_000_000)
    },
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_load_shape_gives_same_inputs_for_equivalent_files(load_content, name):
    shape = load_content(name, EQUIVALENT_FILES[name])
    assert shape.area * (3 / shape.scale) ** 2 == pytest.approx(U_AREA)
    assert_same_inputs(shape, load_content("clean.off", make_off_text()))


@pytest.mark.parametrize("file_type", ["stl", "stl_ascii", "ply", "glb"])
def test_load_shape_gives_same_inputs_for_trimesh_exports(load_content, file_type):
    clean = load_content("clean.off", make_off_text())
    x, y, z = clean.vertices.T * 3
    mesh = trimesh.Trimesh(np.stack([x, z, -y] if file_type == "glb" else [x, y, z], axis=1), clean.faces)
    assert_same_inputs(load_content(f"part.{file_type[:3]}", mesh.export(file_type=file_type)), clean)


def test_inputs_ignore_duplicate_faces(load_content):
    assert_same_inputs(
        load_content("twice.off", make_off_text(polygons=2 * U_POLYGONS)),
        load_content("clean.off", make_off_text()),
    )


@pytest.mark.parametrize("up", ["x", "y", "z", "-x", "-y", "-z"])
def test_up_axis_rotates_to_z_without_reflection(tmp_path, up):
    tip = np.roll([-5 if "-" in up else 5, 0, 0], "xyz".index(up[-1]))
    corners = np.array([[0.1, 0.2, 0], [0, 0.1, 0.3], [0.2, 0, 0.1], tip])
    (tmp_path / "spike.off").write_text(make_off_text(corners.tolist(), [[0, 1, 3], [1, 2, 3]]))
    rotated = load_shape(tmp_path / "spike.off", up.upper()).vertices
    assert rotated[3, 2] == pytest.approx(0.5)
    assert np.linalg.det(rotated[1:] - rotated[0]) * np.linalg.det(corners[1:] - corners[0]) > 0


def test_gltf_reads_only_buffers_inside_its_directory(load_content, tmp_path):
    files = trimesh.exchange.gltf.export_gltf(
        trimesh.Scene(trimesh.creation.box((1, 5, 2))), merge_buffers=True
    )
    scene = json.loads(files.pop("model.gltf"))
    (tmp_path / "in").mkdir()
    (buffer,) = files.values()
    for directory in (tmp_path, tmp_path / "in"):
        (directory / "my data.bin").write_bytes(buffer)

    def load_with(uri):
        scene["buffers"][0]["uri"] = uri
        return load_content("in/part.gltf", json.dumps(scene))

    assert np.ptp(load_with("my%20data.bin").vertices, axis=0) == pytest.approx([0.2, 0.4, 1])
    (tmp_path / "in/link.bin").symlink_to(tmp_path / "my data.bin")
    for uri in ("../my data.bin", str(tmp_path / "my data.bin"), "link.bin", "file:my data.bin"):
        with pytest.raises(ShapeError, match="outside its directory"):
            load_with(uri)
    with pytest.raises(ShapeError, match=r"part\.gltf: it needs gone\.bin"):
        load_with("gone.bin")


def save_to_bytes(save, value):
    save(content := io.BytesIO(), value)
    return content.getvalue()


def test_voxelize_preserves_stored_grids_in_every_format(load_content):
    grids = voxelize(load_content("clean.off", make_off_text()))
    first = {"a.binvox": make_binvox(grids[0]), "a.npy": save_to_bytes(np.save, grids[0].astype("f4"))}
    for name, content in (
        first | {"a.mat": save_to_bytes(savemat, {"instance": grids[0].astype("i1")})}
    ).items():
        assert (voxelize(load_content(name, content), 1) == grids[:1]).all()
    assert (voxelize(load_content("all.npy", save_to_bytes(np.save, grids))) == grids).all()
    finer = load_content("fine.npy", save_to_bytes(np.save, grids[0].repeat(2, 0).repeat(2, 1).repeat(2, 2)))
    assert (voxelize(finer) & grids).sum() / (voxelize(finer) | grids).sum() > 0.9


def test_binary_ply_triangulates_concave_polygons(load_content):
    assert load_content("caps.ply", make_binary_ply(U_POLYGONS[:2])).area == pytest.approx(14)


def test_load_shape_accepts_leading_degenerate_faces(load_content):
    shape = load_content("lines_first.off", make_off_text(polygons=[[0, 1, 1]] * 1000 + [[0, 1, 2]]))
    assert shape.area == pytest.approx(4.5)


def test_glb_applies_node_transforms(load_content):
    scene = trimesh.Scene()
    for offset in (0, 9):
        scene.add_geometry(
            trimesh.creation.box(), transform=trimesh.transformations.translation_matrix((offset, 0, 0))
        )
    shape = load_content("two.glb", scene.export(file_type="glb"))
    assert (shape.scale, shape.area) == pytest.approx((10, 12))


def make_edited_glb(edit):
    return trimesh.exchange.gltf.export_glb(trimesh.Scene(CUBE), tree_postprocessor=edit)


def nest_nodes(scene):
    scene["nodes"] = [{"children": [index + 1]} for index in range(300)] + [{"mesh": 0}]
    scene["scenes"] = [{"nodes": [0]}]


def multiply_instances(scene):
    scene["meshes"][0]["primitives"] *= 2000
    scene["nodes"] = [{"mesh": 0}] * 2000
    scene["scenes"] = [{"nodes": list(range(2000))}]


CUBE = trimesh.creation.box()
ASCII_STL = CUBE.export(file_type="stl_ascii")
INVALID_FILES = {
    "overcounted.ply": (make_binary_ply(U_POLYGONS[:9]).replace(b"face 9", b"face 2000000000"), "truncated"),
    "overcounted.stl": (bytes(80) + b"\xff" * 4 + bytes(50), "miscounted"),
    "overcounted.npy": (
        save_to_bytes(np.save, np.ones((9, 9, 9))).replace(b"(9, 9, 9), }      ", b"(999, 999, 999), }"),
        "truncated",
    ),
    "overcounted.glb": (
        make_edited_glb(lambda scene: scene["accessors"][0].update(count=10**9)),
        "truncated",
    ),
    "huge.binvox": (b"#binvox 1\ndim 9000 9000 9000\ndata\n\1\1", "limit of 512"),
    "truncated.binvox": (make_binvox(np.ones((4, 4, 4)))[:-8], "60 of 64 voxels"),
    "distances.npy": (save_to_bytes(np.save, np.linspace(-1, 1, 64).reshape(4, 4, 4)), "threshold"),
    "deep.glb": (make_edited_glb(nest_nodes), "limit of 200"),
    "cycle.glb": (
        make_edited_glb(
            lambda scene: scene.update(nodes=[{"children": [0], "mesh": 0}], scenes=[{"nodes": [0]}])
        ),
        "cycle",
    ),
    "copies.glb": (make_edited_glb(multiply_instances), "limit of 1,000,000"),
    "nan.stl": (make_stl_text().replace("vertex 0 0 0", "vertex nan 0 0"), "NaN"),
    "nan.ply": (make_ply_text().replace("\n0 0 0\n", "\ninf 0 0\n"), "NaN"),
    "gap.step": (make_step_text().replace("\n#3=", "\n#999="), "damaged"),
    "empty.obj": ("", "empty"),
    "pointer.stl": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS"),
    "truncated.off": (make_off_text()[:-40], "truncated"),
    "truncated_in_a_line.off": (make_off_text()[:-4], "incomplete"),
    "overcounted.off": (make_off_text().replace("16 10", "2000000000 10"), "truncated"),
    "nan.off": (make_off_text([("nan", 0, 0), *U_VERTICES[1:]]), "NaN"),
    "fraction_index.off": (make_off_text(polygons=[[0, 1, 2.5]]), "'3 0 1 2.5'"),
    "wrapping_index.off": (make_off_text(polygons=[[0, 1, 2**64 + 2]]), "not numbers"),
    "index.off": (make_off_text(polygons=[[0, 1, 16]]), "out of range"),
    "negative.off": (make_off_text(polygons=[[0, 1, -1]]), "out of range"),
    "points.off": (make_off_text(polygons=[]), "no faces"),
    "line.off": (make_off_text([(0, 0, 0), (1, 1, 1), (2, 2, 2)], [[0, 1, 2]]), "no area"),
    "truncated.obj": (make_obj_text().partition(" 13 14")[0], "seems truncated"),
    "short_line.ply": (make_ply_text().replace("4 1 2 10 9", "4 1 2 10"), "truncated"),
    "zero_index.obj": (make_obj_text() + "f 0 1 2\n", "out of range"),
    "truncated.stl": (CUBE.export(file_type="stl")[:-30], "truncated"),
    "truncated_text.stl": (ASCII_STL[:-200], "truncated"),
    "truncated_second_solid.stl": (ASCII_STL + "\n" + ASCII_STL[:-200], "truncated"),
    "truncated.ply": (make_ply_text().rsplit("\n", 3)[0], "truncated"),
    "truncated_in_a_line.ply": (make_ply_text()[:-3], "truncated"),
    "truncated_binary.ply": (CUBE.export(file_type="ply")[:-5], "truncated"),
    "few_points.ply": (trimesh.PointCloud(U_VERTICES).export(file_type="ply"), "no faces"),
    "truncated.glb": (CUBE.export(file_type="glb")[:-20], "truncated"),
    "page.glb": ("<html>404</html>", "not a binary glTF"),
    "truncated.step": ("ISO-10303-21;", "truncated"),
    "missing_face.off": (make_off_text().rsplit("\n", 2)[0] + "\n", "truncated"),
    "missing_face.stl": (make_stl_text(U_POLYGONS[:9]).removesuffix("endsolid u\n"), "truncated"),
    "missing_facet.stl": (CUBE.export(file_type="stl")[:-50], "truncated"),
    "missing_double_sided_face.stl": (
        make_stl_text(2 * U_POLYGONS[:9]).removesuffix("endsolid u\n"),
        "truncated",
    ),
    "started_solid.stl": (make_stl_text() + "solid second\n", "truncated"),
    "undercounted_vertices.off": (make_off_text().replace("16 10", "15 10"), "longer than declared"),
    "truncated_vertices.obj": (make_obj_text()[:103], "truncated"),
    "textured_vertices.obj": (format_rows(U_VERTICES, "v ") + "vt 0 0\n", "not a point cloud"),
    "part.fbx": ("Kaydara", "type is not one of"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_load_shape_reports_path_and_cause_for_invalid_file(load_content, name):
    content, cause = INVALID_FILES[name]
    with pytest.raises(ShapeError) as caught:
        load_content(name, content)
    assert name in str(caught.value) and cause in caught.value.cause


def test_missing_file_raises_picklable_shape_error(tmp_path):
    with pytest.raises(ShapeError, match="cannot be opened") as caught:
        load_shape(tmp_path / "gone.stl")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.skipif(
    "SHAPENAS_MESHES" not in os.environ, reason="SHAPENAS_MESHES names no directory of odd and bad files"
)
def test_load_shape_reads_or_rejects_collected_files():
    directory = Path(os.environ["SHAPENAS_MESHES"])
    for path in (directory / "bad").iterdir():
        with pytest.raises(ShapeError, match=path.name):
            load_shape(path)
    for path in (directory / "odd").iterdir():
        assert_same_inputs(load_shape(path), load_shape(directory / "odd" / "clean.off"))
    public = {path.name: load_shape(path) for path in directory.glob("public/[at]*_*")}
    assert public["assimp_concave_polygon.obj"].area == pytest.approx(0.2455, abs=1e-4)
    assert public["trimesh_wallhole.obj"].area == pytest.approx(721.42, abs=0.01)


@pytest.mark.parametrize("trailer", [b"", b"\r\n", bytes(700), b"color table " * 25, b"\xff" * 100], ids=len)
@pytest.mark.parametrize("declared_count", [0, 5, 12])
def test_binary_stl_reads_all_facets_despite_low_count_and_trailer(load_content, declared_count, trailer):
    content = CUBE.export(file_type="stl")
    edited = content[:80] + declared_count.to_bytes(4, "little") + content[84:] + trailer
    assert load_content("part.stl", edited).area == pytest.approx(6)


def test_binary_stl_with_high_count_needs_closed_surface(load_content):
    content = CUBE.export(file_type="stl")
    overcounted = content[:80] + (99).to_bytes(4, "little") + content[84:]
    assert load_content("closed.stl", overcounted).area == pytest.approx(6)
    with pytest.raises(ShapeError, match="truncated"):
        load_content("open.stl", overcounted[:-50])


def test_binvox_ignores_trailing_text(load_content):
    grid = np.random.default_rng(0).random((4, 4, 4)) < 0.5
    assert np.array_equal(load_content("a.binvox", make_binvox(grid) + b"\r\n").grids[0], grid)


def test_porous_grid_is_pooled_to_bound_its_mesh(load_content):
    grid = np.indices((112, 112, 112)).sum(axis=0) % 2 == 0  # 8.4 million faces
    shape = load_content("lattice.npy", save_to_bytes(np.save, grid))
    assert len(shape.faces) == 12 * 56**2
    assert shape.dimensions == pytest.approx([112, 112, 112])


def test_parse_shape_joins_parts_in_file_coordinates():
    contents = {
        Path("a.off"): make_off_text().encode(),
        Path("b.off"): make_off_text([(x + 7, y, z) for x, y, z in U_VERTICES]).encode(),
        Path("c.xyz"): b"1 2 3\n",
    }
    shape = parse_shape(list(contents)[:2], contents.__getitem__, "z")
    assert (*shape.dimensions, shape.area) == pytest.approx((10, 3, 2, 2 * U_AREA))
    with pytest.raises(ShapeError, match="parts differ"):
        parse_shape(list(contents), contents.__getitem__, "z")
