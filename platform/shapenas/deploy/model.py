"""A trained model that classifies shape files. An exported one needs no torch, Ray or MLflow."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from shapenas.data.cache.preprocessing import load_source
from shapenas.data.discovery.listing import list_unlabelled_files
from shapenas.deploy.recognition.classifier import PredictionOptions, ShapeClassifier
from shapenas.deploy.recognition.size_model import (
    parse_units,
)
from shapenas.deploy.runtime.onnx_session import open_onnx_session
from shapenas.errors import ModelError, SettingsError, ShapeError
from shapenas.geometry.shape import Shape
from shapenas.model_metadata import (
    ONNX_FILENAME,
    ModelMetadata,
    is_model_directory,
    read_model,
)
from shapenas.readers.images import PrerenderedViews
from shapenas.readers.registry import ContentReader, parse_up_axis, read_content

if TYPE_CHECKING:
    from shapenas.deploy.runtime.inference_module import InferenceModule
    from shapenas.deploy.similarity_search import Match

PathLike = str | Path
_MAX_THREAD_COUNT = 8  # More threads would wait for the GIL, each with a mesh in memory.


@dataclass(frozen=True)
class Prediction:
    """The result for one shape file.

    Attributes:
        file: The file's path.
        label: The most probable class. None if `is_unknown` or `error` is set.
        confidence: The calibrated probability of the most probable class, given that the shape is known.
        top: The probabilities of the most probable classes, in descending order.
        error: The reason that the file could not be classified.
        is_unknown: Whether the shape was rejected as none of the classes.
        novelty: The shape's distance to the training shapes, where 1 is the threshold of rejection. None if
            the model has no reference set.
    """

    file: str
    label: str | None = None
    confidence: float | None = None
    top: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    is_unknown: bool = False
    novelty: float | None = None


class Model:
    """A trained network with its preprocessing. Get one from `shapenas.load_model`.

    Args:
        metadata: The content of `model.json`.
        files: The content of the model's other files, by filename.
    """

    def __init__(self, metadata: ModelMetadata, files: Mapping[str, bytes]) -> None:
        metadata.check_input_version()
        self.metadata, self.files = metadata, files

    @classmethod
    def load(cls, path: Path) -> Self:
        """Load the model at `path`: an export, a trial's directory, or a study's (its best trial)."""
        directory = path.parent if path.is_file() else path
        if is_model_directory(directory):
            return cls(*read_model(directory))
        from shapenas.deploy.trial_loader import find_trial, load_trial_model

        results, trial_name = find_trial(path)
        return cls(*load_trial_model(results.folder, results.manifest, results.trial_results[trial_name]))

    def __repr__(self) -> str:
        name = f"{self.metadata.trial} of {self.metadata.study}"
        return f"<Model {name}: {len(self.classes)} classes; {self.metadata.representation}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.metadata, self.files)

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the network's outputs."""
        return self.metadata.classes

    @cached_property
    def recogniser(self) -> "InferenceModule":
        """The torch module, which has the attributes `network` and `architecture`."""
        from shapenas.deploy.runtime.inference_module import InferenceModule

        return InferenceModule.from_model(self.metadata, self.files)

    @cached_property
    def classifier(self) -> ShapeClassifier:
        """Classifies shapes that are already loaded."""
        if ONNX_FILENAME in self.files:
            return ShapeClassifier(self.metadata, self.files, open_onnx_session(self.files[ONNX_FILENAME]))
        from shapenas.deploy.runtime.onnx_conversion import compile_for_one_shape

        return ShapeClassifier(self.metadata, self.files, compile_for_one_shape(self.recogniser))

    @cached_property
    def cache_name(self) -> str:
        """A hash of everything that determines the model's descriptors."""
        metadata = self.metadata
        settings = metadata.representation, metadata.input_version, metadata.source, metadata.thresholds
        digest = hashlib.sha256(repr(settings).encode())
        for filename in sorted(self.files):
            digest.update(self.files[filename])
        return digest.hexdigest()[:16]

    def predict(
        self,
        *files: PathLike | Iterable[PathLike],
        top: int = 3,
        up: str | None = None,
        reject: bool = True,
        reorient: bool = True,
        units: str | None = None,
    ) -> list[Prediction]:
        """Classify shape files.

        Args:
            files: Paths of files, directories or zip archives, or iterables of such paths.
            top: The number of classes in each prediction's `top`.
            up: The up axis to try first. Defaults to that of the training files.
            reject: Whether a shape far from all training shapes is reported as unknown, without a label.
            reorient: Whether other orientations are tried than the file's own.
            units: The unit of files that state none, for a model that uses size: "mm" (the default), "cm",
                "m", "in" or "ft".

        Returns:
            One prediction for each shape. That of an unreadable file has its `error` set.
        """
        options = self.make_options(top=top, up=up, reject=reject, reorient=reorient, units=units)
        return list(self.iter_predictions(files, options))

    def make_options(
        self,
        *,
        top: int = 1,
        up: str | None = None,
        reject: bool = True,
        reorient: bool = True,
        units: str | None = None,
    ) -> PredictionOptions:
        """Validate `top`, `up`, `reject`, `reorient` and `units`, which `predict` describes."""
        if top < 1:
            raise SettingsError(f"top must be at least 1; got {top}")
        up_axis = parse_up_axis(up) if up else self.metadata.up
        return PredictionOptions(up_axis, top, reject, reorient, parse_units(units), _get_thread_count())

    def iter_predictions(
        self, files: Sequence[PathLike | Iterable[PathLike]], options: PredictionOptions
    ) -> Iterator[Prediction]:
        """Yield the predictions for `files` under `options`, each as soon as it is computed."""
        if invalid := [item for item in files if not isinstance(item, str | Path | Iterable)]:
            raise TypeError(
                f"predict takes paths; got a {type(invalid[0]).__name__}. See `Model.classifier` for a Shape"
            )
        paths = [path for item in files for path in ([item] if isinstance(item, str | Path) else item)]
        shape_files = list_unlabelled_files([Path(path).expanduser() for path in paths], self.metadata.source)
        options = options._replace(
            search_thread_count=max(1, _get_thread_count() // max(1, len(shape_files)))
        )
        with self.open_thread_pool() as pool:
            predict_file = partial(self.predict_file, read=read_content, options=options)
            yield from pool.map(predict_file, (shape_file.paths for shape_file in shape_files))

    def open_thread_pool(self) -> ThreadPoolExecutor:
        """Return a pool in which to process shapes in parallel."""
        _ = self.classifier  # Create the session once, not in every thread.
        return ThreadPoolExecutor(_get_thread_count())

    def similar(
        self,
        file: PathLike,
        library: PathLike,
        *,
        top: int = 5,
        to: PathLike | None = None,
        up: str | None = None,
        units: str | None = None,
    ) -> list["Match"]:
        """Find the shapes in a library whose descriptors have the highest cosine similarity to a query's.

        Args:
            file: The query shape. It is never a match of itself.
            library: A directory or zip archive of shapes. It needs no labels.
            top: The number of matches to return.
            to: A PNG file that receives a contact sheet of the matches.
            up: The up axis to try first. Defaults to that of the training files.
            units: The unit of `file` if it states none, as in `predict`.
        """
        from shapenas.deploy.similarity_search import Embedder, find_similar

        embedder = Embedder(self.compute_descriptor, self.cache_name, self.metadata.source)
        return find_similar(embedder, file, library, top=top, to=to, up=up or self.metadata.up, units=units)

    def predict_file(
        self, paths: Sequence[Path], read: ContentReader, options: PredictionOptions
    ) -> Prediction:
        """Classify the shape in `paths`, whose bytes `read` returns, under `options`."""
        if self.metadata.temperature is None:
            raise ModelError(
                f"{self.metadata.trial} is not calibrated yet; run `shapenas export` with --data"
            )
        try:
            shape = load_source(paths, read, options.up)
            recognition = self.classifier.recognize(shape, options)
        except ValueError as error:
            return Prediction(
                str(paths[0]), error=error.cause if isinstance(error, ShapeError) else str(error)
            )
        class_indices = np.argsort(-recognition.probabilities, kind="stable")[: options.top]
        top = {self.classes[index]: float(recognition.probabilities[index]) for index in class_indices}
        label, confidence = next(iter(top.items()))
        is_unknown = options.reject and recognition.is_unknown
        return Prediction(
            str(paths[0]),
            None if is_unknown else label,
            confidence,
            top,
            is_unknown=is_unknown,
            novelty=recognition.novelty,
        )

    def compute_descriptor(self, shape: Shape | PrerenderedViews) -> NDArray[np.float32]:
        """Return the unit descriptor of `shape` after the orientation search. The method is picklable."""
        if not self.metadata.can_reorient:
            return self.classifier.compute_outputs(shape)[1]
        return np.asarray(self.classifier.orient_shape(shape).features.descriptors[0], np.float32)


def _get_thread_count() -> int:
    return min(_MAX_THREAD_COUNT, os.process_cpu_count() or 1)
