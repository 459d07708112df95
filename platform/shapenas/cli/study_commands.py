"""The commands `run`, `train`, `pretrain`, `status`, `report` and `ui`."""

import argparse
import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import shapenas
from shapenas.cli.argument_types import parse_integers, parse_seeds
from shapenas.cli.arguments import (
    ADDRESS_FLAG,
    DATASET_FLAGS,
    JSON_FLAG,
    LEAKS_FLAG,
    METHOD_FLAG,
    MLFLOW_FLAG,
    POSE_FLAGS,
    SETTINGS_FLAGS,
    Subparsers,
    add_command,
    add_data_operand,
    add_study_operand,
    collect_settings,
    make_parent_parser,
)
from shapenas.cli.output import ExitStatus, format_command, print_fields
from shapenas.errors import SettingsError

if TYPE_CHECKING:
    from shapenas.study.results import Results

logger = logging.getLogger(__name__)

_TRAINING_FLAGS = make_parent_parser()
_TRAINING_FLAGS.add_argument("--out", metavar="DIR", required=True, help="the output directory")
_group = _TRAINING_FLAGS.add_argument_group("trials")
_group.add_argument("--seeds", metavar="0,1,2", type=parse_seeds, help="the seeds; 0-4 is five seeds")
_group.add_argument("--channels", metavar="16,24", type=parse_integers, help="the initial channel counts")
_TRAINING_FLAGS.set_defaults(is_resumable=True)

_TRIAL_FLAGS = make_parent_parser()
_group = _TRIAL_FLAGS.add_argument_group("trials")
_group.add_argument(
    "--retrainings", metavar="N", type=int, help="trainings of each architecture (default: 1)"
)
_group.add_argument("--max-parameters", metavar="N", type=int, help="limit on a network's parameters")
_group.add_argument("--max-macs", metavar="N", type=int, help="limit on a network's multiply-accumulates")
_group = _TRIAL_FLAGS.add_argument_group("execution")
_group.add_argument("--cpus-per-trial", metavar="N", type=float, help="default: an equal fraction")
_group.add_argument(
    "--gpus-per-trial", metavar="N", type=float, help="0 to 1 (default: as many trials as fit share a GPU)"
)
_group.add_argument(
    "--deterministic",
    action=argparse.BooleanOptionalAction,
    help="use deterministic algorithms on a GPU (default: yes)",
)
_group.add_argument(
    "--storage", metavar="LOCATION", help="a shared directory or s3:// URL, for checkpoints and artifacts"
)
_group.add_argument(
    "--optuna-url", metavar="URL", help="PostgreSQL (default: SHAPENAS_OPTUNA_URL, or SQLite in DIR)"
)

_SEARCH_FLAGS = make_parent_parser()
_SEARCH_FLAGS.add_argument_group("trials").add_argument(
    "--controls",
    action=argparse.BooleanOptionalAction,
    help="also train networks without a search, to measure what the search gains",
)
_SEARCH_FLAGS.add_argument_group("execution").add_argument(
    "--workers-per-search",
    metavar="N",
    type=int,
    help="for methods that train candidates in parallel (default: 1)",
)

_STUDY_PARENTS = (
    _TRAINING_FLAGS,
    SETTINGS_FLAGS,
    DATASET_FLAGS,
    LEAKS_FLAG,
    POSE_FLAGS,
    _TRIAL_FLAGS,
    MLFLOW_FLAG,
    ADDRESS_FLAG,
    JSON_FLAG,
)


def add_commands(subparsers: Subparsers) -> None:
    """Add this module's commands to `subparsers`."""
    _add_run(subparsers)
    _add_train(subparsers)
    _add_pretrain(subparsers)
    _add_status(subparsers)
    _add_report(subparsers)
    _add_ui(subparsers)


def _add_run(subparsers: Subparsers) -> None:
    summary = "search, retrain and evaluate; the same command resumes"
    parser = add_command(subparsers, "run", _handle_run, summary, METHOD_FLAG, *_STUDY_PARENTS, _SEARCH_FLAGS)
    add_data_operand(parser)


def _add_train(subparsers: Subparsers) -> None:
    summary = "train a given architecture, at any width and on any data"
    parser = add_command(subparsers, "train", _handle_run, summary, *_STUDY_PARENTS)
    _add_architecture_operand(parser)
    add_data_operand(parser)
    parser.add_argument("--pretrained", metavar="DIR", help="initial weights, from `pretrain` or a trial")


def _add_architecture_operand(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "architecture", metavar="ARCHITECTURE.json", help="the file, or a trial or model directory"
    )


def _handle_run(arguments: argparse.Namespace) -> ExitStatus:
    """Handle `run`, and `train`, whose operand is the setting `architecture`."""
    results = shapenas.run(
        arguments.data, out=arguments.out, address=arguments.address, **collect_settings(arguments)
    )
    _print_results(results, arguments.out, arguments.json)
    return ExitStatus.SUCCESS if results.failed.empty else ExitStatus.FAILURE


def _print_results(results: Results, study_directory: str, as_json: bool) -> None:
    """Print the rows of `results` if `as_json`, and otherwise a summary and the next commands.

    `study_directory` is the path as the user typed it.
    """
    if as_json:
        print(results.trials.to_json(orient="records", double_precision=15))
        return

    from shapenas.report.summary import format_results
    from shapenas.study.directory import REPORT_FILENAME
    from shapenas.tracking.store import get_server_page_url

    page_url = get_server_page_url(results.folder, results.manifest)
    print(format_results(results))
    print(f"\nRead the report:   {Path(study_directory, REPORT_FILENAME)}")
    print(f"Browse every run:  {page_url or format_command('ui', study_directory)}")
    if results.chosen is not None:
        print(f"Make a model:      {format_command('export', study_directory, '--to', 'MODEL')}")


def _add_pretrain(subparsers: Subparsers) -> None:
    summary = "train the backbone of a multi-view architecture on images"
    parser = add_command(
        subparsers, "pretrain", _handle_pretrain, summary, _TRAINING_FLAGS, SETTINGS_FLAGS, JSON_FLAG
    )
    _add_architecture_operand(parser)
    parser.add_argument("images", metavar="IMAGES", help="a directory with the layout {train,val}/CLASS/*")


def _handle_pretrain(arguments: argparse.Namespace) -> ExitStatus:
    settings = collect_settings(arguments)
    print_fields(shapenas.pretrain(images=arguments.images, out=arguments.out, **settings), arguments.json)
    architecture_path = str(Path(arguments.out, "architecture.json"))
    preset_flag = ["--preset", settings["preset"]] if "preset" in settings else []
    command = format_command(
        "train", architecture_path, "DATA", "--pretrained", arguments.out, *preset_flag, "--out", "DIR"
    )
    logger.info("To fine-tune it:  %s", command)
    return ExitStatus.SUCCESS


def _add_status(subparsers: Subparsers) -> None:
    summary = "list the finished, running, waiting and failed trials"
    add_study_operand(add_command(subparsers, "status", _handle_status, summary, JSON_FLAG))


def _handle_status(arguments: argparse.Namespace) -> ExitStatus:
    status = shapenas.status(arguments.study_directory)
    print(json.dumps(asdict(status)) if arguments.json else status)
    return ExitStatus.SUCCESS


def _add_report(subparsers: Subparsers) -> None:
    summary = "rewrite the tables and the report of a study, or compare two studies"
    parser = add_command(subparsers, "report", _handle_report, summary, JSON_FLAG)
    add_study_operand(parser)
    parser.add_argument(
        "other_directory",
        metavar="OTHER_DIR",
        nargs="?",
        help="a study of the same data, to compare with DIR",
    )
    parser.add_argument("--to", metavar="DIRECTORY", help="write the comparison as CSV, Markdown and LaTeX")


def _handle_report(arguments: argparse.Namespace) -> ExitStatus:
    if arguments.other_directory:
        comparison = shapenas.compare_studies(
            arguments.study_directory, arguments.other_directory, to=arguments.to
        )
        print(comparison.to_json() if arguments.json else comparison)
        return ExitStatus.SUCCESS
    if arguments.to:
        raise SettingsError(f"--to needs two studies to compare; got only {arguments.study_directory}")
    results = shapenas.write_report(arguments.study_directory)
    _print_results(results, arguments.study_directory, arguments.json)
    return ExitStatus.SUCCESS


def _add_ui(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "ui", _handle_ui, "browse a study in MLflow", MLFLOW_FLAG)
    add_study_operand(parser)
    parser.add_argument("--port", type=int, default=5000, help="default: %(default)s")


def _handle_ui(arguments: argparse.Namespace) -> ExitStatus:
    shapenas.ui(arguments.study_directory, arguments.port, arguments.mlflow_url)
    return ExitStatus.SUCCESS
