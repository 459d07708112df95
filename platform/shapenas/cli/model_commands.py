"""The commands `export`, `predict`, `similar` and `evaluate`."""

import argparse
import json
import logging
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import shapenas
from shapenas.cli.argument_types import parse_names
from shapenas.cli.arguments import (
    DATASET_FLAGS,
    JSON_FLAG,
    MLFLOW_FLAG,
    UP_HELP,
    Subparsers,
    add_command,
    add_data_operand,
    add_study_operand,
    make_parent_parser,
)
from shapenas.cli.output import ExitStatus, format_command, print_fields

if TYPE_CHECKING:
    from shapenas.deploy.model import Prediction

logger = logging.getLogger(__name__)

_SUMMARY_SCORES = (
    "val_accuracy",
    "test_accuracy",
    "test_unleaked_accuracy",
    "test_class_accuracy",
    "test_unleaked_class_accuracy",
    "test_rotated_accuracy",
    "parameters",
)
_MODEL_HELP = "a directory written by `export`, DIR/trials/NAME, or DIR"

_FILE_FLAGS = make_parent_parser()
_FILE_FLAGS.add_argument("--up", metavar="AXIS", help=f"{UP_HELP} (default: the model's)")
_FILE_FLAGS.add_argument(
    "--units", metavar="UNIT", help="of a file that states none: mm (default), cm, m, in or ft"
)

_PLUGIN_FLAG = make_parent_parser()
_PLUGIN_FLAG.add_argument(
    "--plugin",
    dest="plugins",
    metavar="MODULE",
    action="extend",
    type=parse_names,
    help="registers the network's operations",
)

_MODEL_ARGUMENTS = make_parent_parser()
_MODEL_ARGUMENTS.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
_MODEL_ARGUMENTS.add_argument(
    "--no-reject", dest="reject", action="store_false", help="label a shape even if it is none of the classes"
)
_MODEL_ARGUMENTS.add_argument(
    "--no-reorient", dest="reorient", action="store_false", help="try only each file's own orientation"
)


def add_commands(subparsers: Subparsers) -> None:
    """Add this module's commands to `subparsers`."""
    _add_export(subparsers)
    _add_predict(subparsers)
    _add_similar(subparsers)
    _add_evaluate(subparsers)


def _add_export(subparsers: Subparsers) -> None:
    summary = "write a study's best trial on validation as a model"
    parser = add_command(subparsers, "export", _handle_export, summary, MLFLOW_FLAG, _PLUGIN_FLAG, JSON_FLAG)
    add_study_operand(parser)
    parser.add_argument("--to", metavar="MODEL", required=True, help="the model directory")
    parser.add_argument("--trial", "--run", metavar="NAME", help="a trial name or MLflow run id to export")
    parser.add_argument("--max-parameters", metavar="N", type=int, help="limit on the parameter count")
    parser.add_argument("--max-macs", metavar="N", type=int, help="limit on multiply-accumulates")
    parser.add_argument("--max-latency-ms", metavar="MS", type=float, help="limit on the time for a shape")
    parser.add_argument("--register", metavar="NAME", help="also add it to the MLflow model registry")
    parser.add_argument("--replace", action="store_true", help="overwrite a different model in MODEL")
    parser.add_argument(
        "--data", metavar="DATA", help="the study's data, to calibrate an older or unchosen trial"
    )


def _handle_export(arguments: argparse.Namespace) -> ExitStatus:
    metadata = shapenas.export(
        arguments.study_directory,
        arguments.to,
        trial=arguments.trial,
        max_parameters=arguments.max_parameters,
        max_macs=arguments.max_macs,
        max_latency_ms=arguments.max_latency_ms,
        data=arguments.data,
        register=arguments.register,
        mlflow_url=arguments.mlflow_url,
        replace=arguments.replace,
        plugins=arguments.plugins or (),
    ).metadata
    fields: dict[str, Any] = {"model": arguments.to, "trial": metadata.trial, "leaks": metadata.leaks}
    if arguments.json:
        fields |= {"leaked_test_count": metadata.leaked_test_count, **metadata.scores}
    else:
        fields |= {name: metadata.scores[name] for name in _SUMMARY_SCORES if name in metadata.scores}
    print_fields(fields, arguments.json)
    if metadata.leaked_test_count:
        logger.warning(
            "The test scores include %d shapes with a copy in training", metadata.leaked_test_count
        )
    if metadata.size_bandwidths:
        logger.info("The classes differ in size, so the model uses it; pass --units for files not in mm")
    logger.info("To use it:  %s", format_command("predict", arguments.to, "FILE"))
    return ExitStatus.SUCCESS


def _add_predict(subparsers: Subparsers) -> None:
    summary = "classify files, or all shapes in directories"
    parser = add_command(
        subparsers, "predict", _handle_predict, summary, _MODEL_ARGUMENTS, _FILE_FLAGS, JSON_FLAG
    )
    parser.add_argument("files", metavar="FILE", nargs="+", help="shape files or directories")
    parser.add_argument("--top", metavar="N", type=int, default=3, help="classes to list (default: 3)")
    parser.add_argument("--csv", action="store_true", help="print a table for a spreadsheet")


def _handle_predict(arguments: argparse.Namespace) -> ExitStatus:
    model = shapenas.load_model(arguments.model)
    options = model.make_options(
        top=arguments.top,
        up=arguments.up,
        reject=arguments.reject,
        reorient=arguments.reorient,
        units=arguments.units,
    )
    predictions = model.iter_predictions(arguments.files, options)
    error_count = _print_predictions(
        predictions, "json" if arguments.json else "csv" if arguments.csv else "text"
    )
    return ExitStatus.FAILURE if error_count else ExitStatus.SUCCESS


def _print_predictions(
    predictions: Iterable[Prediction], output_format: Literal["text", "json", "csv"]
) -> int:
    """Print `predictions` in `output_format`, and return the number of files that failed."""
    rows = []
    for prediction in predictions:
        rows.append(asdict(prediction))
        if prediction.error:
            logger.error("shapenas: %s: %s", format_display_path(prediction.file), prediction.error)
        elif output_format == "text":
            classes = ", ".join(f"{label} {probability:.1%}" for label, probability in prediction.top.items())
            if prediction.is_unknown:  # Its probabilities would suggest a confidence that the model lacks.
                classes = f"unknown (nearest: {', '.join(prediction.top)})"
            print(f"{format_display_path(prediction.file)}  {classes}", flush=True)
    if output_format == "json":
        print(json.dumps(rows))
    elif output_format == "csv":
        import pandas as pd

        from shapenas.report.formats import encode_spreadsheet_csv

        table = pd.DataFrame(rows).drop(columns="top").round(4)
        sys.stdout.buffer.write(
            encode_spreadsheet_csv(table.assign(file=table["file"].map(format_display_path)))
        )
    return sum(bool(row["error"]) for row in rows)


def format_display_path(file: str) -> str:
    """Return `file`, or for a file that was extracted into the cache, its path from the archive's name."""
    from shapenas.data.discovery.archives import get_archives_directory

    path, extraction_root = Path(file), get_archives_directory()
    if not path.is_relative_to(extraction_root):
        return file
    return str(Path(*path.relative_to(extraction_root).parts[1:]))


def _add_similar(subparsers: Subparsers) -> None:
    summary = "find the shapes of a library that are nearest to a query"
    parser = add_command(subparsers, "similar", _handle_similar, summary, _FILE_FLAGS, JSON_FLAG)
    parser.add_argument(
        "model", metavar="MODEL", nargs="?", help=f"{_MODEL_HELP} (default: geometric features)"
    )
    parser.add_argument("file", metavar="FILE", help="the query shape")
    parser.add_argument(
        "--library", metavar="DATA", required=True, help="a directory or zip archive; no labels needed"
    )
    parser.add_argument("--top", metavar="N", type=int, default=5, help="shapes to list (default: 5)")
    parser.add_argument("--to", metavar="PICTURE.png", help="also draw them")


def _handle_similar(arguments: argparse.Namespace) -> ExitStatus:
    matches = shapenas.similar(
        arguments.file,
        arguments.library,
        model=arguments.model,
        top=arguments.top,
        to=arguments.to,
        up=arguments.up,
        units=arguments.units,
    )
    lines = (
        f"{match.similarity:.3f}  {format_display_path(match.file)}  {match.format_dimensions()}".rstrip()
        for match in matches
    )
    print(json.dumps(list(map(asdict, matches))) if arguments.json else "\n".join(lines))
    return ExitStatus.SUCCESS


def _add_evaluate(subparsers: Subparsers) -> None:
    summary = "score a trained model on the test split of a dataset"
    parser = add_command(
        subparsers,
        "evaluate",
        _handle_evaluate,
        summary,
        _MODEL_ARGUMENTS,
        _FILE_FLAGS,
        DATASET_FLAGS,
        _PLUGIN_FLAG,
        JSON_FLAG,
    )
    add_data_operand(parser)
    parser.add_argument(
        "--out", metavar="DIR", help="for the predictions, the precision-recall curve and SHREC lists"
    )


def _handle_evaluate(arguments: argparse.Namespace) -> ExitStatus:
    metrics = shapenas.evaluate(
        arguments.model,
        arguments.data,
        subset=arguments.subset,
        shrec=arguments.shrec,
        up=arguments.up,
        encoding=arguments.encoding,
        reject=arguments.reject,
        reorient=arguments.reorient,
        units=arguments.units,
        plugins=arguments.plugins or (),
        out=arguments.out,
    )
    print_fields(metrics, arguments.json)
    return ExitStatus.SUCCESS
