"""The registry of methods, which the command line, the sweep and the contract tests read."""

import re
from dataclasses import is_dataclass

from shapenas_trainables.methods.baselines import DARTS, MVCNN, SHAPENETS
from shapenas_trainables.methods.beam import BEAM
from shapenas_trainables.methods.spec import Method
from shapenas_trainables.methods.supernet import SUPERNET
from shapenas_trainables.training_config import TrainingConfig

_BUILTIN_METHODS = (SUPERNET, BEAM, MVCNN, DARTS, SHAPENETS)
_INPUT_NAMES = ("views", "voxels")

METHODS: dict[str, Method] = {method.name: method for method in _BUILTIN_METHODS}
# The default of the setting `methods`. A registered method runs only if it is named.
SEARCH_METHOD_NAMES = [method.name for method in _BUILTIN_METHODS if not method.is_baseline]


def register_method(method: Method) -> None:
    """Add `method` to the registry. It replaces a user's earlier method of the same name.

    Raises:
        ValueError: If its name, input or presets are invalid.
    """
    name = method.name
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"a method's name must be a lower-case identifier; got {name!r}")
    if any(name == builtin.name for builtin in _BUILTIN_METHODS):
        raise ValueError(f"a method's name must differ from the built-in ones; got {name!r}")
    if method.input not in _INPUT_NAMES:
        raise ValueError(f"method {name!r}: input must be one of {_INPUT_NAMES}; got {method.input!r}")
    if method.presets.keys() != SUPERNET.presets.keys():
        raise ValueError(
            f"method {name!r}: presets must have keys {list(SUPERNET.presets)}; got {list(method.presets)}"
        )
    for preset, settings in method.presets.items():
        if not is_dataclass(settings) or not isinstance(getattr(settings, "retrain", None), TrainingConfig):
            raise ValueError(
                f"method {name!r}: presets[{preset!r}] must be a dataclass with a TrainingConfig in its "
                f"field retrain; got {settings!r}"
            )
    METHODS[name] = method
