"""An image network shared by all views, with max pooling over the views after a chosen layer."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from shapenas_spaces.architecture import Outputs

# ImageNet's statistics per colour channel, which pretrained weights expect.
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class PooledNetwork(nn.Module):
    """A view-pooled classifier. One instance must not run in several threads at once.

    Args:
        backbone: The image network, without a classifier.
        feature_count: The length of the output of `backbone`.
        pool_after: The name of the layer of `backbone` whose output is pooled, or None for the whole.
        class_count: The number of classes.
        bfloat16: Whether a CPU with native bfloat16 may train in it.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        feature_count: int,
        pool_after: str | None,
        class_count: int,
        *,
        bfloat16: bool,
    ) -> None:
        super().__init__()
        layer_names = [name for name, _ in backbone.named_modules() if name]
        if pool_after is not None and pool_after not in layer_names:
            outer_names = ", ".join(name for name in layer_names if name.count(".") < 2)
            raise ValueError(f"the network has no layer {pool_after!r}; its outer ones are {outer_names}")
        self.backbone = backbone.to(memory_format=torch.channels_last)
        self._view_pooling = _ViewPoolingHook()
        backbone.get_submodule(pool_after or "").register_forward_hook(self._view_pooling)
        # The backbone uses torch's own kernels, so a CPU with bfloat16 can train in it, as a GPU does.
        self._uses_cpu_bfloat16 = bfloat16 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        self.classifier = nn.Linear(feature_count, class_count)
        self.register_buffer("mean", torch.tensor(_MEAN), persistent=False)
        self.register_buffer("deviation", torch.tensor(_STD), persistent=False)

    def forward(self, views: Tensor) -> Outputs:
        """Classify `views`, which is (batch, view, height, width) with values from 0 to 1."""
        images = ((views.flatten(0, 1)[..., None] - self.mean) / self.deviation).permute(0, 3, 1, 2)
        pooling = self._view_pooling
        pooling.view_count = views.shape[1]
        try:
            with self._make_autocast_context(views):
                descriptor = self.backbone(images).to(views.dtype)
            view_features = pooling.view_features
        finally:
            pooling.view_count = pooling.view_features = None
        return Outputs(self.classifier(descriptor), descriptor, view_features=view_features)

    def _make_autocast_context(self, views: Tensor) -> AbstractContextManager[object]:
        if self._uses_cpu_bfloat16 and self.training and views.is_cpu:
            return torch.autocast("cpu", torch.bfloat16)
        return nullcontext()


class _ViewPoolingHook:
    """A forward hook that takes the maximum over `view_count` views, and records their features.

    It does nothing while `view_count` is None, so the backbone alone remains an image network.
    """

    def __init__(self) -> None:
        self.view_count: int | None = None
        self.view_features: Tensor | None = None

    def __call__(self, _layer: nn.Module, _inputs: object, features: Tensor) -> Tensor:
        if self.view_count is None:
            return features
        features = torch.unflatten(features, 0, (-1, self.view_count))
        self.view_features = features.mean((3, 4)) if features.ndim == 5 else features.flatten(2)
        return features.amax(1)
