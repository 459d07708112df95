"""Errors that a user can correct. The CLI prints them without a traceback."""

from pathlib import Path

from shapenas.utils.redaction import redact_passwords

_MAX_CAUSE_LENGTH = 300


class ShapenasError(Exception):
    """Base class of every error that shapenas raises deliberately. Its message has no passwords."""

    def __str__(self) -> str:
        return redact_passwords(super().__str__())


class ShapeError(ShapenasError, ValueError):
    """A file does not contain a usable shape.

    Attributes:
        path: The file.
        cause: Why it is unusable.
    """

    def __init__(self, path: str | Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path = Path(path)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class DataError(ShapenasError):
    """A directory, archive or label table is not a usable dataset."""


class SettingsError(ShapenasError, ValueError):
    """A setting is unknown or has an invalid value."""


class StudyError(ShapenasError):
    """A study cannot be started, resumed or opened."""


class ModelError(ShapenasError):
    """A model cannot be exported or loaded."""


def format_error_cause(error: BaseException) -> str:
    """Return a one-line, redacted description of a library's `error`.

    For a SQLAlchemy error, this is the driver's message, without the SQL statement and its parameters.
    """
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    original = next(filter(None, (getattr(link, "orig", None) for link in chain)), error)
    return redact_passwords(" ".join(str(original).split()) or type(original).__name__)[:_MAX_CAUSE_LENGTH]
