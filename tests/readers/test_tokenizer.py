import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shapenas.readers.tokenizer import Tokenizer


@settings(max_examples=200)
@given(text=st.text("vf1/ \t\n\r\v\f\x1c\x1f\0é"))
def test_tokenizer_splits_like_str(text):
    lines = [[token.partition("/")[0] for token in line.split()] for line in text.splitlines()]
    lines = [kept for line in lines if (kept := list(filter(None, line)))]
    tokens = Tokenizer(text.encode(), truncate_at=b"/")
    assert tokens.line_lengths.tolist() == [len(line) for line in lines]
    assert tokens.match_first_token(b"v").tolist() == [line[0] == "v" for line in lines]


@given(
    numbers=st.lists(st.floats(), min_size=1),
    style=st.sampled_from(["{!r}", "{:.6f}", "{:+.9E}", "{:.25e}", "{:#.0f}"]),
)
def test_parse_floats_matches_builtin_float(numbers, style):
    formatted = [style.format(number) for number in numbers]
    tokens = Tokenizer("".join(f"v {token} 0\n" for token in formatted).encode())
    actual = tokens.parse_floats(np.arange(len(numbers)), range(1, 2), "vertex")
    np.testing.assert_array_equal(actual[:, 0], [float(token) for token in formatted])


@given(
    numbers=st.lists(st.integers(1 - 10**18, 10**18 - 1), min_size=1), style=st.sampled_from(["d", "+07d"])
)
def test_parse_integers_matches_builtin_int(numbers, style):
    tokens = Tokenizer(" ".join(format(number, style) for number in numbers).encode())
    assert tokens.parse_integers(np.arange(1), range(len(numbers)), "face").tolist() == [numbers]


@pytest.mark.parametrize("parse", [Tokenizer.parse_floats, Tokenizer.parse_integers])
@pytest.mark.parametrize("token", ["", "-", "--1", "+-1", "1-", "1,5", "0x1", "1_0", "1e", "1\0", "½"])
def test_tokenizer_rejects_non_numeric_tokens(parse, token):
    with pytest.raises(ValueError, match="a face line is incomplete or not numbers"):
        parse(Tokenizer(f"1 2\n1 {token}".encode()), np.arange(2), range(2), "face")
