"""Parses the command line, runs the command and converts errors to exit statuses."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence

import shapenas
from shapenas.cli import dataset_commands, model_commands, study_commands
from shapenas.cli.arguments import CommandParser, Subparsers
from shapenas.cli.output import ExitStatus, format_command
from shapenas.cli.signals import install_signal_handlers
from shapenas.errors import ShapenasError

logger = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`), and return its exit status."""
    arguments = parse_arguments(argv)
    install_signal_handlers()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack a character.
    try:
        exit_status: ExitStatus = arguments.handler(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # For example, after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit.
        return ExitStatus.BROKEN_PIPE
    except (ShapenasError, OSError) as error:
        logger.error("shapenas: %s", error)
        return ExitStatus.INVALID_INPUT
    except KeyboardInterrupt, SystemExit:  # During its start-up, Ray converts SIGTERM to SystemExit.
        if getattr(arguments, "is_resumable", False):
            logger.warning(
                "Stopped. To resume: %s", format_command(*(sys.argv[1:] if argv is None else argv))
            )
        return ExitStatus.INTERRUPTED
    return exit_status


def build_parser() -> tuple[CommandParser, Subparsers]:
    """Return the top-level parser, and its subparsers by command."""
    parser = CommandParser(prog="shapenas", description=shapenas.__doc__, suggest_on_error=True)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in (dataset_commands, study_commands, model_commands):
        module.add_commands(subparsers)
    return parser, subparsers


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse `argv`, or exit with a usage error. The result's `handler` runs the command."""
    parser, subparsers = build_parser()
    arguments, unrecognized = parser.parse_known_args(argv)
    if unrecognized:
        subparsers.choices[arguments.command].reject_arguments(unrecognized)
    return arguments
