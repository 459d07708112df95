"""Label tables as spreadsheets save them."""

import re
import unicodedata

import openpyxl
import pytest

from shapenas import DataError
from shapenas.data.discovery.label_tables import read_label_table
from shapenas.data.discovery.listing import list_files
from shapenas.data.split_config import SplitConfig
from tests.data.helpers import copy_files, prepare_test_dataset, write_file


def make_table(files, separator=","):
    rows = [("file", "label", "split"), *((f"all/{path.name}", *path.parts[-3:-1]) for path in files)]
    return "".join(f"{separator.join(row)}\n" for row in rows)


def read_labels(path, **settings):
    return [file.label for file in list_files(path, SplitConfig(**settings)).files]


@pytest.mark.parametrize(
    ("separator", "encoding", "edit"),
    [
        (",", "utf-8", str),
        (";", "utf-8-sig", lambda text: f"Teile für 2027;;\n;;\n{text};;\n"),
        (
            "\t",
            "utf-16",
            lambda text: text.replace("file\tlabel", "File name\tCLASS").replace("train", "Train"),
        ),
        (", ", "cp1252", lambda text: text.replace("all/", "ALL\\")),
        (",", "utf-8", lambda text: re.sub(r"\.\w+,", ",", text).replace("file", "Part number")),
        (",", "utf-8", lambda text: text.replace("all/", "C:\\Users\\me\\all\\")),
    ],
)
def test_spreadsheet_table_gives_same_fingerprint(files, reference, tmp_path, separator, encoding, edit):
    copy_files(files, tmp_path, "all/{name}")
    (tmp_path / "labels.csv").write_text(edit(make_table(files, separator)), encoding, newline="\r\n")
    assert prepare_test_dataset(tmp_path / "labels.csv").fingerprint == reference.fingerprint


@pytest.mark.parametrize("label", ["痘醋骋咖" * 9, "Lose 👩‍🔧 ✅", "Zahnrad groß"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_label_table_preserves_any_script(label, encoding, tmp_path):
    (tmp_path / "a.csv").write_text(f"file,label\na.stl,007\nb.stl,{label}\n", encoding)
    assert read_labels(tmp_path / "a.csv") == ["007", label]


@pytest.mark.parametrize(
    ("label", "encoding"), [("Gehäuse", "cp1252"), ("Гайка", "cp1251"), ("歯車", "shift_jis")]
)
def test_legacy_encoding_is_never_guessed(tmp_path, label, encoding):
    (tmp_path / "a.csv").write_text(f"file,label\na.stl,{label}\n", encoding)
    with pytest.raises(DataError, match=r"not UTF-8.*line 2.*--encoding"):
        read_labels(tmp_path / "a.csv")
    assert read_labels(tmp_path / "a.csv", encoding=encoding) == [label]


@pytest.mark.parametrize(
    "header",
    [
        "file,label,label2",
        "file,Class,Class #",
        "File name,Label,Category",
        "file,Class:,notes",
        "file,class,file2",
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_exact_heading_wins(tmp_path, header, order):
    rows = [header.split(",")[::order], ["a.stl", "nut", "other"][::order]]
    (file,) = read_label_table(write_file(tmp_path / "a.csv", "\n".join(map(",".join, rows))))
    assert (file.path.name, file.label) == ("a.stl", "nut")


@pytest.mark.parametrize("headings", [("label", "Label"), ("label1", "label2"), ("class", "category")])
def test_tied_headings_are_rejected_by_name(tmp_path, headings):
    with pytest.raises(DataError, match=" and ".join(map(repr, headings))):
        read_label_table(write_file(tmp_path / "a.csv", f"file,{','.join(headings)}\na.stl,nut,bolt\n"))


@pytest.mark.parametrize(("disk_form", "table_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_names_and_labels_match_in_any_unicode_form(tmp_path, disk_form, table_form):
    paths = [
        write_file(tmp_path / unicodedata.normalize(disk_form, f"Pièces/é{index}.stl")) for index in (1, 2)
    ]
    first_row = unicodedata.normalize(table_form, "Pièces/é1.stl,Écrou")
    second_row = (
        f"{unicodedata.normalize(table_form, 'pièces/É2')},{unicodedata.normalize(disk_form, 'Écrou')}"
    )
    listing = list_files(
        write_file(tmp_path / "a.csv", f"file,label\n{first_row}\n{second_row}"), SplitConfig()
    )
    assert [(file.path, file.label) for file in listing.files] == [(path, "Écrou") for path in paths]


def test_label_table_preserves_numeric_labels_and_groups(files, tmp_path):
    rows = (
        f"{path},{'007' if 'nut' in path.name else '1e3'},job {index // 2}"
        for index, path in enumerate(files)
    )
    dataset = prepare_test_dataset(write_file(tmp_path / "a.csv", "\n".join(["file,label,group", *rows])))
    groups = [{file.group for file in members} for members in dataset.members.values()]
    assert dataset.classes == ("007", "1e3")
    assert all(groups) and sum(map(len, groups)) == 8


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("x.off,Nut,train", "'Nut' and 'nut'"),
        ("x.off,nut,", "line 18: it has no split"),
        ("x.off,,test", "line 18: it needs a file and a label"),
        ("x.off,#N/A,test", "line 18: the label '#N/A'"),
        ("x.off,nut,later", "'later' is not train"),
        ('x.off,"nut,test\ny.off,nut,test', "line 18: a quotation mark is never closed"),
        ("a,b.off,nut,test", "more cells"),
        ("all/nut_000.stl,bolt,train", "differ about all/nut_000.stl"),
    ],
)
def test_label_table_rejects_ambiguous_row(files, tmp_path, row, message):
    with pytest.raises(DataError, match=message):
        read_labels(write_file(tmp_path / "a.csv", make_table(files) + row))


def test_stem_selects_best_export_and_other_files_are_counted(tmp_path):
    for name in ("m8.step", "m8.stl", "m10.stl", "Ab.stl", "aB.stl"):
        write_file(tmp_path / name)
    listing = list_files(write_file(tmp_path / "a.csv", "part,class\nM8,nut\n"), SplitConfig())
    assert [file.path.name for file in listing.files] == ["m8.stl"]
    assert listing.unused_counts == {".stl": 3, ".step": 1}
    with pytest.raises(DataError, match=r"ab may be Ab\.stl or aB\.stl"):
        read_labels(write_file(tmp_path / "a.csv", "part,class\nab,nut\n"))


def test_listed_directory_is_one_shape(tmp_path):
    paths = [write_file(tmp_path / "pump" / name) for name in ("housing.stl", "rotor.stl")]
    (file,) = read_label_table(write_file(tmp_path / "a.csv", "file,label\npump,pump\n"))
    assert (list(file.paths), file.name) == (paths, "pump")


def test_workbook_is_read_as_displayed(tmp_path):
    path = write_file(tmp_path / "4711.stl")
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the parts"])
    sheet = workbook.create_sheet("Labels")
    for row in (
        ["Export of 2027"],
        [],
        [None, "Part number", "Class"],
        [None, 4711.0, 7],
        [],
        [None, "b.stl", "Gehäuse"],
    ):
        sheet.append(row)
    sheet["C4"].number_format = "000"
    workbook.save(tmp_path / "a.xlsx")
    assert [(file.path, file.label) for file in read_label_table(tmp_path / "a.xlsx")] == [
        (path, "007"),
        (tmp_path / "b.stl", "Gehäuse"),
    ]

    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match="sheets 'Labels' and 'Labels Copy'"):
        read_label_table(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match="not a readable xlsx workbook"):
        read_label_table(write_file(tmp_path / "a.xlsx", "file,label"))
