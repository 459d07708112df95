"""The beam search that grows voxel networks."""

from shapenas_trainables.methods.beam.settings import PRESETS
from shapenas_trainables.methods.spec import Control, Method, lazy_callable

BEAM = Method(
    name="beam",
    input="voxels",
    presets=PRESETS,
    search=lazy_callable(f"{__name__}.search:BeamSearch"),
    preset_channels={"paper": (16,)},
    make_initial_weights=lazy_callable("shapenas_trainables.methods.generative.stack:make_initial_weights"),
    compute_backtracks=lazy_callable(f"{__name__}.search:compute_backtracks"),
    supports_parallel_jobs=True,
    space="voxel",
    control=Control("beam-root", lazy_callable(f"{__name__}.architectures:plan_root_control")),
    compute_min_cost=lazy_callable(f"{__name__}.architectures:compute_min_cost"),
)
