"""Writers of small files in the cloud, scene and CAD formats."""

import io
import json
import struct
import zipfile

import h5py
import laspy
import numpy as np
import pypcd4

from tests.support.solids import U_POLYGONS, U_VERTICES

_COMPONENT_TYPES = {
    "int8": 5120,
    "uint8": 5121,
    "int16": 5122,
    "uint16": 5123,
    "uint32": 5125,
    "float32": 5126,
}
_ACCESSOR_TYPES = {1: "SCALAR", 3: "VEC3", 4: "VEC4", 16: "MAT4"}


def make_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def make_hdf5(**datasets):
    with h5py.File(file := io.BytesIO(), "w") as root:
        root.update(datasets)
    return file.getvalue()


def make_pcd(points, encoding):
    columns = [np.arange(len(points)), *points.T[::-1]]
    cloud = pypcd4.PointCloud.from_points(columns, ("ring", "z", "y", "x"), (np.uint16, *[np.float32] * 3))
    cloud.save(file := io.BytesIO(), pypcd4.Encoding(encoding))
    return file.getvalue()


def make_las(points, classes=0, compressed=False):
    data = laspy.create(point_format=6)
    data.header.scales = np.full(3, 1 / 8)
    data.x, data.y, data.z = points.T
    data.classification[:] = classes
    data.write(file := io.BytesIO(), do_compress=compressed)
    return file.getvalue()


class GlbBuilder:
    """Builds a GLB file with one node, whose mesh has one primitive."""

    def __init__(self, vertices, faces=None):
        self.node, self.primitive, self.data = {"mesh": 0}, {"attributes": {}}, b""
        self.document = {
            "asset": {"version": "2.0"},
            "scenes": [{"nodes": [0]}],
            "nodes": [self.node],
            "meshes": [{"primitives": [self.primitive]}],
            "accessors": [],
            "bufferViews": [],
        }
        self.primitive["attributes"]["POSITION"] = self.add_accessor(vertices)
        if faces is None:
            self.primitive["mode"] = 0
        else:
            self.primitive["indices"] = self.add_accessor(np.reshape(faces, (-1, 1)), "uint32")

    def add_view(self, content, **fields):
        view = {"buffer": 0, "byteOffset": len(self.data), "byteLength": len(content)}
        self.document["bufferViews"].append(view | fields)
        self.data += content + bytes(-len(content) % 4)
        return len(self.document["bufferViews"]) - 1

    def add_accessor(self, rows, dtype="float32", **fields):
        rows = np.asarray(rows).astype(dtype)
        accessor = {
            "bufferView": self.add_view(rows.tobytes()),
            "componentType": _COMPONENT_TYPES[dtype],
            "count": len(rows),
            "type": _ACCESSOR_TYPES[rows.shape[1]],
        }
        self.document["accessors"].append(accessor | fields)
        return len(self.document["accessors"]) - 1

    def to_bytes(self):
        text = json.dumps({"buffers": [{"byteLength": len(self.data)}]} | self.document).encode()
        text += b" " * (-len(text) % 4)
        chunks = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(self.data), b"BIN")
        return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks) + len(self.data)) + chunks + self.data


def make_3mf_object(vertices, faces, attributes='id="1"'):
    vertex_text = "".join(f'<vertex x="{x}" y="{y}" z="{z}"/>' for x, y, z in vertices)
    face_text = "".join(f'<triangle v1="{a}" v2="{b}" v3="{c}"/>' for a, b, c in faces)
    mesh = f"<mesh><vertices>{vertex_text}</vertices><triangles>{face_text}</triangles></mesh>"
    return f"<object {attributes}>{mesh}</object>"


def make_3mf_model(objects, items='<item objectid="1"/>', unit="millimeter"):
    namespace = "http://schemas.microsoft.com/3dmanufacturing"
    return (
        f'<model unit="{unit}" xmlns="{namespace}/core/2015/02" xmlns:p="{namespace}/production/2015/06">'
        f"<resources>{objects}</resources><build>{items}</build></model>"
    )


def make_3mf(model, other_parts=()):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        relationship = '<Relationship Target="/3D/Main.model" Type="http://example.com/2013/01/3dmodel"/>'
        parts = {"_rels/.rels": f"<Relationships>{relationship}</Relationships>", "3D/main.model": model}
        for name, content in (parts | dict(other_parts)).items():
            archive.writestr(name, content)
    return file.getvalue()


def join_numbers(rows):
    return " ".join(str(number) for row in rows for number in row)


def make_dae(
    vertices=U_VERTICES, polygons=U_POLYGONS, asset="", libraries="", nodes='<instance_geometry url="#part"/>'
):
    return f"""<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
<asset>{asset}</asset>
<library_geometries><geometry id="part"><mesh>
<source id="positions"><float_array id="positions-array">{join_numbers(vertices)}</float_array>
<technique_common><accessor stride="3"><param name="X"/><param name="Y"/><param name="Z"/></accessor>
</technique_common></source>
<vertices id="vertices"><input semantic="POSITION" source="#positions"/></vertices>
<polylist><input semantic="VERTEX" source="#vertices" offset="0"/>
<vcount>{join_numbers([map(len, polygons)])}</vcount><p>{join_numbers(polygons)}</p></polylist>
</mesh></geometry></library_geometries>{libraries}
<library_visual_scenes><visual_scene id="scene"><node>{nodes}</node></visual_scene></library_visual_scenes>
<scene><instance_visual_scene url="#scene"/></scene></COLLADA>"""


def make_iges_box(unit="2,2HMM", face_count=6):
    """Return the first `face_count` faces of a 1×2×3 box, each as a bilinear B-spline surface."""
    corners = np.indices((2, 2, 2)).transpose(1, 2, 3, 0) * [1, 2, 3]
    faces = [corners.take(side, axis).reshape(4, 3) for axis in range(3) for side in (0, 1)][:face_count]
    sections = {
        "S": [""],
        "G": [
            f",,1Ha,1Ha,1Ha,1Ha,32,38,6,308,15,1Ha,1.,{unit},1,0.1,",
            "13H000101.000000,1E-06,9.,1Ha,1Ha,11,0;",
        ],
        "D": [],
        "P": [],
    }
    for face in faces:
        lines = [
            "128,1,1,1,1,0,0,1,0,0,0.,0.,1.,1.,0.,0.,1.,1.,1.,1.,1.,1.,",
            "".join(f"{n}.," for n in face.flat) + "0.,1.,0.,1.;",
        ]
        first_line, entry_number = len(sections["P"]) + 1, len(sections["D"]) + 1
        sections["P"] += [f"{line:64}{entry_number:8}" for line in lines]
        sections["D"] += [
            "".join(f"{value:>8}" for value in values)
            for values in ((128, first_line, 0, 0, 0, 0, 0, 0, "00000000"), (128, 0, 0, 2, 0))
        ]
    sections["T"] = ["".join(f"{name}{len(lines):7}" for name, lines in sections.items())]
    return "".join(
        f"{line:72}{name}{number:7}\n"
        for name, lines in sections.items()
        for number, line in enumerate(lines, 1)
    )
