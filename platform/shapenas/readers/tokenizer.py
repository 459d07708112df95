"""Splits text into lines and tokens and parses numeric columns, with no Python object per line or token."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shapenas.geometry.jit import kernel, unsigned
from shapenas.geometry.shape import Floats, Indices

Bytes = NDArray[np.uint8]

_SPACE, _BREAK, _TRUNCATE = 1, 2, 4
_ZERO, _PLUS, _MINUS = b"0+-"
_MAX_INTEGER_DIGITS = 18  # cannot overflow int64


class Tokenizer:
    """Splits UTF-8 `text` from byte `start` where `str.splitlines` and `str.split` split ASCII.

    Blank lines get no index. A token is truncated at its first character that is in `truncate_at`.
    """

    def __init__(self, text: bytes, start: int = 0, truncate_at: bytes = b"") -> None:
        byte_classes = np.zeros(256, np.uint8)
        byte_classes[list(b" \t\x1f")] = _SPACE
        byte_classes[list(b"\n\r\v\f\x1c\x1d\x1e")] = _BREAK
        byte_classes[list(truncate_at)] = _TRUNCATE
        self._text = np.frombuffer(text, np.uint8)[start:]
        max_token_count = np.count_nonzero(self._text <= ord(" ")) + 1
        edges, first_tokens = (
            np.empty(2 * max_token_count + 1, np.int64),
            np.empty(max_token_count + 1, np.int64),
        )
        self._bounds, self._first_tokens = _split_tokens(self._text, byte_classes, edges, first_tokens)
        self.line_lengths = np.diff(self._first_tokens)  # in tokens

    def get_line(self, index: int) -> str:
        """Return the text of line `index`."""
        start, end = (
            self._bounds[self._first_tokens[index], 0],
            self._bounds[self._first_tokens[index + 1] - 1, 1],
        )
        return self._text[start:end].tobytes().decode()

    def match_first_token(self, token: bytes) -> NDArray[np.bool_]:
        """Return, for each line, whether its first token is `token`."""
        return _match_tokens(
            self._text, self._bounds, self._first_tokens[:-1], np.frombuffer(token, np.uint8)
        )

    def __len__(self) -> int:
        return len(self._bounds)

    def find_token(self, token: bytes) -> Indices:
        """Return the indices of `token` among all tokens."""
        return np.flatnonzero(
            _match_tokens(self._text, self._bounds, np.arange(len(self)), np.frombuffer(token, np.uint8))
        )

    def parse_floats(self, lines: Indices, columns: range, line_type: str) -> Floats:
        """Return floats (lines, columns). `line_type` names such a line in errors."""
        return self.parse_float_runs(self._locate_columns(lines, columns, line_type), len(columns), line_type)

    def parse_float_runs(self, starts: Indices, count: int, line_type: str) -> Floats:
        """Return `count` floats from each token index in `starts`. Runs must be ordered and not overlap."""
        if len(starts) and (starts[0] < 0 or (np.diff(starts, append=len(self)) < count).any()):
            raise _make_line_error(line_type, "it is truncated")
        offsets, text = _join_tokens(self._text, self._bounds, starts, count)
        tokens = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))
        try:
            numbers = tokens.cast(pa.float64())  # rounds as `float` does, several times as fast
        except pa.ArrowInvalid as error:
            raise _make_line_error(line_type, str(error)) from error
        return np.frombuffer(numbers.buffers()[1], np.float64, len(numbers)).reshape(len(starts), count)

    def parse_all_floats(self, line_type: str) -> Floats:
        """Return every token as a float. `line_type` names a line in errors."""
        return self.parse_float_runs(np.zeros(1, np.int64), len(self), line_type).ravel()

    def parse_integers(self, lines: Indices, columns: range, line_type: str) -> Indices:
        """Return integers (lines, columns). `line_type` names such a line in errors."""
        first_tokens = self._locate_columns(lines, columns, line_type)
        numbers = np.empty((len(lines), len(columns)), np.int64)
        if (parsed_count := _parse_integer_rows(self._text, self._bounds, first_tokens, numbers)) < len(
            lines
        ):
            raise _make_line_error(line_type, repr(self.get_line(lines[parsed_count])))
        return numbers

    def _locate_columns(self, lines: Indices, columns: range, line_type: str) -> Indices:
        if (is_short := self.line_lengths[lines] < columns.stop).any():
            raise _make_line_error(line_type, repr(self.get_line(lines[is_short.argmax()])))
        return self._first_tokens[lines] + columns.start


def _make_line_error(line_type: str, detail: str) -> ValueError:
    return ValueError(f"a {line_type} line is incomplete or not numbers ({detail[:120]})")


@kernel
def _split_tokens(
    text: Bytes, byte_classes: Bytes, edges: Indices, first_tokens: Indices
) -> tuple[Indices, Indices]:
    """Return each token's start and end (tokens, 2), and each line's first token followed by the token count.

    An edge is written at every step, and kept by counting it: a branch would be mispredicted at each token.
    """
    edge_count, lines, was_gap, truncated = 0, 0, True, 0
    first_tokens[0] = 0
    for position in range(len(text) + 1):
        byte_class = int(byte_classes[text[position]]) if position < len(text) else _BREAK
        truncated = byte_class & _TRUNCATE if byte_class else truncated
        gap = byte_class | truncated != 0
        edges[unsigned(edge_count)] = position
        edge_count += gap != was_gap
        was_gap = gap
        if byte_class == _BREAK and edge_count > 2 * first_tokens[lines]:
            lines += 1
            first_tokens[lines] = edge_count // 2
    return edges[:edge_count].reshape(-1, 2), first_tokens[: lines + 1]


@kernel
def _match_tokens(text: Bytes, bounds: Indices, tokens: Indices, expected: Bytes) -> NDArray[np.bool_]:
    equal = np.empty(len(tokens), np.bool_)
    for index, token in enumerate(tokens):
        same = bounds[token, 1] - bounds[token, 0] == len(expected)
        for offset in range(len(expected)):
            same = same and text[bounds[token, 0] + offset] == expected[offset]
        equal[index] = same
    return equal


@kernel
def _join_tokens(text: Bytes, bounds: Indices, first_tokens: Indices, count: int) -> tuple[Indices, Bytes]:
    """Return `count` tokens from each of `first_tokens` as Arrow string offsets and data."""
    offsets, joined = np.zeros(len(first_tokens) * count + 1, np.int64), np.empty(len(text), np.uint8)
    size = 0
    for index, first in enumerate(first_tokens):
        for column in range(count):
            for position in range(bounds[first + column, 0], bounds[first + column, 1]):
                joined[unsigned(size)] = text[unsigned(position)]
                size += 1
            offsets[index * count + column + 1] = size
    return offsets, joined


@kernel
def _parse_integer_rows(text: Bytes, bounds: Indices, first_tokens: Indices, numbers: Indices) -> int:
    """Fill a row of `numbers` from each of `first_tokens`, and return the count before an invalid row."""
    for row, first in enumerate(first_tokens):
        for column in range(numbers.shape[1]):
            start, end = bounds[unsigned(first + column), 0], bounds[unsigned(first + column), 1]
            sign = text[unsigned(start)]
            start += (sign == _PLUS) | (sign == _MINUS)
            number, valid = 0, 0 < end - start <= _MAX_INTEGER_DIGITS
            for position in range(start, end):
                digit = text[unsigned(position)] - _ZERO
                number, valid = 10 * number + digit, valid & (digit >= 0) & (digit <= 9)
            if not valid:
                return row
            numbers[row, column] = -number if sign == _MINUS else number
    return len(first_tokens)
