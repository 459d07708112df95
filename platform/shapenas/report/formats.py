"""Serializes tables as CSV, Markdown and LaTeX, escaping user-supplied text.

A report table is a DataFrame whose cells are strings, integers or `Number`s. Numbers keep their full
precision until a table is rendered.
"""

import math
import re
from dataclasses import dataclass
from typing import Self

import pandas as pd

_NUMBER_PATTERN = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, these would be parsed as options of the preceding line break.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "–": "--"}
    | {"α": r"$\alpha$", "τ": r"$\tau$"}
)


@dataclass(frozen=True)
class Number:
    """A numeric table cell.

    Attributes:
        value: The value, in the unit that is displayed. NaN means that it is missing.
        format_spec: The format specification for display.
        std: The standard deviation that is shown beside it, or NaN for none.
    """

    value: float = math.nan
    format_spec: str = ".1f"
    std: float = math.nan

    @classmethod
    def from_fraction(cls, fraction: float, std: float = math.nan, *, signed: bool = False) -> Self:
        """Return `fraction` and its `std` in percent. If `signed`, a positive value is shown with a plus."""
        return cls(100 * fraction, "+z.1f" if signed else ".1f", 100 * std)

    def __str__(self) -> str:
        if pd.isna(self.value):
            return "–"
        text = format(self.value, self.format_spec)
        return text if pd.isna(self.std) else f"{text} ± {self.std:{self.format_spec}}"


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage without the percent sign, or as a dash if it is missing."""
    return str(Number.from_fraction(fraction))


def format_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV. A cell that a spreadsheet would evaluate is prefixed with an apostrophe."""
    text_columns = table.columns[~table.dtypes.map(pd.api.types.is_numeric_dtype).astype(bool)]
    escaped = table.assign(**{column: table[column].map(_escape_formula) for column in text_columns})
    return str(escaped.rename(columns=_escape_formula).to_csv(index=False, lineterminator="\n"))


def encode_spreadsheet_csv(table: pd.DataFrame) -> bytes:
    """Return `table` as UTF-8 CSV with a byte order mark, without which Excel assumes a legacy encoding."""
    return format_csv(table).encode("utf-8-sig", "backslashreplace")


def serialize_table(table: pd.DataFrame, caption: str) -> dict[str, bytes]:
    """Return the contents of the files for `table` and its `caption`, by file extension."""
    caption = " ".join(caption.split())
    return {
        "csv": encode_spreadsheet_csv(unwrap_numbers(table)),
        "md": f"{format_markdown(table)}\n{_escape_markdown(caption)}\n".encode(errors="backslashreplace"),
        "tex": f"% {caption}\n{format_latex(table)}".encode(errors="backslashreplace"),
    }


def unwrap_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """Replace each `Number` in `table` by its value, and give standard deviations a column of their own."""
    columns: dict[str, list[object]] = {}
    for name, cells in table.items():
        columns[name] = [_simplify_float(cell.value) if isinstance(cell, Number) else cell for cell in cells]
        deviations = [_simplify_float(cell.std) if isinstance(cell, Number) else None for cell in cells]
        if any(deviation is not None for deviation in deviations):
            columns[f"{name} SD"] = list(deviations)
    return pd.DataFrame(columns, dtype=object).convert_dtypes()


def format_markdown(table: pd.DataFrame) -> str:
    """Return `table` as a Markdown table."""
    header, *rows = (
        [_escape_markdown(_format_cell(cell)) for cell in row] for row in (table.columns, *table.to_numpy())
    )
    rule = ["---" if is_text else "--:" for is_text in find_text_columns(table)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def format_latex(table: pd.DataFrame) -> str:
    """Return `table` as a booktabs tabular. The escaping in pandas misses <, >, | and [."""
    header, *rows = (
        " & ".join(map(_format_latex_cell, row)) + r" \\" for row in (table.columns, *table.to_numpy())
    )
    columns = "".join("l" if is_text else "r" for is_text in find_text_columns(table))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def find_text_columns(table: pd.DataFrame) -> list[bool]:
    """Return, for each column of `table`, whether it contains text."""
    return [any(isinstance(cell, str) for cell in column) for _, column in table.items()]


def _simplify_float(value: float) -> float | None:
    """Remove the rounding error of unit conversions, as in 100 * 0.07."""
    return None if pd.isna(value) else float(f"{value:.12g}")


def _format_cell(cell: object) -> str:
    return " ".join(str(cell).split())


def _escape_formula(cell: object) -> object:
    if not isinstance(cell, str) or _NUMBER_PATTERN.fullmatch(cell):
        return cell
    return f"'{cell}" if cell.lstrip().startswith(tuple("=+-@")) else cell


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$!:@]", r"\\\g<0>", text)


def _format_latex_cell(cell: object) -> str:
    text = _format_cell(cell).translate(_LATEX_ESCAPES)
    return f"$-${text[1:]}" if isinstance(cell, Number) and str(cell).startswith("-") else text
