"""The difference between a shapenas network and a plain network with the same weights.

A pair is (plain parameter, shapenas parameter, the rows of the latter that hold the former).
"""

import torch

from benchmarks.plain_beam import PlainVoxelNetwork
from benchmarks.plain_darts import PlainNetwork
from benchmarks.train import make_derived_architecture
from shapenas_spaces import VoxelArchitecture
from shapenas_spaces.backends import assign_backend
from shapenas_spaces.multiview.supernet import Supernet
from shapenas_spaces.voxel.morphisms import Deepen

# For `check_backend`. In float32, rounding changes the sign of a few ReLU inputs, and with it the gradients.
TOLERANCES = {torch.float32: 5e-2, torch.float64: 1e-8}


def check_backend(device, backend, dtype=torch.float32):
    """Return the largest relative error of `backend` against the plain networks, for each kind of network.

    The tolerance for `dtype` is returned too. The Triton and CPU kernels run only if `dtype` is float32.
    """
    torch.manual_seed(0)
    derived = make_derived_architecture(classes=3, views=5, image_size=28, channels=8)
    voxel = Deepen(5).grow_architecture(VoxelArchitecture.make_normalized_root(3, 16, hidden=128, dropout=0))
    cases = {
        "supernet": (derived, pair_supernets(derived, 1, device, dtype)),
        "partial supernet": (derived, pair_supernets(derived, 4, device, dtype)),
        "derived": (
            derived,
            pair_networks(derived.build(), PlainNetwork(derived, cells=derived.cells), device, dtype),
        ),
        "voxel": (voxel, pair_networks(voxel.build(), PlainVoxelNetwork(voxel), device, dtype)),
    }
    errors = {}
    for name, (architecture, (fast, plain, pairs)) in cases.items():
        assign_backend(fast, backend)
        inputs = torch.rand(8, *architecture.input_shape).to(device, dtype)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            relative_errors = compute_relative_errors(
                fast, plain, pairs, inputs.round() if architecture is voxel else inputs
            )
        errors[name] = torch.tensor(list(relative_errors.values())).max().item()  # Keeps a NaN.
    return errors, TOLERANCES[dtype]


def pair_parameters(plain, fast, edge=0):
    """Pair the parameters of `plain` and `fast`. A batched operation stores `edge` as one block of rows."""
    return [
        (
            plain_parameter,
            fast_parameter,
            slice(edge * len(plain_parameter), (edge + 1) * len(plain_parameter)),
        )
        for plain_parameter, fast_parameter in zip(plain.parameters(), fast.parameters(), strict=True)
    ]


@torch.no_grad()
def copy_paired_weights(pairs):
    """Copy every shapenas parameter in `pairs` to its plain counterpart, and return `pairs`."""
    for plain_parameter, fast_parameter, rows in pairs:
        if plain_parameter.ndim == 1:  # The initial ones and zeros would hide a missing scale or shift.
            fast_parameter.add_(0.2 * torch.randn_like(fast_parameter))
        plain_parameter.copy_(fast_parameter[rows])
    return pairs


def pair_networks(fast, plain, device="cpu", dtype=torch.float32):
    """Return `fast`, `plain` and their pairs, with equal weights. Their parameter order must match."""
    return fast.to(device, dtype), plain.to(device, dtype), copy_paired_weights(pair_parameters(plain, fast))


def pair_supernets(macro_config, channel_parts, device="cpu", dtype=torch.float32):
    """Return a supernet, a plain DARTS network with equal weights, and their pairs."""
    fast = Supernet(macro_config, channel_parts).to(device, dtype)
    plain = PlainNetwork(macro_config, channel_parts).to(device, dtype)
    fast.alpha.normal_().requires_grad_()
    pairs = [(plain.alpha, fast.alpha, slice(None))]
    for name in ("stem", "stem_top", "view_classifier", "descriptor_norm", "classifier"):
        pairs += pair_parameters(getattr(plain, name), getattr(fast, name))
    for cell, stage in zip(plain.cells, [*fast.backbone, *fast.fusion], strict=True):
        pairs += pair_parameters(cell.fit_older, stage.fit_older) + pair_parameters(
            cell.fit_newer, stage.fit_newer
        )
        for mixed, (source, target) in zip(cell.edges, macro_config.edges, strict=True):
            for name, operation in stage.cell.leaving[source].wide.items():
                pairs += pair_parameters(mixed.ops[name], operation, edge=target - max(2, source + 1))
    assert len(pairs) == len(list(plain.parameters()))
    return fast, plain, copy_paired_weights(pairs)


def compute_relative_errors(fast, plain, pairs, inputs):
    """Return the relative errors of `fast` against `plain` on `inputs`.

    They cover the training outputs, the gradient of the first parameter (α, in a supernet), the other
    gradients, and the evaluation outputs.
    """
    outputs = [
        torch.cat([output.flatten() for output in network(inputs) if output is not None])
        for network in (fast, plain)
    ]
    direction = torch.randn_like(outputs[0])
    for output in outputs:
        (output @ direction).backward()
    gradients = [
        (fast_parameter.grad[rows].flatten(), plain_parameter.grad.flatten())
        for plain_parameter, fast_parameter, rows in pairs
    ]
    with torch.no_grad():
        evaluated = [network.eval()(inputs).descriptor for network in (fast, plain)]
    compared = {
        "outputs": outputs,
        "first gradient": gradients[0],
        "weight gradients": [torch.cat(side) for side in zip(*gradients[1:], strict=True)],
        "evaluation": evaluated,
    }
    return {
        name: ((actual - expected).norm() / expected.norm()).item()
        for name, (actual, expected) in compared.items()
    }
