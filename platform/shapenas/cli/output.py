"""Exit statuses, and output that several commands share."""

import json
import shlex
import shutil
import sys
from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from typing import Any


class ExitStatus(IntEnum):
    """The exit status of a command."""

    SUCCESS = 0
    FAILURE = 1  # A trial, a prediction or a dataset check failed.
    INVALID_INPUT = 2
    INTERRUPTED = 130
    BROKEN_PIPE = 141


def print_fields(fields: Mapping[str, Any], as_json: bool) -> None:
    """Print `fields` as a JSON object if `as_json`, and otherwise as aligned names and values."""
    if as_json:
        print(json.dumps(fields))
        return
    name_width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:{name_width}}  {value:{'.4f' if isinstance(value, float) else ''}}")


def format_command(*arguments: str) -> str:
    """Return the shell command that runs shapenas with `arguments`.

    It has the executable's path if `shapenas` is not on PATH, as under `make demo`.
    """
    executable = Path(sys.argv[0])
    needs_path = executable.name == "shapenas" and not shutil.which("shapenas")
    return shlex.join([str(executable) if needs_path else "shapenas", *arguments])
