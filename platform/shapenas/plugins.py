"""Methods and operations from users' own modules."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from shapenas.errors import SettingsError, format_error_cause
from shapenas_trainables.cache_directory import get_cache_directory
from shapenas_trainables.methods import registry
from shapenas_trainables.methods.spec import Method

ENTRY_POINT_GROUP = "shapenas.plugins"

_registering_modules: dict[str, None] = {}  # an ordered set of module names
_loaded_entry_points: set[str] = set()


def register_method(method: Method) -> None:
    """Make `method` available to `run`, `make_trainable` and study files, under `method.name`.

    Raises:
        SettingsError: If its name is a built-in method's, or its description is invalid.
    """
    _register(registry.register_method, method)


def register_operation(name: str, factory: Callable[[Any], Any]) -> None:
    """Make an operation available to the setting `supernet.operations`.

    Args:
        name: The operation's name in study files and in `architecture.json`.
        factory: Maps an `EdgeSpec` to a torch module. The module keeps the channel count, and divides the
            spatial size by the edge's stride.

    Raises:
        SettingsError: If `name` is invalid or a built-in operation's.
    """
    import shapenas_spaces

    _register(shapenas_spaces.register_operation, name, factory)


def _register(register: Callable[..., None], *arguments: Any) -> None:
    """Call `register`, and record the module that called the public function."""
    try:
        register(*arguments)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    module_name = sys._getframe(2).f_globals["__name__"]
    _registering_modules[module_name] = None
    if marker_path := _get_trust_marker_path(module_name):
        with suppress(OSError):  # With a read-only cache, the user names the plugin each time.
            marker_path.parent.mkdir(parents=True, exist_ok=True)
            marker_path.touch()


def _get_trust_marker_path(module_name: str) -> Path | None:
    """Return the file whose existence says that this user has already run `module_name` from its location."""
    spec = PathFinder.find_spec(module_name.partition(".")[0], [*sys.path, str(Path.cwd())])
    if spec is None or module_name == "__main__":
        return None
    location = spec.origin or list(spec.submodule_search_locations or ())
    return (
        get_cache_directory() / "plugins" / hashlib.sha256(repr((module_name, location)).encode()).hexdigest()
    )


def list_plugin_modules() -> list[str]:
    """Return the importable modules that have registered a method or an operation in this process."""
    return [name for name in _registering_modules if name != "__main__" and name in sys.modules]


def load_plugins(module_names: Iterable[str]) -> None:
    """Import the installed entry points of `shapenas.plugins`, and then `module_names`.

    A module may be installed, or in the working directory. An entry point that is a function is called.

    Raises:
        SettingsError: If a module cannot be imported.
    """
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        if entry_point.value not in _loaded_entry_points:
            _import_plugin(entry_point.value, entry_point.load)
            _loaded_entry_points.add(entry_point.value)
    for name in module_names:
        if (working_directory := str(Path.cwd())) not in sys.path:
            sys.path.append(working_directory)
        _import_plugin(name, partial(import_module, name))


def load_stored_plugins(module_names: Iterable[str]) -> None:
    """Import the entry points, and those of a study's `module_names` that this user has run before.

    The others are skipped, so that opening someone else's study runs none of their code.
    """
    load_plugins(name for name in module_names if (path := _get_trust_marker_path(name)) and path.exists())


def _import_plugin(name: str, load: Callable[[], Any]) -> None:
    try:
        if inspect.isfunction(plugin := load()):
            plugin()
    except Exception as error:  # a plugin is arbitrary code
        raise SettingsError(
            f"plugins: cannot import {name!r} ({type(error).__name__}: {format_error_cause(error)}); "
            "a plugin must be an installed module, or one in the working directory"
        ) from error
