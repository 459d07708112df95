"""The interface that every search space implements."""

import json
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from shapenas_spaces.backends import assign_backend
from shapenas_spaces.randomness import use_generator

ARCHITECTURE_FORMAT = 5  # Earlier formats only lack fields, and the defaults give their networks.


class InputSpec(NamedTuple):
    """One named input of a network."""

    shape: tuple[int, ...]  # Of one sample, without the batch axis.
    dtype: torch.dtype = torch.float32


class Outputs(NamedTuple):
    """The tensors that a network returns."""

    logits: Tensor  # (batch, classes)
    descriptor: Tensor  # (batch, features), compared by cosine for retrieval
    view_logits: Tensor | None = None  # (batch, views, classes)
    view_features: Tensor | None = None  # (batch, views, features)


class Diagram(NamedTuple):
    """A directed graph, drawn from left to right."""

    title: str
    nodes: list[str]
    edges: list[tuple[int, int, str]]  # (source index, target index, label)

    @classmethod
    def make_chain(cls, title: str, nodes: list[str]) -> Self:
        """Return a diagram called `title` that connects `nodes` in order."""
        return cls(title, nodes, [(node, node + 1, "") for node in range(len(nodes) - 1)])


@dataclass(frozen=True, kw_only=True)
class Architecture(ABC):
    """A network as immutable data, without weights.

    Attributes:
        space: The name of the search space in `architecture.json`.
        input_name: The name of the parameter of the network's `forward`.
        classes: The number of classes.
    """

    space: ClassVar[str]
    input_name: ClassVar[str]
    classes: int

    def build(self, backend: str | None = None, generator: torch.Generator | None = None) -> nn.Module:
        """Return a freshly initialised network whose `forward` returns `Outputs`.

        Args:
            backend: A name from `backends.list_backends`. The default is "cpu" if torch's default device
                is the CPU, and "torch" otherwise. The state dict does not depend on the backend.
            generator: The CPU generator for the initial weights. The default is torch's global one.

        Raises:
            ValueError: If `backend` is unknown, or the architecture uses an unregistered operation.
        """
        with use_generator(generator):
            network = self._build_network()
        assign_backend(network, backend)
        return network

    @abstractmethod
    def _build_network(self) -> nn.Module: ...

    @property
    def input_specs(self) -> dict[str, InputSpec]:
        """The keyword arguments of the network's `forward`."""
        return {self.input_name: InputSpec(self.input_shape)}

    @property
    @abstractmethod
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample, without the batch axis."""

    @property
    @abstractmethod
    def width(self) -> int | None:
        """The initial channel count, or None if it is fixed."""

    @abstractmethod
    def with_channels(self, channels: int) -> Self:
        """Return a copy whose `width` is `channels`."""

    @abstractmethod
    def adapt_to_dataset(self, class_count: int, row_shape: tuple[int, ...]) -> Self:
        """Return a copy for `class_count` classes and for cached samples of `row_shape`."""

    @abstractmethod
    def make_diagrams(self) -> list[Diagram]:
        """Return the diagrams that show the architecture in the report."""

    @classmethod
    @abstractmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self: ...

    def to_json(self) -> str:
        """Return the content of an `architecture.json`."""
        return json.dumps({"format": ARCHITECTURE_FORMAT, "space": self.space, **asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Return the architecture in `text`, which may have any earlier format.

        Raises:
            ValueError: If the format, the space or a field is invalid.
        """
        fields = json.loads(text)
        if (version := fields.pop("format", None)) not in range(1, ARCHITECTURE_FORMAT + 1):
            raise ValueError(f"architecture format {version} is unknown; the newest is {ARCHITECTURE_FORMAT}")
        if (space := fields.pop("space", None)) != cls.space:
            raise ValueError(f"the architecture's space is {space!r}, not {cls.space!r}")
        try:
            return cls._from_fields(fields)
        except (KeyError, TypeError) as error:
            raise ValueError(f"a field of the architecture is missing or unknown: {error}") from error


@dataclass(frozen=True, kw_only=True)
class ViewArchitecture(Architecture):
    """An architecture whose input is a ring of square views.

    Attributes:
        views: The number of views per shape.
        image_size: The side of a view, in pixels.
    """

    input_name: ClassVar[str] = "views"

    views: int
    image_size: int

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.views, self.image_size, self.image_size

    def adapt_to_dataset(self, class_count: int, row_shape: tuple[int, ...]) -> Self:
        return replace(self, classes=class_count, views=row_shape[0], image_size=row_shape[1])
