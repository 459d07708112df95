"""A view-pooled image network as data."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

from torch import nn

from shapenas_spaces.architecture import Diagram, ViewArchitecture
from shapenas_spaces.pooled.network import PooledNetwork
from shapenas_spaces.pooled.resnet import RESNETS, build_resnet


@dataclass(frozen=True, kw_only=True)
class PooledArchitecture(ViewArchitecture):
    """An image network shared by all views, with max pooling over the views.

    Attributes:
        network: A key of `RESNETS`, or the name of a timm model.
        pool_after: The name of the layer whose output is pooled. None pools the final features.
    """

    space: ClassVar[str] = "pooled"

    network: str
    pool_after: str | None = None

    @property
    def width(self) -> None:
        return None

    def with_channels(self, channels: int) -> Self:
        return self

    def _build_network(self) -> PooledNetwork:
        build = build_resnet if self.network in RESNETS else _build_from_timm
        # In bfloat16, oneDNN leaves gradients uninitialised for a strided filter on a 1×1 feature map.
        # The feature map sizes are known only for the built-in ResNets.
        bfloat16 = self.network in RESNETS and self.image_size >= 32
        return PooledNetwork(*build(self.network), self.pool_after, self.classes, bfloat16=bfloat16)

    def make_diagrams(self) -> list[Diagram]:
        nodes = [
            f"{self.views} views\n{self.image_size}²",
            self.network.replace("_", "\n", 1),
            "maximum\nover views",
        ]
        if self.pool_after:
            nodes[1] += f"\nto {self.pool_after}"
            nodes.append("its other\nlayers")
        return [Diagram.make_chain("View pooling", [*nodes, f"{self.classes}\nclasses"])]

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(**fields)


def _build_from_timm(name: str) -> tuple[nn.Module, int]:
    try:
        import timm
    except ImportError:
        raise ValueError(
            f"{name!r} is not {' or '.join(RESNETS)}; other networks need `pip install timm`"
        ) from None
    if name not in timm.list_models():  # timm would download a name such as `hf-hub:…`.
        raise ValueError(f"timm has no network {name!r}")
    backbone = timm.create_model(name, num_classes=0)
    return backbone, cast(int, backbone.head_hidden_size)
