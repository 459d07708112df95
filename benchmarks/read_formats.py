"""python -m benchmarks.read_formats: CPU time of `load_shape` by format, at a usual size and ten times it.

A ratio of at most about ten shows that a reader takes linear time.
"""

import tempfile
import time
from pathlib import Path

import DracoPy
import numpy as np

from benchmarks.prepare import make_rippled_torus
from shapenas import load_shape
from tests.readers import writers
from tests.support.solids import format_rows

_TORUS_SIZES = [(125, 80), (400, 250)]  # 20,000 and 200,000 faces; half as many points


def make_draco_glb(vertices, faces):
    builder = writers.GlbBuilder(vertices, faces)
    extension = {
        "bufferView": builder.add_view(DracoPy.encode(vertices, faces)),
        "attributes": {"POSITION": 0},
    }
    builder.primitive["extensions"] = {"KHR_draco_mesh_compression": extension}
    return builder.to_bytes()


def make_files(around, across):
    """Return the content of each file of one torus, by name."""
    mesh = make_rippled_torus(around, across)
    vertices, faces = np.round(mesh.vertices, 4), np.asarray(mesh.faces)
    text = format_rows(vertices.tolist())
    return {
        "mesh.glb": writers.GlbBuilder(vertices, faces).to_bytes(),
        "draco.glb": make_draco_glb(vertices, faces),
        "mesh.3mf": writers.make_3mf(
            writers.make_3mf_model(writers.make_3mf_object(vertices, faces.tolist()))
        ),
        "mesh.dae": writers.make_dae(vertices.tolist(), faces.tolist()).encode(),
        "cloud.csv": ("x,y,z\n" + text.replace(" ", ",")).encode(),
        "cloud.pts": f"{len(vertices)}\n{text}".encode(),
        "cloud.pcd": writers.make_pcd(vertices, "binary_compressed"),
        "cloud.laz": writers.make_las(vertices, compressed=True),
        "cloud.h5": writers.make_hdf5(points=vertices),
    }


def measure_load_seconds(path, content):
    path.write_bytes(content)
    start = time.process_time()
    load_shape(path)
    return time.process_time() - start


def main():
    small_files, large_files = (make_files(*size) for size in _TORUS_SIZES)
    with tempfile.TemporaryDirectory() as directory:
        for name, content in small_files.items():
            # The first read imports the reader.
            _, small, large = (
                measure_load_seconds(Path(directory, name), data)
                for data in (content, content, large_files[name])
            )
            print(f"{name:10} {1000 * small:6.0f} ms {1000 * large:6.0f} ms  ratio {large / small:.1f}")


if __name__ == "__main__":
    main()
