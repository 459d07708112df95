"""The views and voxels of a mesh file from the usual libraries: trimesh, moderngl, Open3D and scipy.

The tests use it as their reference too. Each of moderngl and Open3D is imported where it is used, so that
a machine without one can still check the other.
"""

import numpy as np
import trimesh
from scipy import ndimage

_VERTEX_SHADER = """
#version 330
uniform mat4 camera;
uniform vec3 away;
in vec3 position, normal;
flat out float shade;
void main() {
    gl_Position = camera * vec4(position, 1);
    shade = 0.2 + 0.8 * abs(dot(normal, away));
}
"""
_FRAGMENT_SHADER = """
#version 330
flat in float shade;
out float colour;
void main() { colour = shade; }
"""


def load_mesh(path):
    """Return the vertices and faces at `path`, neither merged nor validated."""
    mesh = trimesh.load_mesh(path, process=False, skip_materials=True)
    return np.asarray(mesh.vertices), np.asarray(mesh.faces)


class Renderer:
    """Four samples a pixel, from a frame of twice the size, which llvmpipe draws faster than multisamples."""

    def __init__(self, size=224):
        import moderngl

        self.context = moderngl.create_standalone_context(backend="egl")
        self.context.gc_mode = "auto"
        self.context.enable(moderngl.DEPTH_TEST)
        self.program = self.context.program(_VERTEX_SHADER, _FRAGMENT_SHADER)
        self.frame = self.context.simple_framebuffer((2 * size, 2 * size), components=1)
        self.frame.use()

    def views(self, vertices, faces, count=12):
        points = (vertices - vertices[0]).astype(np.float32)
        corners = points.take(faces, axis=0)
        normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-30
        triangles = self.context.vertex_array(
            self.program,
            [
                (self.context.buffer(corners), "3f", "position"),
                (self.context.buffer(normals.repeat(3, axis=0)), "3f", "normal"),
            ],
        )
        cos, sin = np.cos(np.radians(30)), np.sin(np.radians(30))
        camera_axes = np.array([[1, 0, 0], [0, -sin, -cos], [0, cos, -sin]])
        axes = np.ascontiguousarray(points.T)
        samples = np.empty((count, *self.frame.size), np.uint8)
        for view in range(count):
            rotation = camera_axes @ _make_clockwise_rotation(view / count)
            projected = rotation.astype(np.float32) @ axes
            low, high = projected.min(axis=1), projected.max(axis=1)
            zoom = 1.8 / np.array([max((high - low)[:2])] * 2 + [max(high - low)])
            camera = np.eye(4, dtype=np.float32)
            camera[:3, :3], camera[:3, 3] = zoom[:, None] * rotation, -zoom * (low + high) / 2
            self.program["camera"].write(camera.T.tobytes())
            self.program["away"].value = tuple(rotation[2])
            self.frame.clear()
            triangles.render()
            self.frame.read_into(samples[view], components=1)
        rows = samples[:, ::2].astype(np.uint16) + samples[:, 1::2]
        return ((rows[..., ::2] + rows[..., 1::2] + 2) >> 2).astype(np.uint8)


def voxelize_mesh(vertices, faces, rotations=12):
    """Return `rotations` solid 30³ grids of the mesh of `vertices` and `faces`."""
    import open3d

    mesh = open3d.geometry.TriangleMesh()
    mesh.triangles = open3d.utility.Vector3iVector(faces.astype(np.int32))
    grids = np.zeros((rotations, 30, 30, 30), bool)
    for index, grid in enumerate(grids):
        axes = _make_clockwise_rotation(index / rotations) @ vertices.T
        low, high = axes.min(axis=1, keepdims=True), axes.max(axis=1, keepdims=True)
        axes = (axes - (low + high) / 2) * (24 * (1 - 1e-4) / (high - low).max()) + 15
        mesh.vertices = open3d.utility.Vector3dVector(np.ascontiguousarray(axes.T))
        surface = open3d.geometry.VoxelGrid.create_from_triangle_mesh_within_bounds(
            mesh, 1, [0] * 3, [30] * 3
        )
        grid[tuple(np.array([voxel.grid_index for voxel in surface.get_voxels()]).T)] = True
        regions, _ = ndimage.label(~grid)  # three times as fast as binary_fill_holes
        grid[:] = regions != regions[0, 0, 0]
    return grids


def _make_clockwise_rotation(turns):
    return trimesh.transformations.rotation_matrix(-2 * np.pi * turns, (0, 0, 1))[:3, :3]
