"""`shapenas check` and its contact sheet."""

import json
import shutil

import numpy as np
import trimesh
from PIL import Image

from shapenas import load_shape
from shapenas.cli.main import main
from shapenas.data.previews import shorten_captions
from tests.data.helpers import write_file
from tests.support.commands import STORED_DIRECTORY


def test_check_reports_findings_and_writes_contact_sheet(data_directory, tmp_path, capsys):
    shape = load_shape(data_directory / "nut/train/nut_000.stl")
    trimesh.Trimesh(shape.vertices, shape.faces).export(data_directory / "bolt/test/twin.ply")
    write_file(data_directory / "nut/train/empty.obj")
    write_file(data_directory / "nut/notes.md")
    assert main(["check", str(data_directory), "--to", str(tmp_path / "sheet.png"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["classes"]["bolt"] == {"train": 5, "validation": 1, "test": 3}
    assert report["unreadable"] == [{"file": "nut/train/empty.obj", "cause": "it is empty"}]
    assert report["unused_files"] == {".md": 1}
    assert report["duplicates"] == report["conflicts"] == [["bolt/test/twin.ply", "nut/train/nut_000.stl"]]
    assert report["tiny_classes"] == ["bolt", "nut"]
    assert "labelled bolt, not nut" in report["leaks"][0]
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.size == (9 * 120, 2 * 150)
        assert np.asarray(sheet).mean() > 10


def test_check_fails_if_run_would_stop(data_directory, tmp_path, capsys):
    for path in data_directory.glob("nut/train/*"):
        path.write_text("")
    assert main(["check", str(data_directory), "--to", str(tmp_path / "sheet.png")]) == 1
    assert "`run` would stop: 6 of 16 files" in capsys.readouterr().out


def test_check_prints_findings_if_sheet_cannot_be_written(data_directory, tmp_path, capsys):
    image_path = write_file(tmp_path / "file") / "sheet.png"
    assert main(["check", str(data_directory), "--to", str(image_path)]) == 0
    output = capsys.readouterr()
    assert "Unreadable files: none" in output.out
    assert "Contact sheet" not in output.out
    assert f"Cannot write {image_path}" in output.err


def test_check_lists_dropped_noise(data_directory, tmp_path, capsys):
    points = trimesh.creation.icosphere(3).vertices
    np.savetxt(data_directory / "nut/train/scan.xyz", np.concatenate([points, [(90, 0, 0), (0, -70, 5)]]))
    assert main(["check", str(data_directory), "--to", str(tmp_path / "sheet.png")]) == 0
    assert "Files with noise: 1\n  nut/train/scan.xyz: dropped 2 " in capsys.readouterr().out


def test_check_adds_findings_of_model(data_directory, tmp_path, capsys):
    shutil.copy(data_directory / "nut/train/nut_000.stl", data_directory / "nut/train/copy.stl")
    model_path = min(STORED_DIRECTORY.rglob("model.json")).parent
    arguments = ["check", str(data_directory), "--model", str(model_path), "--to", str(tmp_path / "a.png")]
    assert main([*arguments, "--json"]) == 0
    pairs = json.loads(capsys.readouterr().out)["label_audit"]["near_duplicates"]
    assert ["nut/train/copy.stl", "nut/train/nut_000.stl"] in map(sorted, pairs)


def test_shorten_captions_keeps_words_that_differ():
    captions = [f"Angle Bar L{size} EN10056 S235JR.stl\n0.99" for size in ("100x100x10", "90x90x8")]
    assert shorten_captions([*captions, "a.stl"], lambda text: len(text) <= 14) == [
        "…L100x100x10 …\n0.99",
        "…L90x90x8 …\n0.99",
        "a.stl",
    ]
