"""Normalization of text formats before tokenization."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE, BOM_UTF32_BE, BOM_UTF32_LE

# Keywords and numbers are ASCII, so without a byte-order mark the null bytes identify a wide encoding.
_WIDE_ENCODINGS = [
    (re.compile(BOM_UTF32_LE + b"|" + BOM_UTF32_BE), "utf-32"),
    (re.compile(BOM_UTF16_LE + b"|" + BOM_UTF16_BE), "utf-16"),
    (re.compile(rb"[^\0]\0[^\0]\0"), "utf-16-le"),
    (re.compile(rb"\0[^\0]\0[^\0]"), "utf-16-be"),
]
_NUMERIC_LINE = re.compile(rb"\s*(?:[-+.\d]|nan|inf)", re.IGNORECASE)
MAX_TRAILER_BYTES = 4096
_PADDING = "\0\x1a"  # Block padding, and the end-of-file mark of DOS.


def normalize_to_utf8(content: bytes) -> bytes:
    """Return `content` as UTF-8 without trailing padding, with ASCII for all spaces and line breaks.

    Names and comments may be in any encoding, since they are never used.
    """
    if content.isascii() and b"\0" not in content:
        return content.rstrip(_PADDING.encode())
    if encoding := next((name for pattern, name in _WIDE_ENCODINGS if pattern.match(content)), None):
        text = content.decode(encoding, errors="replace")
    else:
        # 0xA0 is the no-break space of every legacy Windows code page.
        text = content.decode("utf-8-sig", errors="surrogateescape").replace("\udca0", " ")
    text = re.sub(r"[\x85\u2028\u2029]", "\v", text)  # A line break that does not end a comment.
    return re.sub(r"[^\S\0-\x7f]", " ", text.rstrip(_PADDING)).encode(errors="replace")


def strip_comments(content: bytes) -> bytes:
    """Return `content` as UTF-8 without `#` comments."""
    content = normalize_to_utf8(content)
    return re.sub(rb"#[^\r\n]*", b"", content) if b"#" in content else content


def normalize_mesh_text(content: bytes) -> bytes:
    """Return `content`, in which whitespace separates numbers, without comments and with decimal points."""
    return strip_comments(content).replace(b",", b".")


def strip_trailing_text(text: bytes) -> bytes:
    """Return `text` without the lines, after its last line of numbers, that do not start with a number."""
    end = len(text)
    start = max(0, end - MAX_TRAILER_BYTES)
    for line in reversed(text[start:].splitlines(keepends=True)):
        if _NUMERIC_LINE.match(line):
            return text[:end] if text[end:].strip() else text
        end -= len(line)
    return text


def is_padding(data: bytes) -> bool:
    """Return whether `data` is only whitespace, null bytes and end-of-file marks."""
    return not data.strip(b" \t\r\n" + _PADDING.encode())
