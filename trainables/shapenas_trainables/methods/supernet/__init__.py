"""The differentiable multi-view search of Auto-MVCNN."""

from shapenas_trainables.methods.spec import Control, Method, lazy_callable
from shapenas_trainables.methods.supernet.settings import FINETUNING_PRESETS, PRESETS

SUPERNET = Method(
    name="supernet",
    input="views",
    presets=PRESETS,
    finetuning_presets=FINETUNING_PRESETS,
    search=lazy_callable(f"{__name__}.search:SupernetSearch"),
    loss=lazy_callable("shapenas_trainables.training.losses:build_multiview_loss"),
    shares_search_across_widths=True,
    retraining_only_keys=("retrain", "fusion_cells", "loss_weights"),
    derive_result=lazy_callable(f"{__name__}.architectures:derive_result"),
    space="multiview",
    control=Control("supernet-random", lazy_callable(f"{__name__}.architectures:plan_random_control")),
    compute_min_cost=lazy_callable(f"{__name__}.architectures:compute_min_cost"),
)
