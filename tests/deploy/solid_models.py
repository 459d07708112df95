"""A stored network with a reference set of simple solids, whose frames are known exactly."""

import numpy as np
import trimesh

import shapenas
from shapenas.deploy.model import Model
from shapenas.deploy.recognition.fitting import add_reference_set
from shapenas.deploy.recognition.reference_set import Features
from shapenas.deploy.recognition.size_model import measure_size
from shapenas.geometry.frames import compute_proportions
from shapenas.geometry.shape import Shape
from tests.deploy.stored_models import STUDY_DIRECTORY


def make_solid(*boxes):
    """Return the union of boxes, each given as its extents and its center."""
    meshes = [trimesh.creation.box(extents).apply_translation(center) for extents, center in boxes]
    mesh = trimesh.util.concatenate(meshes)
    return Shape.from_mesh(mesh.vertices, mesh.faces)


def make_solids(stretch=1.0):
    """Return a chair, a table, and a square bar with a collar, which has two equal principal axes."""
    return [
        make_solid(((4, 4, stretch), (0, 0, 0)), ((3, 1, 5), (0, 1.5, 3)), ((1, 1, 2), (1, -1, -1.5))),
        make_solid(((6, 4, 0.5), (0, 0, 2 * stretch)), ((1, 1, 4 * stretch), (0, 0, 0))),
        make_solid(((2, 2, 5 * stretch), (0, 0, 0)), ((3, 3, 1), (0, 0, 1))),
    ]


def write_shape(shape, path, scale=1.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    trimesh.Trimesh(shape.vertices * shape.scale * scale, shape.faces, process=False).export(path)
    return path


def make_solid_model(trial_name, pose="upright"):
    """Return the trial's model with the solids as training shapes, labelled as its network labels them."""
    model = shapenas.load_model(STUDY_DIRECTORY / "trials" / trial_name)
    model = Model(model.metadata.model_copy(update={"pose": pose}), model.files)

    def describe_solids(stretches):
        shapes = [shape for stretch in stretches for shape in make_solids(stretch)]
        probabilities, descriptors = map(
            np.array, zip(*map(model.classifier.compute_outputs, shapes), strict=True)
        )
        proportions = np.array([compute_proportions(shape) for shape in shapes])
        sizes = np.array([measure_size(shape, 1) for shape in shapes])
        return Features(descriptors, proportions, sizes), probabilities.argmax(axis=1), probabilities

    train, train_labels, _ = describe_solids([0.9, 1, 1.1])
    return Model(
        *add_reference_set(model.metadata, model.files, train, train_labels, *describe_solids([1, 1, 1.02]))
    )
