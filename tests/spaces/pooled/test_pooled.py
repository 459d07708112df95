from functools import partial

import pytest
import timm
import torch

from shapenas_spaces import PooledArchitecture, load_architecture
from shapenas_spaces.cost import measure_cost


def make_pooled_architecture(network, pool_after=None, views=3, size=32):
    return PooledArchitecture(
        classes=40, network=network, pool_after=pool_after, views=views, image_size=size
    )


@pytest.mark.parametrize(
    ("network", "millions", "gmacs"), [("resnet18", 11.2, 21.8), ("resnet50", 23.6, 49.0)]
)
def test_resnet_cost_matches_published_figures(network, millions, gmacs):
    cost = measure_cost(make_pooled_architecture(network, "layer4", views=12, size=224))
    assert (round(cost.parameters / 1e6, 1), round(cost.macs / 1e9, 1)) == (millions, gmacs)


def check_pooling(architecture):
    network = load_architecture(architecture.to_json()).build().eval()
    views = torch.rand(2, *architecture.input_shape)
    outputs = network(views)
    assert outputs.logits.shape == (2, 40) and outputs.view_features.shape[:2] == (2, 3)
    torch.testing.assert_close(
        network(views[:1, [2, 0, 1, 0]]).descriptor, outputs.descriptor[:1], rtol=1e-3, atol=1e-4
    )
    network.train()(views).logits.sum().backward()
    assert all(weight.grad is not None for weight in network.parameters())


@pytest.mark.parametrize("layer", [None, "layer1", "layer4"])
def test_descriptor_ignores_view_order_and_repeats(layer):
    check_pooling(make_pooled_architecture("resnet18", layer))


def test_pool_after_reduces_cost_and_rejects_unknown_layer():
    assert (
        measure_cost(make_pooled_architecture("resnet18", "layer1")).macs
        < 0.7 * measure_cost(make_pooled_architecture("resnet18")).macs
    )
    with pytest.raises(ValueError, match=r"no layer 'conv5'.*layer4"):
        make_pooled_architecture("resnet18", "conv5").build()


@pytest.mark.parametrize(
    ("network", "layer"),
    [("vgg11", "features.15"), ("mobilenetv3_large_100", None), ("efficientnet_b0", "blocks.4")],
)
def test_pooled_network_supports_timm_backbones(network, layer, monkeypatch):
    if network == "vgg11":  # At its full width, the head has 120 million weights to initialise.
        monkeypatch.setattr(timm, "create_model", partial(timm.create_model, mlp_ratio=1 / 128))
    assert measure_cost(make_pooled_architecture(network, layer)).macs > 0
    check_pooling(make_pooled_architecture(network, layer))


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_resnet_matches_timm(name):
    expected = timm.create_model(name, num_classes=0, zero_init_last=False)
    actual, images = make_pooled_architecture(name).build().backbone, torch.randn(2, 3, 64, 64)
    actual.load_state_dict(expected.state_dict())
    torch.testing.assert_close(actual.eval()(images), expected.eval()(images), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("size", [16, 32])
def test_gradients_do_not_depend_on_uninitialized_memory(size):
    network = make_pooled_architecture("resnet18", size=size).build()
    views = torch.rand(4, 3, size, size)
    gradients = []
    for fill_value in (0, torch.nan, 1e9):
        [torch.full((1 << power,), fill_value) for power in range(10, 23)]
        gradients.append(
            torch.autograd.grad(network(views).logits.square().sum(), list(network.parameters()))
        )
    torch.testing.assert_close(gradients[1:], gradients[:-1], rtol=0, atol=0)
