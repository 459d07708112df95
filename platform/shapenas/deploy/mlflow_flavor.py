"""The `MLmodel` file, which makes a model directory loadable by MLflow."""

from collections.abc import Mapping
from platform import python_version

from shapenas.deploy.mlflow_environment import set_mlflow_defaults
from shapenas.model_metadata import MLFLOW_FILENAME, ModelMetadata, serialize_model


def get_output_types(metadata: ModelMetadata) -> dict[str, str]:
    """Return the MLflow type of each column that the model of `metadata` serves."""
    rejection_types = {"is_unknown": "boolean", "novelty": "double"} if metadata.thresholds else {}
    return {"label": "string", "confidence": "double", "error": "string"} | rejection_types


def add_mlflow_files(metadata: ModelMetadata, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the content of a complete model directory: `files`, `MLmodel` and the serialized `metadata`.

    `MLmodel` declares no environment: MLflow would build one from PyPI, where `shapenas` is not this project.
    """
    set_mlflow_defaults()
    from mlflow.models import Model, ModelSignature  # Imported late, since MLflow loads slowly.
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    inputs = Schema([ColSpec("binary", "content"), ColSpec("string", "name", required=False)])
    outputs = Schema([ColSpec(type_name, name) for name, type_name in get_output_types(metadata).items()])
    switches = [ParamSpec(name, "boolean", True) for name in ("reject", "reorient")]
    params = ParamSchema([*switches, ParamSpec("units", "string", "mm")])
    flavors = {
        "python_function": {"loader_module": "shapenas.deploy.serving", "python_version": python_version()}
    }
    description = Model(flavors=flavors, signature=ModelSignature(inputs, outputs, params)).to_yaml()
    return {**files, MLFLOW_FILENAME: description.encode()} | serialize_model(metadata, dict(files))
