"""The built-in dataset: generated machine parts, saved as ordinary mesh files.

Proportions overlap between neighbouring classes (washer, bushing, nut; bolt, screw, shaft; gear,
pulley, flange), and parts lie at a tilt, so that no model scores 100%.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import trimesh
from filelock import FileLock
from mapbox_earcut import triangulate_float64
from numpy.random import Generator
from trimesh import Trimesh
from trimesh.transformations import euler_matrix, rotation_matrix

from shapenas.data.cache_errors import report_cache_errors
from shapenas.geometry.shape import Floats
from shapenas_trainables.cache_directory import get_cache_directory

DATASET_VERSION = 1
_SHAPES_PER_CLASS = {"train_count": 50, "test_count": 20}
_FORMATS = ("stl", "off", "obj", "ply", "glb")
_MAX_TILT_RADIANS = np.radians(20)


def ensure_synthetic_dataset() -> Path:
    """Return the built-in dataset's directory in the cache, generating it on first use."""
    directory = get_cache_directory() / f"parts-v{DATASET_VERSION}"
    directory.parent.mkdir(parents=True, exist_ok=True)
    with report_cache_errors(directory), FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            write_synthetic_dataset(directory.with_suffix(".partial"), **_SHAPES_PER_CLASS)
            directory.with_suffix(".partial").rename(directory)
    return directory


def write_synthetic_dataset(output_directory: Path, train_count: int, test_count: int) -> None:
    """Write `train_count` + `test_count` meshes per class to `output_directory`/CLASS/{train,test}."""
    for label, (name, generate) in enumerate(_GENERATORS.items()):
        for index in range(train_count + test_count):
            rng = np.random.default_rng([label, index])
            mesh = trimesh.util.concatenate(generate(rng))
            roll, pitch = rng.uniform(-_MAX_TILT_RADIANS, _MAX_TILT_RADIANS, 2)
            mesh.apply_transform(euler_matrix(roll, pitch, rng.uniform(0, 2 * np.pi)))
            suffix = _FORMATS[index % len(_FORMATS)]
            if suffix == "glb":  # The up axis of glTF is +Y.
                mesh.apply_transform(rotation_matrix(-np.pi / 2, (1, 0, 0)))
            split = "train" if index < train_count else "test"
            path = output_directory / name / split / f"{name}_{index:03}.{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            mesh.export(path)


def _make_circle(
    radius: float | Floats, vertex_count: int = 24, center: tuple[float, float] = (0, 0)
) -> Floats:
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    return np.stack([radius * np.cos(angles) + center[0], radius * np.sin(angles) + center[1]], axis=1)


def _make_rectangle(left: float, right: float, half_width: float) -> Floats:
    return np.array([[left, -half_width], [right, -half_width], [right, half_width], [left, half_width]])


def _make_prism(outline: Floats, bottom: float, height: float, holes: Sequence[Floats] = ()) -> Trimesh:
    rings = [outline, *holes]
    points = np.concatenate(rings)
    faces = triangulate_float64(points, np.cumsum([len(ring) for ring in rings], dtype=np.uint32))
    prism: Trimesh = trimesh.creation.extrude_triangulation(points, faces.reshape(-1, 3).astype(int), height)
    prism.apply_translation((0, 0, bottom))
    return prism


def _revolve_profile(*profile: tuple[float, float]) -> Trimesh:
    """Return the solid of revolution of `profile`, a sequence of (radius, height) points."""
    return trimesh.creation.revolve(np.array([*profile, profile[0]]), sections=24)


def _make_ring(outer: float, inner: float, bottom: float, height: float) -> Trimesh:
    return _revolve_profile(
        (inner, bottom), (outer, bottom), (outer, bottom + height), (inner, bottom + height)
    )


def _make_optional_hub(rng: Generator, bore: float, probability: float) -> list[Trimesh]:
    hub = _make_ring(bore + rng.uniform(0.1, 0.25), bore, 0, rng.uniform(0.4, 1.1))
    return [hub] if rng.random() < probability else []


def _make_bolt(rng: Generator) -> list[Trimesh]:
    head = _make_prism(_make_circle(rng.uniform(1.5, 2.2), 6), 0, rng.uniform(0.9, 1.8))
    length = rng.uniform(3, 11)
    return [head, _make_ring(1, 0, -length, length)]


def _make_screw(rng: Generator) -> list[Trimesh]:
    head, height, length = rng.uniform(1.5, 2.2), rng.uniform(0.8, 1.8), rng.uniform(4, 13)
    underside = float(rng.choice([1.0, head]))  # Countersunk or cheese head.
    tip = rng.uniform(0, 2.5)
    return [
        _revolve_profile(
            (0, -length), (1, tip - length), (1, 0), (underside, 0.01), (head, height), (0, height)
        )
    ]


def _make_shaft(rng: Generator) -> list[Trimesh]:
    lengths = rng.uniform(1, 6, rng.integers(2, 5))
    steps = zip(np.cumsum(lengths) - lengths, lengths, strict=True)
    return [_make_ring(rng.uniform(0.8, 1.8), 0, bottom, length) for bottom, length in steps]


def _make_nut(rng: Generator) -> list[Trimesh]:
    outline = _make_circle(1, int(rng.choice([4, 6, 6, 6, 12])))
    return [_make_prism(outline, 0, rng.uniform(0.3, 1.2), [_make_circle(rng.uniform(0.35, 0.6))])]


def _make_washer(rng: Generator) -> list[Trimesh]:
    return [_make_ring(1, rng.uniform(0.25, 0.7), 0, rng.uniform(0.05, 0.5))]


def _make_bushing(rng: Generator) -> list[Trimesh]:
    bore = rng.uniform(0.5, 0.85)
    collar = [_make_ring(rng.uniform(1.15, 1.6), bore, 0, 0.25)] if rng.random() < 0.4 else []
    return [_make_ring(1, bore, 0, rng.uniform(0.4, 3)), *collar]


def _make_gear(rng: Generator) -> list[Trimesh]:
    teeth, bore = int(rng.integers(8, 30)), rng.uniform(0.15, 0.4)
    radii = np.tile([1, 1, *[1 - rng.uniform(1.5, 3) / teeth] * 2], teeth)
    wheel = _make_prism(_make_circle(radii, 4 * teeth), 0, rng.uniform(0.15, 0.6), [_make_circle(bore)])
    return [wheel, *_make_optional_hub(rng, bore, probability=0.5)]


def _make_pulley(rng: Generator) -> list[Trimesh]:
    bore, width, groove = rng.uniform(0.12, 0.35), rng.uniform(0.25, 0.8), rng.uniform(0.7, 0.93)
    rim = [(1, 0), (1, 0.15 * width), (groove, width / 2), (1, 0.85 * width), (1, width)]
    return [_revolve_profile((bore, 0), *rim, (bore, width)), *_make_optional_hub(rng, bore, probability=0.5)]


def _make_flange(rng: Generator) -> list[Trimesh]:
    bore, hole = rng.uniform(0.2, 0.45), rng.uniform(0.05, 0.11)
    holes = [_make_circle(hole, 10, (x, y)) for x, y in _make_circle(0.82, int(rng.choice([3, 4, 6, 8])))]
    disc = _make_prism(_make_circle(1), 0, rng.uniform(0.1, 0.3), [_make_circle(bore), *holes])
    return [disc, *_make_optional_hub(rng, bore, probability=0.8)]


def _make_bracket(rng: Generator) -> list[Trimesh]:
    half_width, thickness = rng.uniform(0.3, 0.9), rng.uniform(0.06, 0.25)
    legs = []
    for angle in (0, rng.uniform(1.2, 2.2)):
        length = rng.uniform(0.7, 2)
        legs.append(
            _make_prism(
                _make_rectangle(0, length, half_width),
                0,
                thickness,
                [_make_circle(0.15, 10, (0.6 * length, 0))],
            )
        )
        legs[-1].apply_transform(rotation_matrix(-angle, (0, 1, 0)))
    return legs


_GENERATORS: dict[str, Callable[[Generator], list[Trimesh]]] = {
    "bolt": _make_bolt,
    "bracket": _make_bracket,
    "bushing": _make_bushing,
    "flange": _make_flange,
    "gear": _make_gear,
    "nut": _make_nut,
    "pulley": _make_pulley,
    "screw": _make_screw,
    "shaft": _make_shaft,
    "washer": _make_washer,
}
