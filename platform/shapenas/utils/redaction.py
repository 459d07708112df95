"""Removes the passwords of URLs from text that is printed or stored."""

import re

_PASSWORD_PATTERN = re.compile(
    r"(?<=://)(?P<user>[^\s:/]*:)\S*(?=@)|(?P<key>password=)[^\s&'\"]*", re.IGNORECASE
)


def redact_passwords(text: str) -> str:
    """Return `text` with the password in each `://user:password@` and `password=...` replaced by `***`."""
    return _PASSWORD_PATTERN.sub(lambda match: f"{match['user'] or match['key']}***", text)
