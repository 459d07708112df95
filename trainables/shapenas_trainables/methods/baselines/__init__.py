"""Manually designed networks, which are trained and evaluated like the searched ones."""

from shapenas_trainables.methods.baselines import settings
from shapenas_trainables.methods.spec import Method, lazy_callable

MVCNN = Method(
    name="mvcnn",
    input="views",
    presets=settings.MVCNN_PRESETS,
    make_architecture=lazy_callable(f"{__name__}.networks:make_mvcnn_architecture"),
    make_initial_weights=lazy_callable(f"{__name__}.networks:load_published_weights"),
    check_settings=lazy_callable(f"{__name__}.networks:check_mvcnn_settings"),
    space="pooled",
    has_fixed_width=True,
)
DARTS = Method(
    name="darts",
    input="views",
    presets=settings.DARTS_PRESETS,
    make_architecture=lazy_callable(f"{__name__}.networks:make_darts_architecture"),
    shares_search_across_widths=True,
)
SHAPENETS = Method(
    name="shapenets",
    input="voxels",
    presets=settings.SHAPENETS_PRESETS,
    make_architecture=lazy_callable(f"{__name__}.networks:make_shapenets_architecture"),
    make_initial_weights=lazy_callable("shapenas_trainables.methods.generative.stack:make_initial_weights"),
    has_fixed_width=True,
)
