"""python -m benchmarks.turn_randomly DATA COPY: each shape in a uniformly random pose, seeded by its name."""

import sys
import zlib
from pathlib import Path

import trimesh
from scipy.spatial.transform import Rotation

from shapenas import load_shape
from shapenas.data.discovery.directories import find_shape_files

data_directory, output_directory = map(Path, sys.argv[1:])
for file in find_shape_files(data_directory)[0]:
    shape, output_path = (
        load_shape(file.path),
        (output_directory / file.path.relative_to(data_directory)).with_suffix(".ply"),
    )
    rotation = Rotation.random(random_state=zlib.crc32(file.path.name.encode()))
    output_path.parent.mkdir(parents=True, exist_ok=True)
    trimesh.Trimesh(rotation.apply(shape.vertices), shape.faces, process=False).export(output_path)
