"""The commands `check`, `show` and `prepare`."""

import argparse
import json
import logging
from dataclasses import asdict

import shapenas
from shapenas.cli.arguments import (
    ADDRESS_FLAG,
    DATASET_FLAGS,
    JSON_FLAG,
    LEAKS_FLAG,
    METHOD_FLAG,
    POSE_FLAGS,
    SETTINGS_FLAGS,
    Subparsers,
    add_command,
    add_data_operand,
    collect_settings,
)
from shapenas.cli.output import ExitStatus

logger = logging.getLogger(__name__)


def add_commands(subparsers: Subparsers) -> None:
    """Add this module's commands to `subparsers`."""
    shared_flags = (SETTINGS_FLAGS, DATASET_FLAGS, LEAKS_FLAG, POSE_FLAGS, JSON_FLAG)

    summary = "list a dataset's classes, unreadable files and duplicates, and draw it"
    parser = add_command(subparsers, "check", _handle_check, summary, *shared_flags)
    add_data_operand(parser)
    parser.add_argument(
        "--to",
        metavar="PICTURE.png",
        default="shapenas-check.png",
        help="the contact sheet (default: %(default)s)",
    )
    parser.add_argument(
        "--model", metavar="MODEL", help="also list near-duplicates and probable label errors"
    )

    parser = add_command(subparsers, "show", _handle_show, "draw one shape's views and voxels", POSE_FLAGS)
    parser.add_argument("file", metavar="FILE", help="a shape file")
    parser.add_argument("--to", metavar="PICTURE.png", required=True, help="the image to write")

    summary = "render and voxelise a dataset into the cache"
    parser = add_command(
        subparsers, "prepare", _handle_prepare, summary, METHOD_FLAG, *shared_flags, ADDRESS_FLAG
    )
    add_data_operand(parser)


def _handle_check(arguments: argparse.Namespace) -> ExitStatus:
    report = shapenas.check(
        arguments.data, to=arguments.to, model=arguments.model, **collect_settings(arguments)
    )
    print(json.dumps(asdict(report)) if arguments.json else report)
    return ExitStatus.FAILURE if report.refusal else ExitStatus.SUCCESS


def _handle_show(arguments: argparse.Namespace) -> ExitStatus:
    shapenas.show(arguments.file, arguments.to, arguments.up, arguments.pose)
    logger.info("%s has its views, and below them its voxels from the front and from the top", arguments.to)
    return ExitStatus.SUCCESS


def _handle_prepare(arguments: argparse.Namespace) -> ExitStatus:
    dataset = shapenas.prepare(arguments.data, address=arguments.address, **collect_settings(arguments))
    caches = {name: str(splits.train.path.parent) for name, splits in dataset.inputs.items()}
    if arguments.json:
        skipped = [{"file": str(error.path), "cause": error.cause} for error in dataset.skipped]
        print(
            json.dumps({"classes": dataset.classes, **dataset.counts, "skipped": skipped, "caches": caches})
        )
    else:
        print("\n".join(f"The {name} are in {path}" for name, path in caches.items()))
    return ExitStatus.SUCCESS
