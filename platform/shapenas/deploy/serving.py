"""The MLflow pyfunc loader. A request holds a file's bytes; no part of it is opened as a path.

Every stored `MLmodel` names this module and `_load_pyfunc`, so neither can be renamed.
"""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from shapenas.deploy.mlflow_flavor import get_output_types
from shapenas.deploy.model import Model

# File signatures, for a request without a name. Other text is parsed as OBJ, and other bytes as binary STL.
_SIGNATURES = {
    ".glb": rb"glTF",
    ".gltf": rb"\s*\{",
    ".npy": rb"\x93NUMPY",
    ".binvox": rb"#binvox",
    ".mat": rb"MATLAB",
    ".ply": rb"\s*ply\s",
    ".step": rb"\s*ISO-10303",
    ".stl": rb"\s*solid|.{0,83}\0",
    ".off": rb"(?:\s|#[^\n]*\n)*(?:ST)?C?N?OFF",
}


class _PyfuncModel:
    def __init__(self, model: Model) -> None:
        self._model = model

    def predict(self, requests: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return one prediction for each row of `requests`, which has `content` and an optional `name`.

        `params` may hold `reject`, `reorient` and `units`, as in `Model.predict`.
        """
        options, predictions = self._model.make_options(**params or {}), []
        for row in requests.to_dict("records"):
            content, name = bytes(row["content"]), row.get("name")
            has_suffix = isinstance(name, str) and Path(name).suffix
            path = Path(name if has_suffix else f"shape{detect_suffix(content)}")
            predictions.append(asdict(self._model.predict_file([path], {path: content}.__getitem__, options)))
        return pd.DataFrame(predictions, columns=list(get_output_types(self._model.metadata)), dtype=object)


def detect_suffix(content: bytes) -> str:
    """Return the filename suffix of the format whose signature `content` starts with."""
    header = content[:4096].removeprefix(b"\xef\xbb\xbf")
    matches = (suffix for suffix, pattern in _SIGNATURES.items() if re.match(pattern, header, re.I | re.S))
    return next(matches, ".obj")


def _load_pyfunc(path: str) -> _PyfuncModel:
    return _PyfuncModel(Model.load(Path(path)))
