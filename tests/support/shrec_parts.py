"""The built-in parts, laid out and labelled as SHREC 2016 has ShapeNetCore55."""

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

from shapenas import load_shape


def write_shrec_dataset(parts, output_directory):
    """Write the dataset at `parts` to `output_directory`, in its normal and perturbed versions."""
    lines = ["id,synsetId,subSynsetId,modelId,split"]
    for label, class_directory in enumerate(sorted(parts.iterdir()), 1):
        for index, path in enumerate(sorted(class_directory.glob("*/*"), key=lambda path: path.name)):
            model_id, split = f"{len(lines):06}", "val" if index == 0 else path.parent.name
            lines.append(f"{model_id},{100 * label:08},{100 * label + index % 3:08},{path.stem},{split}")
            shape = load_shape(path)
            rotated = Rotation.random(random_state=len(lines)).apply(np.array(shape.vertices))
            for version, vertices in (("normal", shape.vertices), ("perturbed", rotated)):
                (output_directory / f"{split}_{version}").mkdir(parents=True, exist_ok=True)
                trimesh.Trimesh(vertices, shape.faces).export(
                    output_directory / f"{split}_{version}/model_{model_id}.obj"
                )
    (output_directory / "all.csv").write_text("\n".join(lines) + "\n")
    return output_directory
