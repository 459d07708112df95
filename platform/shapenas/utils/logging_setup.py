"""The log handler: progress and warnings go to standard error, and only results to standard output."""

import logging
import sys

from shapenas.utils.redaction import redact_passwords

LOGGER_NAMES = ("shapenas", "shapenas_trainables")


class _RedactingStderrHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes each record to the current `sys.stderr`, with the passwords of URLs redacted."""

    def format(self, record: logging.LogRecord) -> str:
        return redact_passwords(super().format(record))

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr  # Notebooks, pytest and `redirect_stderr` replace it after import.
        super().emit(record)

    def flush(self) -> None:
        self.stream = sys.stderr  # `logging.shutdown` also calls this, when a replaced stream may be closed.
        super().flush()


_HANDLER = _RedactingStderrHandler()


def install_log_handler() -> None:
    """Attach the handler to the loggers in `LOGGER_NAMES`, at level INFO unless they have a level."""
    for name in LOGGER_NAMES:
        logger = logging.getLogger(name)
        logger.addHandler(_HANDLER)
        logger.propagate = False  # A root handler would print each record again, without redaction.
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
