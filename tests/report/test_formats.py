import csv
import io

import pandas as pd

from shapenas.report.formats import Number, format_csv, format_latex, format_markdown, serialize_table

SPECIAL_NAMES = ["<b>M8</b>", "=A1", "50%_nut", r"$\x$|[&"]


def test_table_formats_escape_user_text():
    table = pd.DataFrame({"Class": SPECIAL_NAMES, "Gain": [Number(-1.5)] * 4})
    assert list(csv.reader(io.StringIO(format_csv(table))))[1:3] == [["<b>M8</b>", "-1.5"], ["'=A1", "-1.5"]]
    assert r"\textless{}b\textgreater{}M8" in format_latex(table)
    assert r"50\%\_nut & $-$1.5" in format_latex(table)
    assert r"\<b\>M8\</b\>" in format_markdown(table)
    assert r"\$\\x\$\|\[\&" in format_markdown(table)


def test_csv_keeps_full_precision_and_text_that_looks_numeric():
    table = pd.DataFrame(
        {
            "Name": ["007", "1,5 ± 2"],
            "Score": [Number.from_fraction(0.91537, 0.003), Number()],
            "Size": [Number(12000, ",.0f"), Number(7, ",.0f")],
        }
    )
    files = serialize_table(table, "")
    assert files["csv"].decode() == '\ufeffName,Score,Score SD,Size\n007,91.537,0.3,12000\n"1,5 ± 2",,,7\n'
    assert "| --- | --: | --: |\n| 007 | 91.5 ± 0.3 | 12,000 |" in files["md"].decode()


def test_caption_stays_on_one_comment_line():
    files = serialize_table(pd.DataFrame({"Name": ["a"]}), "In percent.\n\\input{x}")
    assert files["tex"].decode().splitlines()[0] == r"% In percent. \input{x}"
    assert "In percent." in files["md"].decode()
