"""The baselines' architectures and published weights."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from shapenas_spaces.backends import REFERENCE_BACKEND
from shapenas_spaces.cost import MIN_CHANNELS, measure_cost
from shapenas_spaces.multiview.architecture import MultiViewArchitecture
from shapenas_spaces.multiview.genotype import CellGenotype, Edge
from shapenas_spaces.pooled.architecture import PooledArchitecture
from shapenas_spaces.voxel.architecture import VoxelArchitecture
from shapenas_trainables.data.cached_dataset import CachedDataset
from shapenas_trainables.methods.base import SearchContext
from shapenas_trainables.methods.baselines.settings import DartsSettings, MvcnnSettings, ShapenetsSettings
from shapenas_trainables.storage.files import SAFETENSORS_FILENAME

# The second-order cells of Liu, Simonyan and Yang (2019).
_DARTS_NORMAL: CellGenotype = (
    (Edge("sep_3", 0), Edge("sep_3", 1)),
    (Edge("sep_3", 0), Edge("sep_3", 1)),
    (Edge("skip", 0), Edge("sep_3", 1)),
    (Edge("skip", 0), Edge("dil_3", 2)),
)
_DARTS_REDUCTION: CellGenotype = (
    (Edge("max_pool", 0), Edge("max_pool", 1)),
    (Edge("max_pool", 1), Edge("skip", 2)),
    (Edge("max_pool", 0), Edge("skip", 2)),
    (Edge("max_pool", 1), Edge("skip", 2)),
)


def make_darts_architecture(_settings: DartsSettings, context: SearchContext) -> MultiViewArchitecture:
    """Return the DARTS cells in the supernet's macro-architecture, sized for the data of `context`.

    Only the cells and the losses then differ from a searched network.
    """
    dataset = context.train.dataset
    return MultiViewArchitecture(
        classes=dataset.class_count,
        views=dataset.row_shape[0],
        image_size=dataset.row_shape[1],
        channels=MIN_CHANNELS,
        top_cells="normal",
        normal=_DARTS_NORMAL,
        reduction=_DARTS_REDUCTION,
        fusion=_DARTS_NORMAL,
        loss_weights=(1.0, 0.0, 0.0),
    )


def make_shapenets_architecture(settings: ShapenetsSettings, context: SearchContext) -> VoxelArchitecture:
    """Return the 3D ShapeNets network, with the activation of `settings` and the classes of `context`."""
    architecture = VoxelArchitecture.make_shapenets(context.train.dataset.class_count, dropout=0.2)
    return architecture.with_sigmoids() if settings.sigmoid else architecture


def make_mvcnn_architecture(settings: MvcnnSettings, context: SearchContext) -> PooledArchitecture:
    """Return the view-pooled image network that `settings` names, sized for the data of `context`."""
    return _make_pooled_architecture(settings, context.train.dataset)


def check_mvcnn_settings(settings: MvcnnSettings, dataset: CachedDataset) -> None:
    """Raise ValueError if the network of `settings` cannot run on `dataset` or load its weights."""
    architecture = _make_pooled_architecture(settings, dataset)
    try:
        measure_cost(architecture)
        # With a batch of one shape, the pooled features would broadcast over the views and hide the error.
        with torch.device("meta"):
            architecture.build(REFERENCE_BACKEND).eval()(torch.empty(2, *architecture.input_shape))
    except (RuntimeError, AssertionError, IndexError) as error:
        pooling = f", pooled after {settings.pool_after}" if settings.pool_after else ""
        raise ValueError(
            f"{settings.network} cannot run on {architecture.image_size}-pixel views{pooling}: {error}"
        ) from None
    load_published_weights(settings, None, architecture)


def load_published_weights(
    settings: MvcnnSettings, context: SearchContext | None, architecture: PooledArchitecture
) -> dict[str, Tensor]:
    """Return the backbone's weights from `settings.weights`, or nothing if that is unset.

    Args:
        settings: Names a directory or a Hugging Face repository.
        context: Reads files from the driver's machine. None reads local files.
        architecture: The network whose backbone the weights must match.

    Raises:
        ValueError: If the weights cannot be read or do not match the backbone.
    """
    if settings.weights is None:
        return {}
    published = _read_safetensors(settings.weights, context.read_user_file if context else Path.read_bytes)
    with torch.device("meta"):
        expected = architecture.build(REFERENCE_BACKEND).get_submodule("backbone").state_dict()
    for name, tensor in expected.items():
        if name not in published or published[name].shape != tensor.shape:
            raise ValueError(
                f"{settings.weights} holds no weights of {architecture.network}: "
                f"expected {name} with shape {tuple(tensor.shape)}"
            )
    return {f"backbone.{name}": published[name] for name in expected}


def _make_pooled_architecture(settings: MvcnnSettings, dataset: CachedDataset) -> PooledArchitecture:
    return PooledArchitecture(
        classes=dataset.class_count,
        network=settings.network,
        pool_after=settings.pool_after,
        views=dataset.row_shape[0],
        image_size=dataset.row_shape[1],
    )


def _read_safetensors(source: str, read_file: Callable[[Path], bytes | None]) -> dict[str, Tensor]:
    """Read weights from `source`: an absolute directory, or the name of a Hugging Face repository."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load, load_file

    try:
        if Path(source).is_absolute():
            return load(read_file(Path(source, SAFETENSORS_FILENAME)) or b"")
        return load_file(hf_hub_download(source, SAFETENSORS_FILENAME))
    except Exception as error:  # The hub, its HTTP client and safetensors share no exception type.
        reason = str(error).splitlines()[0]
        raise ValueError(f"cannot load {SAFETENSORS_FILENAME} from {source}: {reason}") from error
