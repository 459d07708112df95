"""Small solids with known geometry, and writers of them in each file format."""

import numpy as np
import trimesh

from shapenas import Shape, render_views, voxelize

# A concave outline with area 7 and perimeter 16, which a fan from its first corner overshoots.
U_OUTLINE = [(0, 0), (3, 0), (3, 3), (2, 3), (2, 1), (1, 1), (1, 3), (0, 3)]
U_VERTICES = [(x, y, z) for z in (0, 2) for x, y in U_OUTLINE]
U_POLYGONS = [list(range(8)), list(range(8, 16))] + [
    [i, (i + 1) % 8, (i + 1) % 8 + 8, i + 8] for i in range(8)
]
U_AREA = 2 * 7 + 16 * 2


def format_rows(items, prefix=""):
    return "".join(f"{prefix}{' '.join(map(str, item))}\n" for item in items)


def make_off_text(vertices=U_VERTICES, polygons=U_POLYGONS):
    faces = format_rows([len(polygon), *polygon] for polygon in polygons)
    return f"OFF\n{len(vertices)} {len(polygons)} 0\n{format_rows(vertices)}{faces}"


def make_obj_text():
    return format_rows(U_VERTICES, "v ") + format_rows(
        ([i + 1 for i in polygon] for polygon in U_POLYGONS), "f "
    )


def make_ply_header(encoding, faces):
    return (
        f"ply\nformat {encoding} 1.0\nelement vertex 16\n"
        "property float x\nproperty float y\nproperty float z\n"
        f"element face {faces}\nproperty list uchar int vertex_indices\nend_header\n"
    )


def make_ply_text():
    return (
        make_ply_header("ascii", len(U_POLYGONS))
        + format_rows(U_VERTICES)
        + format_rows([len(p), *p] for p in U_POLYGONS)
    )


def make_binary_ply(polygons):
    faces = b"".join(bytes([len(polygon)]) + np.array(polygon, "<i4").tobytes() for polygon in polygons)
    return (
        make_ply_header("binary_little_endian", len(polygons)).encode()
        + np.array(U_VERTICES, "<f4").tobytes()
        + faces
    )


def make_box(*extents):
    mesh = trimesh.creation.box(extents)
    return Shape.from_mesh(mesh.vertices, mesh.faces)


def make_triangle_soup(seed, count=6):
    corners = np.random.default_rng(seed).normal(size=(3 * count, 3))
    return Shape.from_mesh(corners, np.arange(3 * count).reshape(-1, 3))


def make_stl_text(polygons=U_POLYGONS):
    loops = (format_rows((U_VERTICES[i] for i in polygon), "vertex ") for polygon in polygons)
    facets = (f"facet normal 0 0 0\nouter loop\n{loop}endloop\nendfacet\n" for loop in loops)
    return f"solid u\n{''.join(facets)}endsolid u\n"


def make_binvox(grid):
    runs = b"".join(bytes([value, 1]) for value in grid.transpose(0, 2, 1).ravel().astype(np.uint8))
    side = len(grid)
    return f"#binvox 1\ndim {side} {side} {side}\ntranslate 0 0 0\nscale 1\ndata\n".encode() + runs


def make_step_text():
    """Return the concave solid as a STEP faceted boundary representation, in millimeters."""
    lines = []

    def add_entity(text):
        lines.append(f"#{len(lines) + 1}={text};")
        return f"#{len(lines)}"

    def add_triple(kind, values):
        return add_entity(f"{kind}('',({','.join(f'{value:.6f}' for value in values)}))")

    points, faces = [add_triple("CARTESIAN_POINT", vertex) for vertex in U_VERTICES], []
    for polygon in [U_POLYGONS[0][::-1], *U_POLYGONS[1:]]:
        corners = np.array(U_VERTICES, float)[polygon]
        normal = np.cross(corners, np.roll(corners, -1, axis=0)).sum(axis=0)
        axes = [
            add_triple("DIRECTION", direction / np.linalg.norm(direction))
            for direction in (normal, corners[1] - corners[0])
        ]
        placement = add_entity(f"AXIS2_PLACEMENT_3D('',{points[polygon[0]]},{axes[0]},{axes[1]})")
        plane = add_entity(f"PLANE('',{placement})")
        loop = add_entity(f"POLY_LOOP('',({','.join(points[i] for i in polygon)}))")
        bound = add_entity(f"FACE_OUTER_BOUND('',{loop},.T.)")
        faces.append(add_entity(f"FACE_SURFACE('',({bound}),{plane},.T.)"))
    shell = add_entity(f"CLOSED_SHELL('',({','.join(faces)}))")
    solid = add_entity(f"FACETED_BREP('',{shell})")
    unit = add_entity("(LENGTH_UNIT()NAMED_UNIT(*)SI_UNIT(.MILLI.,.METRE.))")
    frame = add_entity(
        f"(GEOMETRIC_REPRESENTATION_CONTEXT(3)GLOBAL_UNIT_ASSIGNED_CONTEXT(({unit}))REPRESENTATION_CONTEXT('',''))"
    )
    geometry = add_entity(f"FACETED_BREP_SHAPE_REPRESENTATION('',({solid}),{frame})")
    application = add_entity("APPLICATION_CONTEXT('design')")
    context = add_entity(f"PRODUCT_CONTEXT('',{application},'mechanical')")
    product = add_entity(f"PRODUCT('u','u','',({context}))")
    version = add_entity(f"PRODUCT_DEFINITION_FORMATION('','',{product})")
    stage = add_entity(f"PRODUCT_DEFINITION_CONTEXT('part definition',{application},'design')")
    definition = add_entity(f"PRODUCT_DEFINITION('','',{version},{stage})")
    shape = add_entity(f"PRODUCT_DEFINITION_SHAPE('','',{definition})")
    add_entity(f"SHAPE_DEFINITION_REPRESENTATION({shape},{geometry})")
    header = (
        "FILE_DESCRIPTION((''),'2;1');FILE_NAME('','',(''),(''),'','','');FILE_SCHEMA(('AUTOMOTIVE_DESIGN'));"
    )
    return "\n".join(["ISO-10303-21;HEADER;", header, "ENDSEC;DATA;", *lines, "ENDSEC;END-ISO-10303-21;"])


def compute_iou(first, second):
    """Return the intersection over union of two boolean arrays."""
    return (first & second).sum() / (first | second).sum()


def assert_same_inputs(shape, expected):
    """Assert that both shapes have equal voxels, and views within one gray level."""
    assert np.abs(render_views(shape, size=48).astype(int) - render_views(expected, size=48)).max() <= 1
    assert (voxelize(shape) == voxelize(expected)).all()
