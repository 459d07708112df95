"""Nearest-neighbour search in a library of shapes."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.transform import Rotation

import shapenas
from shapenas.deploy.geometric_descriptor import compute_geometric_descriptor
from shapenas.geometry.shape import Shape
from tests.deploy.solid_models import make_solids, write_shape
from tests.deploy.stored_models import MODEL_DIRECTORY
from tests.support.commands import run_shapenas
from tests.support.solids import make_off_text, make_step_text


def test_similar_tracks_library_changes(parts, gear_path, tmp_path, capsys):
    library = shutil.copytree(parts / "nut", tmp_path / "library")
    model = shapenas.load_model(MODEL_DIRECTORY)

    def find_matches():
        return model.similar(gear_path, library, top=99, to=tmp_path / "nearest.png")

    initial_matches = find_matches()
    similarities = [match.similarity for match in initial_matches]
    assert len(similarities) == 8
    assert similarities[0] < 0.999
    assert similarities == sorted(similarities, reverse=True)
    with Image.open(tmp_path / "nearest.png") as image:
        assert np.asarray(image).std() > 10

    capsys.readouterr()
    added_path = Path(shutil.copy(gear_path, library))
    assert find_matches()[0].file == str(added_path)
    assert find_matches()[0].similarity == pytest.approx(1, abs=1e-5)
    assert capsys.readouterr().err.count("Preparing 1 file") == 1

    shutil.copy(next(parts.glob(f"bracket/*/*{gear_path.suffix}")), added_path)
    assert find_matches()[0].similarity < 0.999

    added_path.unlink()
    assert [match.file for match in find_matches()] == [match.file for match in initial_matches]


@pytest.mark.parametrize("model", [MODEL_DIRECTORY, None], ids=["model", "geometry"])
def test_similar_omits_query_and_ranks_equal_shapes_by_size(model, tmp_path):
    chair, table, _ = make_solids()
    paths = [write_shape(chair, tmp_path / f"chair-{scale}.stl", scale) for scale in (10, 11, 7, 254)]
    paths.append(write_shape(table, tmp_path / "table.stl", 10))
    (tmp_path / "link").symlink_to(tmp_path)

    matches = shapenas.similar(tmp_path / "link" / paths[0].name, tmp_path, model=model, top=9)

    assert [match.file for match in matches] == list(map(str, paths[1:]))
    assert (matches[0].dimensions, matches[0].units) == ((44, 44, 88), None)
    assert shapenas.similar(paths[0], tmp_path, model=model, units="in")[0].file == str(paths[3])


def test_similar_refuses_library_that_holds_only_query(tmp_path):
    with pytest.raises(shapenas.DataError, match="no usable shape other than the query"):
        shapenas.similar(write_shape(make_solids()[0], tmp_path / "chair.stl"), tmp_path)


def test_similar_command_needs_no_model_and_prints_dimensions(tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/u.step").write_text(make_step_text())
    (tmp_path / "query.off").write_text(make_off_text())
    output = run_shapenas("similar", tmp_path / "query.off", "--library", tmp_path / "library").stdout
    assert re.fullmatch(r"(0\.99\d|1\.000)  .*u\.step  [\d.]+ × [\d.]+ × [\d.]+ mm\n", output)


@settings(max_examples=8)
@given(st.integers(0, 2**32), st.integers(0, 2))
def test_geometric_descriptor_ignores_rotation_and_triangulation(seed, index):
    solids = make_solids()
    vertices, faces = trimesh.remesh.subdivide(solids[index].vertices, solids[index].faces)
    copy = Shape.from_mesh(vertices, faces).transform(7 * Rotation.random(rng=seed).as_matrix())
    cosines = np.array(list(map(compute_geometric_descriptor, solids))) @ compute_geometric_descriptor(copy)
    assert cosines[index] > 0.998
    assert np.delete(cosines, index).max() < 0.98
