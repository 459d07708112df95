"""Upgrades of stored studies to the current format. They run at load, and leave the files unchanged.

A setting that a format added gets the value that describes what the older study did. The names of files,
methods and settings here are those of the stored formats, and do not follow later changes.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from shapenas.config.slugs import compute_short_hash, make_variant_key

STUDY_FORMAT = 7
RESULT_ATTRIBUTE = "result"  # The Optuna user attribute that holds a trial's result, since format 7.

type Fields = dict[str, Any]

_VOXEL_METHODS = ("beam", "shapenets")
_BASELINE_METHODS = ("mvcnn", "darts", "shapenets")
_IDENTITY_KEYS = ("method", "seed", "channels", "variant", "repeat", "control_of", "point")
_DETAIL_KEYS = ("status", "protocol", "error", "ray_node_id", "hardware")
_NON_METRIC_KEYS = {*_IDENTITY_KEYS, *_DETAIL_KEYS, "trial", "candidate", "parent", "mlflow_run_id"}


def upgrade_manifest(fields: Fields, stored_format: int) -> Fields:
    """Return the `fields` of a `study.json` of `stored_format` in the current format."""
    for source_format in range(stored_format, STUDY_FORMAT):
        fields = _MANIFEST_UPGRADES[source_format](fields)
    return fields


def extract_stored_result(user_attributes: Fields) -> tuple[str | None, Fields]:
    """Return the status, if any, and the result of any format in an Optuna trial's `user_attributes`."""
    if result := user_attributes.get(RESULT_ATTRIBUTE):
        return result["status"], result
    return user_attributes.get("record", {}).get("status"), user_attributes


def extract_run_ids(records: Iterable[Fields]) -> dict[str, str]:
    """Return the MLflow run ids that formats 1 to 4 kept in the trials' `records`."""
    run_ids: dict[str, str] = {}
    for fields in records:
        if row := fields.get("record"):
            rows = {f"{row['trial']}/{item['candidate']}": item for item in fields["candidates"]}
            rows[row["trial"]] = row
            run_ids |= {key: item["mlflow_run_id"] for key, item in rows.items() if "mlflow_run_id" in item}
    return run_ids


def upgrade_trial_results(records: Iterable[Fields], study_directory: Path) -> Iterator[Fields]:
    """Yield each of the trials' `records` from the study in `study_directory` in the current format."""
    manifest: Fields = {}
    for fields in records:
        if "record" in fields:
            manifest = manifest or json.loads((study_directory / "study.json").read_bytes())
            yield _upgrade_flat_record(fields, manifest)
        else:
            yield fields


def _upgrade_flat_record(fields: Fields, manifest: Fields) -> Fields:
    """Formats 1 to 6 stored one row, which mixed the identity, the grid values and the metrics."""
    row = fields["record"]
    method = row.get("control_of") or row["method"]
    variant_overrides = manifest.get("variants", {}).get(make_variant_key(method, row.get("variant", "")), {})
    settings = manifest["settings"] | variant_overrides | fields.get("changes", {})
    samples_per_shape = settings.get("voxels.rotations", 1) if method in _VOXEL_METHODS else 1

    values = {name: value for name, value in row.items() if name not in _NON_METRIC_KEYS}
    # No metric has a dot in its name, or the name of a setting.
    parameters = {name: value for name, value in values.items() if "." in name or name in settings}
    metrics = {name: value for name, value in values.items() if name not in parameters}
    if row["status"] == "complete":
        metrics = {"search_seconds": 0.0, "shapes_tested": manifest["counts"]["test"]} | metrics
    identity = {name: row[name] for name in _IDENTITY_KEYS if name in row}
    return {
        "identity": identity | {"name": row["trial"], "search_id": _derive_search_id(row, method, settings)},
        **{name: row[name] for name in _DETAIL_KEYS if name in row},
        "parameters": parameters,
        "overrides": fields.get("changes", {}),
        "metrics": _upgrade_metrics(metrics, samples_per_shape),
        "selected_candidate": row.get("candidate"),
        "candidates": [
            {
                "name": candidate["candidate"],
                "parent": candidate["parent"],
                "metrics": _upgrade_metrics(candidate, samples_per_shape),
            }
            for candidate in fields["candidates"]
        ],
    }


def _upgrade_metrics(row: Mapping[str, Any], samples_per_shape: int) -> Fields:
    metrics = {name: value for name, value in row.items() if name not in _NON_METRIC_KEYS}
    if "macs" in metrics:
        metrics["shape_macs"] = metrics["macs"] * samples_per_shape
    if "latency_seconds" in metrics:  # It was torch's time for one sample, which does not rank exports.
        metrics["torch_sample_latency_seconds"] = metrics.pop("latency_seconds")
    return metrics


def _derive_search_id(row: Mapping[str, Any], method: str, settings: Mapping[str, Any]) -> str | None:
    if method in _BASELINE_METHODS or settings.get("architecture"):
        return None
    suffix = f"-seed{row['seed']}" + ("" if method == "supernet" else f"-c{row['channels']}")
    if not row.get("variant"):
        return method + suffix
    # Variants that shared a search were not recorded as such, but they have exactly the same search time.
    seconds = row.get("search_seconds")
    return f"{method}.{compute_short_hash(repr(seconds))}{suffix}" if seconds else None


def _upgrade_to_format_2(fields: Fields) -> Fields:
    settings = fields["settings"]
    added: Fields = {"subset": None, "pose": "upright", "max_parameters": None, "max_macs": None}
    if "beam.width" in settings:
        added |= {"beam.normalised": False, "beam.rank_by": "accuracy"}
    added |= _set_in_training_configs(settings, stretch=0.0, clustering=0.0)
    return fields | {"settings": settings | added, "presets_version": 1}


def _upgrade_to_format_3(fields: Fields) -> Fields:
    settings = fields["settings"]
    added = {"beam.hidden_norm": False} if "beam.width" in settings else {}
    added |= {"supernet.centre_alpha": False} if "supernet.max_skips" in settings else {}
    return fields | {"settings": settings | added | _set_in_training_configs(settings, orientation=0.0)}


def _upgrade_to_format_4(fields: Fields) -> Fields:
    settings = fields["settings"]
    added: Fields = {"shrec": None, "architecture": None, "pretrained": None}
    if "supernet.max_skips" in settings:
        added |= {"views.protocol": "su2018"}
        added |= _prefix_keys("supernet", derivation="node", fusion_cells=True, loss_weights="learned")
    if "beam.width" in settings:
        added |= {"voxels.protocol": "voxnet"} | _prefix_keys(
            "beam", max_pool=False, retrain_winner=True, sigmoid=False
        )
        added |= _prefix_keys(
            "beam.generative", layers="none", first_epochs=15.0, upper_epochs=30.0, max_steps=10**9
        )
        added |= _prefix_keys("beam.generative", cd_rate=0.01, fpcd_rate=0.003)
    added |= _set_in_training_configs(settings, optimizer="adamw", schedule="linear")
    return fields | {"settings": settings | added, "variants": {}}


def _upgrade_to_format_5(fields: Fields) -> Fields:
    added = {"test_fraction": 0.2, "split_seed": 0, "duplicates": "bytes", "up": "z"}
    fields = fields | {
        "settings": fields["settings"] | added,
        "source": "shapes",
        "leaks": [],
        "commands": [],
    }
    return fields | {"id": "", "stores": {}, "points": None}  # The next run assigns an id.


def _upgrade_to_format_7(fields: Fields) -> Fields:
    # The protocols also hold for a method that a later run adds.
    protocols = {"views.protocol": "su2018", "voxels.protocol": "voxnet"}
    settings = protocols | fields["settings"] | {"leaks": "keep", "split_version": 1}
    if "supernet.max_skips" in settings:
        settings |= _prefix_keys(
            "supernet",
            operations=["sep_3", "sep_5", "dil_3", "dil_5", "avg_pool", "max_pool", "skip", "zero"],
            node_count=4,
            backbone_cells=["normal", "reduction", "normal", "reduction", "normal"],
            top_cell_count=2,
        )
    return fields | {
        "settings": settings,
        "up": settings["up"],
        "unused_files": {},
        "noise": [],
        "dropped_leaks": [],
        "leaked_test_count": None,  # The next run counts them.
        "plugins": [],
        "search_key_version": 1,
    }


def _prefix_keys(table: str, **values: Any) -> Fields:
    return {f"{table}.{name}": value for name, value in values.items()}


def _set_in_training_configs(settings: Fields, **values: Any) -> Fields:
    prefixes = [name.removesuffix(".epochs") for name in settings if name.endswith(".epochs")]
    return {f"{prefix}.{name}": value for prefix in prefixes for name, value in values.items()}


_MANIFEST_UPGRADES: dict[int, Callable[[Fields], Fields]] = {
    1: _upgrade_to_format_2,
    2: _upgrade_to_format_3,
    3: _upgrade_to_format_4,
    4: _upgrade_to_format_5,
    5: dict,  # Format 6 only added to `samples/`, which the next run rewrites.
    6: _upgrade_to_format_7,
}
