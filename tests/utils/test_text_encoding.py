import pytest

from shapenas.utils.text_encoding import decode_text

TEXT = "file,label\na.stl,Gehäuse\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("given_encoding", [None, "cp1252"])
def test_decode_text_follows_byte_order_mark(encoding, given_encoding):
    assert decode_text(f"\ufeff{TEXT}".encode(encoding), given_encoding) == TEXT


@pytest.mark.parametrize("encoding", [None, "cp1252", "cp850", "utf-16-be"])
def test_decode_text_uses_given_encoding_or_utf8(encoding):
    assert decode_text(TEXT.encode(encoding or "utf-8"), encoding) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("cp1252"), "not UTF-8 text: line 2 has the byte 0xE4"),
        ("file,label".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        (TEXT.encode("utf-32"), "UTF-32"),
    ],
)
def test_decode_text_names_cause_instead_of_guessing(content, message):
    with pytest.raises(UnicodeError, match=message):
        decode_text(content)
