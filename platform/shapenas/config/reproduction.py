"""The command that reproduces a study. It names no path or server, because reports are published."""

import shlex
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import tomli_w
from pydantic_core import to_jsonable_python

from shapenas.config.file_settings import get_file_settings
from shapenas.config.nested_dicts import flatten_dict, to_json_value
from shapenas.config.plan import Plan
from shapenas.config.study_config import DECLARATIONS

_LIST_FLAGS = {"methods": "--method", "channels": "--channels", "subset": "--subset", "plugins": "--plugin"}
_MIN_SEED_RANGE_LENGTH = 4


def format_run_command(plan: Plan) -> str:
    """Return a `shapenas run` command for `plan` that does not depend on the original study file."""
    arguments = ["shapenas", "run", "DATA", "--out", "DIR", "--preset", plan.config.preset]
    omitted = {"preset", *(name for name, affects in DECLARATIONS.items() if affects.is_local)}
    user_settings = {name: value for name, value in plan.user_settings.items() if name not in omitted}
    settings = _make_portable(
        "", to_jsonable_python(user_settings | dict(plan.tables), fallback=to_json_value)
    )
    if plan.tables:  # Flags would override the variants and ranges, and the study file's values do not.
        command = shlex.join([*arguments, "--study", "study.toml"])
        return f"{command}\n# study.toml:\n{tomli_w.dumps(settings).rstrip()}"
    for name, value in flatten_dict(settings).items():
        if name == "seeds":
            arguments += ["--seeds", _format_seeds(plan.config.seeds)]
        elif name in _LIST_FLAGS and (values := getattr(plan.config, name)):
            arguments += [_LIST_FLAGS[name], ",".join(map(str, values))]
        elif name == "controls" and value:
            arguments.append("--controls")
        else:
            arguments += ["--set", f"{name}={_format_inline_value(value)}"]
    return shlex.join(arguments)


def _format_inline_value(value: Any) -> str:
    if isinstance(value, list):  # tomli-w writes a line for each item.
        return f"[{', '.join(map(_format_inline_value, value))}]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").rstrip()


def _format_seeds(seeds: Sequence[int]) -> str:
    """Return `seeds` as `--seeds` takes them, with long consecutive runs as ranges."""
    parts = []
    for _, group in groupby(enumerate(seeds), lambda pair: pair[1] - pair[0]):
        run = [str(seed) for _, seed in group]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) >= _MIN_SEED_RANGE_LENGTH else run
    return ",".join(parts)


def _make_portable(name: str, value: Any) -> Any:
    """Return the `value` of the dotted `name` without local paths, and without None, which TOML lacks."""
    if isinstance(value, Mapping):
        return {key: _make_portable(f"{name}.{key}", item) for key, item in value.items()}
    if isinstance(value, list):
        return [_make_portable(name, item) for item in value]
    if (
        isinstance(value, str)
        and name.endswith(tuple(get_file_settings()))
        and Path(value).expanduser().exists()
    ):
        return Path(value).name
    return False if value is None else value
