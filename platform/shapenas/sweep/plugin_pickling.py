"""Sends the code of users' plugins to workers that cannot import it."""

import sys

from ray import cloudpickle

from shapenas.plugins import list_plugin_modules


def pickle_plugins_by_value() -> None:
    """Make Ray pickle the code of each single-file plugin. A package must be installed on every node."""
    for module in (sys.modules[name] for name in list_plugin_modules()):
        if not module.__package__:
            cloudpickle.register_pickle_by_value(module)
