"""Colors, styles and SVG output shared by all figures."""

import io
import threading
import warnings

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

TEXT_COLOR, FILL_COLOR, ACCENT_COLOR, WARNING_COLOR = "#33404d", "#e8f0f8", "#1f6fb2", "#c4561d"
MUTED_COLOR = "#9aa7b3"

_COLOR_COUNT, _LINE_STYLES = 10, ("-", "--", ":", "-.")
_STYLE_LOCK = threading.Lock()  # rcParams are global, and the MLflow thread also draws.


def render_svg(figure: Figure) -> str:
    """Return `figure` as SVG. Text is not converted to paths, so the viewer's fonts supply any script."""
    text = io.StringIO()
    with (
        _STYLE_LOCK,
        rc_context({"svg.fonttype": "none", "svg.hashsalt": "shapenas"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing|.*does not support|constrained_layout")
        figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()


def style_axes(axes: Axes) -> None:
    """Give `axes` a light grid and remove its top and right spines."""
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def format_percent_tick(score: float, _: object) -> str:
    """Format the tick value `score`, a fraction, as a percentage."""
    return f"{100 * score:.4g}%"


def get_line_style(line_index: int) -> str:
    """Return a dash pattern that tells the line at `line_index` from earlier ones of the same color."""
    return _LINE_STYLES[line_index // _COLOR_COUNT % len(_LINE_STYLES)]


def escape_label(text: str) -> str:
    """Escape `text` for matplotlib, which parses dollar signs as math, and replace control characters."""
    return "".join(
        character if character.isprintable() or character == "\n" else "?" for character in text
    ).replace("$", r"\$")
