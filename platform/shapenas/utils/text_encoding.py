"""Decoding of study files and label tables."""

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE


def decode_text(content: bytes, encoding: str | None = None) -> str:
    """Decode `content` as its byte-order mark specifies, or else as `encoding`, which defaults to UTF-8.

    The encoding is never detected: a few bytes of one legacy code page are usually valid in several others.

    Raises:
        UnicodeError: If `content` is not valid text in that encoding. The message continues a sentence about
            the file, as in "it is not UTF-8 text: line 2 has the byte 0xE4".
    """
    if content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        encoding = "UTF-16"
    elif content.startswith(BOM_UTF8) or not encoding:
        encoding = "UTF-8"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise UnicodeError(
            f"it is not {encoding} text: line {line_number} has the byte 0x{content[error.start]:02X}"
        ) from None
    if "\0" in text:
        raise UnicodeError(
            f"it is not {encoding} text: it has null characters, like UTF-16 without a byte-order mark, "
            "UTF-32 or a binary file"
        )
    return text.removeprefix("\ufeff")


def check_encoding_name(encoding: str) -> None:
    """Raise ValueError unless `encoding` names a text encoding."""
    try:
        "a".encode(encoding)  # Unlike `codecs.lookup`, this rejects codecs such as "hex".
    except LookupError, ValueError:
        raise ValueError("give the name of a text encoding, such as cp1252, cp1251, cp932 or gbk") from None
