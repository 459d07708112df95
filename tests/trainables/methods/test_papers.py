"""The papers' protocols and the baselines, in complete trials."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from shapenas_spaces import PooledArchitecture, load_architecture
from shapenas_spaces.cost import measure_cost
from shapenas_spaces.voxel.architecture import VoxelArchitecture
from shapenas_spaces.voxel.morphisms import Deepen, Pool, Widen
from shapenas_trainables.methods.beam.tree import BeamTree
from shapenas_trainables.methods.registry import METHODS
from tests.support.tiny_settings import make_tiny_settings
from tests.support.trials import load_saved_network, make_spec, run_trial
from tests.trainables.methods.test_beam import list_both_children


@pytest.fixture
def run_method(dataset, tmp_path):
    """Runs a tiny trial, and returns its runner."""

    def run(name, preset="smoke", channels=4, **overrides):
        settings = make_tiny_settings(name, step_count=2, preset=preset, **overrides)
        return run_trial(make_spec(name, dataset, settings=settings, channels=channels), tmp_path)

    return run


def test_paper_supernet_keeps_every_edge_and_uses_zero_padding(run_method):
    trial = run_method("supernet", "paper", search_channels=4)
    architecture = load_architecture(trial.architecture_json)
    assert all([len(edges) for edges in cell] == [4, 6, 8, 10] for cell in architecture.cells.values())
    assert not architecture.circular and all(len(set(edges)) == len(edges) for edges in architecture.normal)


def test_paper_beam_returns_best_training_accuracy_without_retraining(run_method):
    generative = METHODS["beam"].presets["smoke"].generative
    trial = run_method(
        "beam", "paper", hidden=8, depth=1, max_rounds=1, generative=replace(generative, layers="all")
    )
    nodes = {entry["name"]: entry["metrics"] for entry in trial.history.candidates}
    winner, result = nodes[trial.final_metrics["candidate"]], trial.final_metrics["metrics"]
    assert result["train_accuracy"] == max(node["train_accuracy"] for node in nodes.values())
    assert result["val_loss"] == winner["val_loss"] and len(nodes) == 3


@pytest.mark.parametrize(("rank_by", "beam"), [("accuracy", "widen"), ("training_gain", "deepen")])
def test_training_gain_ranking_follows_weak_parent(rank_by, beam):
    scores = {(): 0.5, ("widen",): 0.8, ("deepen",): 0.2, ("widen", "widen"): 0.9}
    tree = BeamTree(make_tiny_settings("beam", width=1, rank_by=rank_by), list_both_children)
    while not tree.rounds:
        tree.record_rank(tree.list_untrained_nodes()[0], (scores.get(tree.list_untrained_nodes()[0], 0.6),))
    assert tree.beam == [(beam,)] and tree.best_node == ("widen", "widen")


@pytest.mark.parametrize("sigmoid", [False, True])
def test_pooling_preserves_convolutions_and_later_morphisms_preserve_outputs(sigmoid):
    root = (
        VoxelArchitecture.make_root(3, 2, 8).with_sigmoids()
        if sigmoid
        else VoxelArchitecture.make_normalized_root(3, 2, 8, 0)
    )
    weights, architecture = root.build().state_dict(), Pool().grow_architecture(root)
    network, grids = architecture.build().eval(), (torch.rand(3, 30, 30, 30) < 0.3).float()
    network.load_state_dict(Pool().transfer_weights(root, weights))
    assert torch.equal(network.convolutions[1].weight, weights["convolutions.1.weight"])
    assert measure_cost(architecture).parameters < measure_cost(root).parameters
    for action in (Widen(), Deepen(3)):
        child = action.grow_architecture(architecture).build().eval()
        child.load_state_dict(action.transfer_weights(architecture, network.state_dict()))
        torch.testing.assert_close(child(grids).logits, network(grids).logits, atol=1e-4, rtol=1e-3)


def test_beam_pools_each_layer_at_most_once(run_method):
    names = [
        entry["name"]
        for entry in run_method("beam", max_pool=True, max_rounds=1, hidden=8).history.candidates
    ]
    assert "root-pool-widen" in names and "root-pool-pool" not in names


def test_ablations_change_only_named_fields(run_method):
    default = load_architecture(run_method("supernet").architecture_json)
    ablated = run_method("supernet", channels=6, fusion_cells=False, loss_weights=(0.2, 0.2, 0.6))
    architecture = load_architecture(ablated.architecture_json)
    assert architecture == replace(default, channels=6, top_cells="normal", loss_weights=(1, 1, 0.6 / 0.2))
    network, views = architecture.build().eval(), torch.rand(1, *architecture.input_shape)
    torch.testing.assert_close(network(views[:, [1, 0, 2, 3]]).descriptor, network(views).descriptor)


@pytest.mark.parametrize(
    ("name", "min_parameters", "max_parameters"), [("darts", 1e4, 1e5), ("shapenets", 11e6, 12e6)]
)
def test_baseline_trial_trains_and_reports_metrics(run_method, name, min_parameters, max_parameters):
    metrics = run_method(name).final_metrics["metrics"]
    assert (
        min_parameters < metrics["parameters"] < max_parameters
        and {"train_loss", "test_auc", "shape_macs"} <= metrics.keys()
    )


def test_published_weights_initialize_training_and_mismatches_are_rejected(run_method, tmp_path):
    backbone = PooledArchitecture(classes=2, network="resnet18", views=1, image_size=16).build().backbone
    weights = {
        name: torch.full_like(tensor, 0.01).contiguous() for name, tensor in backbone.state_dict().items()
    }
    save_file(weights, tmp_path / "model.safetensors")
    trained = run_method("mvcnn", weights=str(tmp_path)).spec
    assert (load_saved_network(trained, tmp_path)[1]["backbone.conv1.weight"] - 0.01).abs().max() < 0.005
    for changes, message in [
        ({"network": "resnet50"}, "holds no weights of resnet50"),
        ({"pool_after": "layer1.0.conv1"}, "cannot run on 16-pixel views"),
    ]:
        with pytest.raises(ValueError, match=message):
            trained.method.check_settings(replace(trained.settings, **changes), trained.data.train)
