"""Operators and memory traffic of one forward and backward pass, counted on the meta device."""

import torch

from benchmarks.train import make_derived_architecture
from shapenas_spaces.backends import list_backends
from shapenas_spaces.multiview.config import MacroConfig
from shapenas_spaces.multiview.supernet import Supernet
from shapenas_spaces.traffic import measure_traffic
from shapenas_trainables.data.loaders import Batch
from shapenas_trainables.training.losses import compute_loss, make_multiview_terms

# Batch size, image size, channels, and the supernet's channel parts.
_CASES = {
    "Supernet, quick": (32, 64, 16, 4),
    "Derived, quick": (16, 64, 16, None),
    "Supernet, full": (36, 224, 16, 1),
    "Derived, full": (32, 224, 24, None),
}


def print_traffic(_device, _directory):
    """Print a table with one column for each CUDA backend. The reference comes first."""
    backends = list_backends("cuda")[::-1]
    print(f"| Operators and GB a pass | {' | '.join(backends)} |\n|---|{'--:|' * len(backends)}")
    for name, case in _CASES.items():
        counts = [_measure_pass(backend, *case) for backend in backends]
        cells = [f"{count.operator_count:,} / {count.byte_count / 1e9:.3g}" for count in counts]
        print(f"| {name}, {case[0]}×12×{case[1]}² | {' | '.join(cells)} |")


def _measure_pass(backend, batch_size, image_size, channels, channel_parts):
    fields = {"classes": 40, "views": 12, "image_size": image_size, "channels": channels}
    with torch.device("meta"):
        if channel_parts:
            network = Supernet(MacroConfig(**fields), channel_parts, backend)
        else:
            network = make_derived_architecture(**fields).build(backend)
        views, labels = torch.empty(batch_size, 12, image_size, image_size), torch.arange(batch_size)
    batch, terms = Batch({"views": views}, labels, labels, labels), make_multiview_terms((1, 1, 1))
    return measure_traffic(lambda: compute_loss(terms, network(views), batch, 0.1)[0].backward())
