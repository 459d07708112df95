"""The Jinja templates of the report."""

from base64 import b64encode
from functools import cache

import jinja2

from shapenas.report.formats import find_text_columns, format_percent


@cache
def get_template(filename: str) -> jinja2.Template:
    """Return the template in `filename`. It escapes every value that it inserts."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shapenas.report"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "percent": format_percent,
        "data_url": _make_data_url,
        "text_columns": find_text_columns,
    }
    return environment.get_template(filename)


def _make_data_url(content: str | bytes, media_type: str) -> str:
    content = content.encode(errors="replace") if isinstance(content, str) else content
    return f"data:{media_type};base64,{b64encode(content).decode()}"
