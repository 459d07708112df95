"""Near-duplicates and label errors, as a model finds them."""

import shapenas
from shapenas.data.split_config import SplitConfig
from shapenas.deploy.label_audit import audit_labels
from tests.deploy.solid_models import make_solids, write_shape
from tests.deploy.stored_models import MODEL_DIRECTORY


def test_audit_finds_misfiled_shape_and_copy(tmp_path):
    for index in range(6):
        for label, shape in zip(("chair", "table"), make_solids(1 + index / 100), strict=False):
            write_shape(shape, tmp_path / label / f"{index}.stl", scale=1 + index)
    write_shape(make_solids()[0], tmp_path / "table/misfiled.stl", scale=20)
    write_shape(make_solids(1.001)[1], tmp_path / "table/copy.stl")

    audit = audit_labels(shapenas.load_model(MODEL_DIRECTORY), tmp_path, SplitConfig())

    assert audit.near_duplicates == [("table/0.stl", "table/copy.stl")]
    assert audit.suspected_labels == [{"file": "table/misfiled.stl", "label": "table", "suggested": "chair"}]
    assert "Probably mislabelled: 1\n  table/misfiled.stl resembles chair" in str(audit)
