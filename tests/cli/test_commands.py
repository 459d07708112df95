import json
import subprocess
import sys
from dataclasses import replace

import pytest
from PIL import Image

from shapenas.cli.arguments import collect_settings
from shapenas.cli.main import main, parse_arguments
from shapenas_trainables.methods.registry import METHODS
from tests.support.commands import STORED_DIRECTORY, list_imported_modules


def test_help_imports_no_numerical_library():
    assert not list_imported_modules("import shapenas.cli.main") & {"numpy", "torch", "pandas", "pydantic"}


def test_prepare_skips_slow_imports_when_cached(parts):
    statement = f"import shapenas; shapenas.prepare({str(parts)!r}, preset='smoke')"
    list_imported_modules(statement)
    assert not list_imported_modules(statement) & {"torch", "numba", "trimesh", "pandas", "ray"}


def test_run_rejects_invalid_data_before_slow_imports(tmp_path):
    arguments = ["run", str(tmp_path), "--out", str(tmp_path / "out")]
    loaded = list_imported_modules(f"from shapenas.cli.main import main; assert main({arguments}) == 2")
    assert not loaded & {"torch", "mlflow", "optuna", "matplotlib"}


def test_trainables_import_no_platform_library():
    modules = list_imported_modules(
        "import shapenas_trainables.trial.runner, shapenas_trainables.methods.beam.search\n"
        "import shapenas_trainables.methods.supernet.search"
    )
    assert not modules & {"shapenas", "ray", "optuna", "mlflow", "trimesh", "pydantic", "pandas"}
    assert "shapenas_trainables" not in list_imported_modules("import shapenas_spaces")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --out out --method voxel", "methods: choose from supernet, beam"),
        ("run --out out --channels 2", "channels: Input should be greater than or equal to 4, not 2"),
        ("run missing --out out", "missing is not a directory"),
        ("report out", "holds no study"),
        ("report out --to tables", "--to needs two studies"),
        ("ui out", "holds no study"),
        ("show missing.stl --to out/a.png", "missing.stl: it cannot be opened"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    output = capsys.readouterr()
    assert message in output.err.splitlines()[-1] and not output.out
    assert not list(tmp_path.iterdir())


def test_seeds_flag_accepts_ranges():
    assert parse_arguments(["run", "--out", "out", "--seeds", "0-2, 7"]).seeds == [0, 1, 2, 7]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--seeds 4-0", "such as 0,1,2 or 0-4"),
        ("--seeds 0-99999999999", "not a list of seeds"),
        ("--seeds 0 1 2", "a list takes commas"),
        ("--chanels 8", "did you mean --channels?"),
    ],
)
def test_parser_suggests_correction_for_mistyped_flag(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(["run", "DATA", "--out", "out", *arguments.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("relative_path", ["format-5/trials", "fromat-5"])
def test_status_suggests_nearby_study_directory(relative_path, capsys):
    assert main(["status", str(STORED_DIRECTORY / relative_path)]) == 2
    assert f"did you mean {STORED_DIRECTORY / 'format-5'}" in capsys.readouterr().err


def test_prepare_prints_split_sizes(parts, capsys):
    assert main(["prepare", str(parts), "--preset", "smoke", "--method", "supernet", "--json"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert [output[split] for split in ("train", "validation", "test")] == [50, 10, 20]
    assert list(output["caches"]) == ["views"]


def test_show_draws_views_and_voxels(parts, tmp_path):
    assert main(["show", str(next(parts.glob("gear/test/*"))), "--to", str(tmp_path / "gear.png")]) == 0
    with Image.open(tmp_path / "gear.png") as image:
        assert image.size == (12 * 120, 3 * 120) and image.getextrema()[1] > 200


def test_interrupt_in_finalizer_stops_process():
    program = (
        "import time, weakref\nfrom shapenas.cli.signals import install_signal_handlers\n"
        "install_signal_handlers()\n"
        "def raise_interrupt(_): raise KeyboardInterrupt\n"
        "try:\n    reference = weakref.ref(set(), raise_interrupt); time.sleep(20)\n"
        "except KeyboardInterrupt:\n    print('stopped')"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "stopped\n"


def test_run_help_lists_registered_methods(monkeypatch, capsys):
    monkeypatch.setitem(METHODS, "other", replace(METHODS["beam"], name="other"))
    with pytest.raises(SystemExit, match="0"):
        parse_arguments(["run", "--help"])
    assert "search methods: supernet, beam, other\n" in capsys.readouterr().out


def test_flags_override_set_and_become_settings():
    flags = "--set leaks=drop --leaks keep --no-deterministic --plugin a,b --plugin c --set beam.width=3"
    assert collect_settings(parse_arguments(["run", "--out", "out", *flags.split()])) == {
        "leaks": "keep",
        "deterministic": False,
        "plugins": ["a", "b", "c"],
        "beam": {"width": 3},
    }


def test_report_compares_two_studies(tmp_path, capsys):
    study_directory = str(STORED_DIRECTORY / "format-6")
    assert main(["report", study_directory, study_directory, "--json", "--to", str(tmp_path)]) == 0
    assert {row["Difference"] for row in json.loads(capsys.readouterr().out)} == {0}
    assert (tmp_path / "comparison.tex").exists()
