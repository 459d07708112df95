"""Reads randomly mutated valid files: python -m tests.readers.fuzz ROUNDS

With NUMBA_BOUNDSCHECK=1 and an empty NUMBA_CACHE_DIR, a kernel that reads out of bounds raises IndexError.
"""

import base64
import json
import random
import re
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

from shapenas import ShapeError, render_views, voxelize
from shapenas.geometry.moments import compute_surface_descriptors
from shapenas.readers.registry import parse_shape
from tests.readers.writers import GlbBuilder, make_3mf, make_3mf_model, make_3mf_object
from tests.support.solids import (
    U_POLYGONS,
    format_rows,
    make_binary_ply,
    make_binvox,
    make_obj_text,
    make_off_text,
    make_ply_text,
    make_stl_text,
)

POINT_TEXT = format_rows(np.random.default_rng(0).random((40, 3)).round(2))
TETRAHEDRON = np.eye(4, 3), [(0, 1, 2), (0, 1, 3), (0, 2, 3), (1, 2, 3)]
PCD_HEADER = "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\nWIDTH 40\nPOINTS 40\nDATA ascii\n"
BUILD_ITEM = '<item objectid="1" transform="1 0 0 0 1 0 0 0 1 5 0 0"/>'


def make_gltf_text():
    builder = GlbBuilder(*TETRAHEDRON)
    builder.node["rotation"] = [0, 1, 0, 0]
    buffer = {"byteLength": len(builder.data), "uri": "data:," + base64.b64encode(builder.data).decode()}
    return json.dumps(builder.document | {"buffers": [buffer]})


VALID_FILES = [
    (".off", make_off_text().encode()),
    (".off", make_off_text().replace("\n", " ").encode()),
    (".obj", make_obj_text().encode()),
    (".ply", make_ply_text().encode()),
    (".ply", make_binary_ply(U_POLYGONS)),
    (".stl", make_stl_text().encode()),
    (".stl", bytes(80) + bytes([4, 0, 0, 0]) + np.random.default_rng(0).random(50, np.float32).tobytes()),
    (".xyz", POINT_TEXT.encode()),
    (".csv", ("z,y,x\n" + POINT_TEXT.replace(" ", ",")).encode()),
    (".pts", ("40\n" + POINT_TEXT).encode()),
    (".pcd", (PCD_HEADER + POINT_TEXT).encode()),
    (".gltf", make_gltf_text().encode()),
    (".glb", GlbBuilder(*TETRAHEDRON).to_bytes()),
    (".3mf", make_3mf_model(make_3mf_object(*TETRAHEDRON), BUILD_ITEM).encode()),  # zipped after mutation
    (".binvox", make_binvox(np.random.default_rng(0).random((4, 4, 4)) < 0.5)),
]
EDGE_CASE_TOKENS = (
    b"-1 0 1 255 4294967296 99999999999999999999 1e308 -1e308 1e-320 nan . - / # \\ \xff\xff".split()
)


def mutate_content(content, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content) + 1)
        end, replacement = start + rng.choice([0, 1, 1, 4, 30, len(content)]), b""
        if (mutation := rng.randrange(4)) == 0 and (numbers := list(re.finditer(rb"\d+", content))):
            (start, end), replacement = rng.choice(numbers).span(), rng.choice(EDGE_CASE_TOKENS)
        elif mutation == 1:
            replacement = rng.randbytes(min(4, end - start))
        elif mutation == 2:
            replacement = content[rng.randrange(len(content) + 1) :][:40]
        content = content[:start] + replacement + content[end:]
    return content


def run_fuzzer(round_count):
    outcomes = Counter()
    for seed in range(round_count):
        suffix, valid = VALID_FILES[seed % len(VALID_FILES)]
        path, content, start = (
            Path(f"{seed}{suffix}"),
            mutate_content(valid, random.Random(seed)),
            time.monotonic(),
        )
        content = make_3mf(content) if suffix == ".3mf" else content
        try:
            shape = parse_shape([path], {path: content}.get, "z")
        except ShapeError as error:
            assert not error.cause.startswith("it is damaged ("), (
                f"{error}, from {content}"
            )  # a crash, caught
            outcomes["refused"] += 1
        else:
            assert (
                np.abs(shape.vertices).max() <= 1
                and np.isfinite(compute_surface_descriptors(shape).invariants).all()
            ), path
            assert render_views(shape, 1, 8).shape == (1, 8, 8) and voxelize(shape, 1).any(), path
            outcomes["read"] += 1
        assert time.monotonic() - start < 60, path  # includes JIT compilation
    return outcomes


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(dict(run_fuzzer(int(sys.argv[1]))))
