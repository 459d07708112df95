import re
import shutil

import pytest

from shapenas import DataError
from shapenas.data.dataset import prepare_dataset
from shapenas.data.representations import ViewEncoder
from shapenas.data.split_config import SplitConfig


def prepare_shrec_dataset(directory, version="perturbed"):
    return prepare_dataset(directory, [ViewEncoder(count=2, size=8)], SplitConfig(0.4, shrec=version))


@pytest.fixture
def copy(shrec_parts, tmp_path):
    return shutil.copytree(shrec_parts, tmp_path / "copy")


def test_shrec_table_gives_classes_splits_and_ids(shrec_parts):
    dataset = prepare_shrec_dataset(shrec_parts)
    assert dataset.counts == {"train": 50, "validation": 10, "test": 20} and dataset.classes[0] == "00000100"
    labels = dataset.inputs["views"].test.shrec
    assert set(zip(labels.ids[:2], labels.subclasses, strict=False)) == {
        ("000007", "00000100"),
        ("000008", "00000101"),
    }
    assert prepare_shrec_dataset(shrec_parts, "normal").fingerprint != dataset.fingerprint


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_shrec_table_from_spreadsheet_gives_same_fingerprint(shrec_parts, copy, encoding):
    text = re.sub(r"\b0+(?=\d)", "", (copy / "all.csv").read_text()).replace(",", ";") + ";;;;\n"
    (copy / "all.csv").write_text(f"sep=;\n{text}", encoding, newline="\r\n")
    assert prepare_shrec_dataset(copy).fingerprint == prepare_shrec_dataset(shrec_parts).fingerprint


def test_shrec_reports_missing_and_unlabelled_files(copy):
    (copy / "train_perturbed/model_000002.obj").rename(copy / "train_perturbed/model_000999.obj")
    assert [error.path.name for error in prepare_shrec_dataset(copy).skipped] == ["model_000999.obj", "2"]


@pytest.mark.parametrize(
    ("line", "version", "message"),
    [
        ("", None, "choose one: --shrec normal or perturbed"),
        ("1,00000200,00000200,x,train", "normal", "gives id 1 other labels"),
        ("500,00000200,00000200,x,later", "normal", "line 82: expected"),
    ],
)
def test_shrec_rejects_ambiguous_layout(copy, line, version, message):
    (copy / "all.csv").write_text((copy / "all.csv").read_text() + line)
    with pytest.raises(DataError, match=message):
        prepare_shrec_dataset(copy, version)


def test_class_directories_take_precedence_over_shrec_table(parts, shrec_parts, tmp_path):
    directory = shutil.copytree(parts, tmp_path / "parts")
    shutil.copy(shrec_parts / "all.csv", directory)
    assert prepare_shrec_dataset(directory, None).classes[0] == "bolt"
