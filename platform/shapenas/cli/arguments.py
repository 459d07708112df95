"""The parser class, and parent parsers for the flags that commands of several modules share."""

import argparse
import difflib
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from shapenas.cli.argument_types import parse_assignment, parse_integers, parse_names
from shapenas.cli.output import ExitStatus
from shapenas.errors import SettingsError
from shapenas.utils.redaction import redact_passwords

type Handler = Callable[[argparse.Namespace], ExitStatus]
type Subparsers = argparse._SubParsersAction[CommandParser]

UP_HELP = "the files' up axis: x, y or z, or negative as in --up=-y"


class CommandParser(argparse.ArgumentParser):
    """An argument parser with short, redacted errors that suggest the intended flag."""

    def error(self, message: str) -> NoReturn:
        """Print `message` and exit with `ExitStatus.INVALID_INPUT`."""
        text = f"{self.prog}: {redact_passwords(message)}\nSee `{self.prog} --help`.\n"
        self.exit(ExitStatus.INVALID_INPUT, text)

    def reject_arguments(self, unrecognized: Sequence[str]) -> NoReturn:
        """Exit with an error that names the `unrecognized` arguments and their likely cause."""
        if unrecognized[0].startswith("--"):
            flags = re.findall(r"--[\w-]+", self.format_usage())
            matches = difflib.get_close_matches(unrecognized[0].partition("=")[0], flags)
            hint = f"; did you mean {matches[0]}?" if matches else ""
        else:
            hint = "; a list takes commas and no spaces, and a path with spaces needs quotes"
        self.error(f"unrecognized arguments: {' '.join(unrecognized)}{hint}")

    def format_help(self) -> str:
        """Return the help, followed by any epilog that is too slow to compute for every command."""
        format_epilog = self.get_default("format_epilog")
        return super().format_help() + (f"\n{format_epilog()}\n" if format_epilog else "")


def add_command(
    subparsers: Subparsers, name: str, handler: Handler, summary: str, *parents: CommandParser
) -> CommandParser:
    """Add and return the parser of the command `name`, with the flags of `parents`. `handler` runs it."""
    parser = subparsers.add_parser(
        name, help=summary, description=summary, parents=parents, allow_abbrev=False
    )
    parser.set_defaults(handler=handler)
    return parser


def add_data_operand(parser: argparse.ArgumentParser) -> None:
    """Add the optional operand DATA to `parser`."""
    description = "a directory, zip or tar archive, CSV or xlsx table, or HDF5 file (default: built-in parts)"
    parser.add_argument("data", metavar="DATA", nargs="?", help=description)


def add_study_operand(parser: argparse.ArgumentParser) -> None:
    """Add the operand DIR to `parser`."""
    parser.add_argument("study_directory", metavar="DIR", help="a study directory")


def collect_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return `study` and the settings in `arguments`, as keyword arguments of an API function.

    An argument is a setting if its `dest` is a field of `StudyConfig`. It overrides `--set`.
    """
    from shapenas.config.nested_dicts import unflatten_dict
    from shapenas.config.study_config import API_PARAMETERS, StudyConfig

    settings = unflatten_dict(dict(arguments.set or ()))
    if reserved_names := settings.keys() & API_PARAMETERS:
        raise SettingsError(f"{reserved_names.pop()}: unknown setting")
    flags = {name: getattr(arguments, name, None) for name in ("study", *StudyConfig.model_fields)}
    return settings | {name: value for name, value in flags.items() if value is not None}


def make_parent_parser() -> CommandParser:
    """Return an empty parser for flags that several commands share."""
    return CommandParser(add_help=False)


def _format_method_names() -> str:
    from shapenas.plugins import load_plugins
    from shapenas_trainables.methods.registry import METHODS

    with suppress(SettingsError):  # A broken plugin is reported when a command runs.
        load_plugins([])
    searches = [name for name, method in METHODS.items() if not method.is_baseline]
    baselines = [name for name, method in METHODS.items() if method.is_baseline]
    return f"search methods: {', '.join(searches)}\nbaselines: {', '.join(baselines)}"


JSON_FLAG = make_parent_parser()
JSON_FLAG.add_argument("--json", action="store_true", help="print JSON")

SETTINGS_FLAGS = make_parent_parser()
_group = SETTINGS_FLAGS.add_argument_group("settings")
_group.add_argument("--preset", help="smoke, quick (default), full or paper")
_group.add_argument("--study", metavar="FILE.toml", help="settings that override the preset")
_group.add_argument(
    "--set",
    metavar="NAME=VALUE",
    action="append",
    type=parse_assignment,
    help="any setting, such as views.size=96; repeatable",
)
_group.add_argument(
    "--plugin",
    metavar="MODULE",
    dest="plugins",
    action="extend",
    type=parse_names,
    help="a module that registers methods or operations; repeatable",
)

METHOD_FLAG = make_parent_parser()
_group = METHOD_FLAG.add_argument_group("trials")
_group.add_argument(
    "--method",
    metavar="A,B",
    dest="methods",
    type=parse_names,
    help="the methods, from those listed below (default: the built-in searches)",
)
METHOD_FLAG.set_defaults(format_epilog=_format_method_names)

DATASET_FLAGS = make_parent_parser()
_group = DATASET_FLAGS.add_argument_group("data")
_group.add_argument(
    "--subset",
    metavar="80,20",
    type=parse_integers,
    help="use only the first training and test files of each class",
)
_group.add_argument("--shrec", metavar="VERSION", help="normal or perturbed: score retrieval as SHREC does")
_group.add_argument(
    "--encoding", metavar="NAME", help="the encoding of a label table that is not Unicode, such as cp1252"
)

LEAKS_FLAG = make_parent_parser()
_group = LEAKS_FLAG.add_argument_group("data")
_group.add_argument(
    "--leaks",
    metavar="ACTION",
    help="drop (default) or keep the training shapes that duplicate a test or validation shape",
)

POSE_FLAGS = make_parent_parser()
_group = POSE_FLAGS.add_argument_group("data")
_group.add_argument("--pose", help="upright, any, or auto (default), which detects it")
_group.add_argument("--up", metavar="AXIS", help=f"{UP_HELP} (default: a public dataset's own, or z)")

ADDRESS_FLAG = make_parent_parser()
_group = ADDRESS_FLAG.add_argument_group("execution")
_group.add_argument("--address", metavar="HOST:PORT", help="a Ray cluster (default: this machine)")

MLFLOW_FLAG = make_parent_parser()
_group = MLFLOW_FLAG.add_argument_group("execution")
_group.add_argument(
    "--mlflow-url",
    metavar="URL",
    help="a tracking server or PostgreSQL (default: MLFLOW_TRACKING_URI, or SQLite in DIR)",
)
