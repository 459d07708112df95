"""Studies with simulated scores, built from the files of a stored study without any training."""

import json
import shutil
from dataclasses import replace

from shapenas.config.slugs import make_variant_key
from shapenas.study.manifest import Manifest
from shapenas.study.trial_results import TrialIdentity, read_trial_results, write_trial_results
from tests.support.commands import STORED_DIRECTORY

_TEMPLATE_DIRECTORY = STORED_DIRECTORY / "format-6"
_SCORES = ("val_accuracy", "test_accuracy", "test_class_accuracy", "test_map", "test_auc")


class SimulatedStudy:
    """A study in `directory`. `add_trial` adds results, and `save` writes them."""

    def __init__(self, directory):
        self.directory = directory
        self.results = {}
        self.manifest = Manifest.load(_TEMPLATE_DIRECTORY)
        self._templates = {
            result.identity.method: result for result in read_trial_results(_TEMPLATE_DIRECTORY).values()
        }
        shutil.copytree(_TEMPLATE_DIRECTORY / "samples", directory / "samples")

    def add_trial(self, method, seed, score, *, template=None, identity=(), metrics=(), fields=(), **changes):
        """Add a trial of `method` and `seed` whose scores all equal `score`, and return its name.

        Args:
            template: The stored method whose files are copied. It defaults to `method`.
            identity: Further fields of the `TrialIdentity`.
            metrics: Metrics that replace the others.
            fields: Fields of architecture.json that replace the stored ones.
            changes: Fields of the `TrialResult`.
        """
        source = self._templates[template or method]
        name = f"{method}-seed{seed}-n{len(self.results)}"
        identity = {"channels": 4, "search_id": name} | dict(identity)
        identity = TrialIdentity(name=name, method=method, seed=seed, **identity)
        metrics = {
            **source.metrics,
            "latency_seconds": 0.002,
            **dict.fromkeys(_SCORES, score),
            **dict(metrics),
        }
        if identity.control_of:
            changes = {"candidates": (), "selected_candidate": None} | changes
            metrics |= {"search_seconds": 0, "seconds": metrics["retrain_seconds"]}
        self.results[name] = replace(source, identity=identity, metrics=metrics, **changes)
        if identity.variant:
            self.manifest.variants[make_variant_key(identity.base_method, identity.variant)] = {}
        target = shutil.copytree(
            _TEMPLATE_DIRECTORY / "trials" / source.name, self.directory / "trials" / name
        )
        if fields:
            path = target / "architecture.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | dict(fields)))
        return name

    def save(self, settings=(), **changes):
        """Write the study with further `settings` and `changes` to its manifest; return its directory."""
        changes = {
            "trials": list(self.results),
            "settings": self.manifest.settings | dict(settings),
        } | changes
        self.manifest = replace(self.manifest, **changes)
        self.manifest.save(self.directory)
        write_trial_results(self.directory, self.results.values())
        return self.directory
