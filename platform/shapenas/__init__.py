"""Search for neural networks that recognise 3D shapes."""

import lazy_loader

from shapenas.utils.logging_setup import install_log_handler

install_log_handler()

# `__init__.pyi` lists the public names. Each is imported on first use, so that `shapenas --help` loads no
# numerical library.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
