import io

import h5py
import numpy as np
import pytest
import trimesh

from shapenas import Shape, ShapeError
from shapenas.data.discovery.directories import find_shape_files
from shapenas.geometry.point_clouds import reconstruct_surface
from tests.readers.writers import GlbBuilder, make_hdf5, make_las, make_npy, make_pcd
from tests.support.solids import format_rows, make_off_text

TORUS = trimesh.creation.torus(1, 0.4)
POINTS = (64 * trimesh.sample.sample_surface_even(TORUS, 400, seed=0)[0]).round() / 8  # exact in any format
COUNT = len(POINTS)
COLORED_POINTS = np.hstack([POINTS, np.full_like(POINTS, 255)])
NUMBERED_POINTS = np.column_stack([np.arange(COUNT), POINTS])
TEXT = format_rows(POINTS)
REVERSED_TEXT = format_rows(POINTS[:, ::-1])
SPLATS = np.vstack(
    [np.column_stack([POINTS, [(3, 0)] * COUNT]), np.column_stack([POINTS + 4, [(-6, 0)] * COUNT])]
)
FACE_ELEMENT = b"element face %d\nproperty list uchar int vertex_indices\nend_header"


def make_cloud_ply(encoding):
    return trimesh.PointCloud(POINTS).export(file_type="ply", encoding=encoding)


def make_splat_ply():
    properties = "".join(f"property float {name}\n" for name in ("x", "y", "z", "opacity", "scale_0"))
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(SPLATS)}\n{properties}end_header\n"
    return header.encode() + SPLATS.astype("<f4").tobytes()


def make_splat_glb():
    builder = GlbBuilder(SPLATS[:, [0, 2, 1]] * [1, 1, -1])
    builder.primitive["attributes"]["KHR_gaussian_splatting:OPACITY"] = builder.add_accessor(
        SPLATS[:, 3:4] > 0
    )
    return builder.to_bytes()


def make_external_hdf5():
    with h5py.File(file := io.BytesIO(), "w") as root:
        root.create_dataset("points", (COUNT, 3), "f8", external=[("other.bin", 0, 24 * COUNT)])
    return file.getvalue()


def make_unallocated_hdf5():
    with h5py.File(file := io.BytesIO(), "w") as root:
        root.create_dataset("points", (10**9, 3), "f8", chunks=True)
    return file.getvalue()


def assert_same_surface(shape, points):
    expected = Shape.from_mesh(*reconstruct_surface(points)[:2])
    assert np.array_equal(shape.vertices, expected.vertices)
    assert np.array_equal(shape.faces, expected.faces)


EQUIVALENT_FILES = {
    "plain.xyz": TEXT,
    "colors.XYZ": format_rows(COLORED_POINTS),
    "tabs.xyz": "\ufeff" + TEXT.replace(" ", "\t").replace("\n", "\r\n"),
    "commas.xyz": "x,y,z\n" + TEXT.replace(" ", ","),
    "spaced_commas.xyz": TEXT.replace(" ", ", "),
    "mismatched_header.xyz": "x,y,z\n" + TEXT,
    "excel.xyz": "X;Y;Z\n" + TEXT.replace(" ", ";").replace(".", ","),
    "decimal_commas.xyz": TEXT.replace(".", ","),
    "counted.xyz": f"# scan 2\n//X Y Z\n{COUNT}\n{TEXT}\n",
    "prose.xyz": f"# columns are x y z\n{format_rows(COLORED_POINTS)}",
    "trailer.xyz": TEXT + "END\n",
    "utf16.xyz": TEXT.encode("utf-16"),
    "named_index.xyz": "id,x,y,z\n" + format_rows(NUMBERED_POINTS[::-1]).replace(" ", ","),
    "unnamed_index.txt": format_rows(NUMBERED_POINTS),
    "pandas.csv": ",x,y,z\n" + format_rows(NUMBERED_POINTS).replace(" ", ","),
    "reversed.asc": "//Z Y X\n" + REVERSED_TEXT,
    "comment_header.txt": "# z [m] y [m] x [m]\n" + REVERSED_TEXT,
    "paraview.csv": '"Points:2","Points:1","Points:0"\n' + REVERSED_TEXT.replace(" ", ","),
    "survey.csv": "Name;Note;Elevation;Northing;Easting;\n"
    + "".join(f"P {index};;{z};{y};{x};\r\n" for index, (x, y, z) in enumerate(POINTS)).replace(".", ","),
    "normals_first.csv": "nx,ny,nz,x_mm,y_mm,z_mm\n"
    + format_rows(COLORED_POINTS[:, [3, 4, 5, 0, 1, 2]]).replace(" ", ","),
    "plain.pts": TEXT,
    "two_scans.pts": "".join(f"{len(scan)}\n{format_rows(scan)}" for scan in np.split(COLORED_POINTS, [99])),
    "vertices.obj": "vn 0 0 1\n" + format_rows(POINTS, "v "),
    "vertices.off": make_off_text(POINTS.tolist(), []),
    "plain.npy": make_npy(POINTS.astype(np.float32)),
    "columns_first.npy": make_npy(COLORED_POINTS.T[None]),
    "index.npy": make_npy(NUMBERED_POINTS),
    "structured.npy": make_npy(np.rec.fromarrays(POINTS.T[::-1], names="z,y,x")),
    "binary.ply": make_cloud_ply("binary"),
    "trailer.ply": make_cloud_ply("binary") + b"scanner 2.1\n",
    "text.ply": make_cloud_ply("ascii"),
    "zero_faces.ply": make_cloud_ply("ascii").replace(b"end_header", FACE_ELEMENT % 0),
    "zero_faces_binary.ply": make_cloud_ply("binary").replace(b"end_header", FACE_ELEMENT % 0),
    **{
        f"{encoding}.pcd": make_pcd(POINTS, encoding) for encoding in ("ascii", "binary", "binary_compressed")
    },
    "old.pcd": "VERSION .5\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\n"
    + f"WIDTH {COUNT}\nPOINTS {COUNT}\nDATA ascii\n"
    + TEXT.replace(" ", "  "),
    "plain.las": make_las(POINTS),
    "compressed.laz": make_las(POINTS, compressed=True),
    "named.h5": make_hdf5(normals=-POINTS, points=POINTS),
    "nested.hdf5": make_hdf5(**{"scan/anything": POINTS[None]}),
    "columns.h5": make_hdf5(**dict(zip("XYZ", POINTS.T, strict=True))),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_load_shape_gives_same_surface_for_equivalent_clouds(load_content, name):
    shape = load_content(name, EQUIVALENT_FILES[name])
    assert_same_surface(shape, POINTS[::-1] if name == "named_index.xyz" else POINTS)
    assert not shape.dropped_noise


NOISY_FILES = {
    "nan.xyz": (f"x y z\nnan nan nan\n{TEXT}1 nan 2\n", "2 missing readings"),
    "infinity.pcd": (
        make_pcd(np.vstack([POINTS, [[np.inf, -np.inf, np.inf]]]), "binary"),
        "1 missing reading",
    ),
    "zeros.npy": (make_npy(np.vstack([np.zeros((900, 3)), POINTS])), "900 missing readings"),
    "classified.las": (
        make_las(np.vstack([POINTS, POINTS + 1]), [2] * COUNT + [7] * COUNT),
        "marked as noise",
    ),
    "splats.ply": (make_splat_ply(), f"{COUNT} invisible splats"),
    "splats.csv": ("x y z opacity scale_0\n" + format_rows(SPLATS), f"{COUNT} invisible splats"),
}


@pytest.mark.parametrize("name", NOISY_FILES)
def test_load_shape_drops_and_reports_invalid_points(load_content, name):
    content, expected_note = NOISY_FILES[name]
    shape = load_content(name, content)
    assert_same_surface(shape, POINTS)
    assert expected_note in shape.dropped_noise


def test_glb_reads_visible_points_as_y_up_cloud(load_content):
    shape = load_content("splats.glb", make_splat_glb())
    assert shape.dimensions == pytest.approx(1000 * np.ptp(POINTS, axis=0), rel=0.01)
    assert shape.dropped_noise == f"dropped {COUNT} invisible splats"


@pytest.mark.parametrize("channel_axis", [0, 2])
def test_npy_reads_depth_image_points(load_content, channel_axis):
    x, y = np.meshgrid(np.arange(1, 41.0), np.arange(1, 31.0))
    image = np.stack([x, y, 50 + 4 * np.sin(x / 5)], axis=2)
    image[:3] = np.nan
    shape = load_content("depth.npy", make_npy(np.moveaxis(image, 2, channel_axis)))
    assert_same_surface(shape, image[3:].reshape(-1, 3))


def test_hdf5_reads_mesh(load_content):
    shape = load_content("mesh.h5", make_hdf5(vertices=TORUS.vertices, faces=TORUS.faces))
    assert shape.area == pytest.approx(TORUS.area)


INVALID_FILES = {
    "truncated.xyz": (TEXT + "1.5 2", "truncated"),
    "two_columns.xyz": (format_rows(POINTS[:, :2]), "incomplete"),
    "molecule.xyz": ("2\nsalt\nNa 0 0 0\nCl 1 0 0\n", "x, y and z"),
    "bad_first_point.xyz": ("n/a 0.5 1.5\n" + TEXT, "not numbers"),
    "one_position.xyz": ("1 2 3\n" * 99, "distinct points"),
    "ambiguous.csv": ("pos_x,point_x,y,z\n" + format_rows(NUMBERED_POINTS).replace(" ", ","), "may be x"),
    "truncated.pts": (f"{COUNT + 1}\n{TEXT}", f"{COUNT} of its {COUNT + 1}"),
    "truncated.off": (make_off_text(POINTS.tolist(), []).replace(f"{COUNT} 0", f"{COUNT} 9"), "truncated"),
    "few.npy": (make_npy(POINTS[:9]), "distinct points"),
    "several.npy": (make_npy(np.stack([POINTS] * 5)), "several clouds"),
    "picture.npy": (make_npy(np.ones((64, 64))), "shape (64, 64)"),
    "color_picture.npy": (make_npy(np.ones((64, 64, 3), np.uint8)), "shape (64, 64, 3)"),
    "pickled.npy": (make_npy(POINTS.astype(object)), "pickle"),
    "truncated.npy": (make_npy(POINTS)[:-9], "EOF"),
    "truncated.ply": (make_cloud_ply("binary")[:-9], "truncated"),
    "truncated_text.ply": (make_cloud_ply("ascii").rsplit(b"\n", 9)[0], "truncated"),
    "lost_faces.ply": (make_cloud_ply("binary").replace(b"end_header", FACE_ELEMENT % 9), "truncated"),
    "undeclared_column.ply": (
        make_splat_ply().replace(b"property float scale_0\n", b""),
        "longer than declared",
    ),
    "truncated_text.pcd": (make_pcd(POINTS, "ascii")[:-900], "truncated"),
    "truncated.pcd": (make_pcd(POINTS, "binary")[:-9], "truncated"),
    "truncated_compressed.pcd": (make_pcd(POINTS, "binary_compressed")[:-9], "truncated"),
    "huge.pcd": (make_pcd(POINTS, "binary").replace(b"POINTS ", b"POINTS 999999"), "limit of 60,000,000"),
    "truncated.las": (make_las(POINTS)[:-30], "truncated"),
    "truncated.laz": (make_las(POINTS, compressed=True)[:-300], "truncated"),
    "truncated.h5": (make_hdf5(points=POINTS)[:-900], "truncated"),
    "labelled.h5": (make_hdf5(data=np.stack([POINTS] * 5), label=np.arange(5)), "5 labelled shapes"),
    "ambiguous.h5": (make_hdf5(first=POINTS, second=POINTS), "2 datasets"),
    "external.h5": (make_external_hdf5(), "other files"),
    "huge.h5": (make_unallocated_hdf5(), "over the limit"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_load_shape_reports_cause_for_invalid_cloud(load_content, name):
    content, expected_cause = INVALID_FILES[name]
    with pytest.raises(ShapeError) as caught:
        load_content(name, content)
    assert expected_cause in caught.value.cause


def test_find_shape_files_ignores_arrays_beside_meshes_or_outside_splits(tmp_path):
    (tmp_path / "nut/train").mkdir(parents=True)
    for name in ("labels.npy", "nut/train/a.off", "nut/train/a.npy", "nut/train/b.npy"):
        (tmp_path / name).write_text(make_off_text())
    files, skipped = find_shape_files(tmp_path)[:2]
    assert [file.path.name for file in files] == ["a.off", "b.npy"]
    assert not skipped
