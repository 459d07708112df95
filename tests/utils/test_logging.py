import contextlib
import io
import logging

import pytest

from shapenas.utils.logging_setup import LOGGER_NAMES


@pytest.mark.parametrize("name", LOGGER_NAMES)
def test_handler_writes_redacted_message_to_replaced_stderr(name):
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        logging.getLogger(f"{name}.module").info("Opening %s", "postgresql://user:secret@host/db")
    assert stderr.getvalue() == "Opening postgresql://user:***@host/db\n"


def test_logger_level_silences_progress(capsys):
    package_logger = logging.getLogger("shapenas")
    package_logger.setLevel(logging.WARNING)
    try:
        logging.getLogger("shapenas.module").info("progress")
        logging.getLogger("shapenas.module").warning("warning")
    finally:
        package_logger.setLevel(logging.INFO)
    assert capsys.readouterr().err == "warning\n"
