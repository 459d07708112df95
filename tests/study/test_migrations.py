"""Upgrades of the flat trial records of formats 1 to 6."""

import json
import shutil

import pytest

from shapenas.study.manifest import Manifest, read_outdated_settings
from shapenas.study.records import read_run_ids
from shapenas.study.trial_results import parse_trial_results, read_trial_results
from tests.support.commands import STORED_DIRECTORY

FORMAT_6_DIRECTORY = STORED_DIRECTORY / "format-6"


def read_stored_records():
    return [json.loads(line) for line in (FORMAT_6_DIRECTORY / "trials.jsonl").read_text().splitlines()]


def upgrade_supernet_record(name, overrides=None, **columns):
    record = read_stored_records()[1]
    record = record | {"record": record["record"] | {"trial": name} | columns, "changes": overrides or {}}
    return parse_trial_results(FORMAT_6_DIRECTORY, [record])[name]


def test_upgraded_result_keeps_every_stored_value():
    results = read_trial_results(FORMAT_6_DIRECTORY)
    for record in read_stored_records():
        result = results[record["record"]["trial"]]
        stored_rows = [record["record"], *record["candidates"]]
        for stored_row, row in zip(stored_rows, [result.to_row(), *result.to_candidate_rows()], strict=True):
            stored_row["torch_sample_latency_seconds"] = stored_row.pop("latency_seconds")
            assert {name: row.get(name) for name in stored_row} == stored_row
            assert "latency_seconds" not in row


def test_shape_macs_count_every_rotation():
    results = read_trial_results(FORMAT_6_DIRECTORY)
    ratios = {name: result.metrics["shape_macs"] / result.metrics["macs"] for name, result in results.items()}
    assert ratios == {"beam-seed0-c4": 2, "supernet-seed0-c4": 1}


def test_grid_values_are_separated_from_metrics():
    values = {"supernet.max_skips": 1, "max_parameters": 30_000}
    result = upgrade_supernet_record("point", values, variant="point-3", point=3, **values)
    assert result.parameters == result.overrides == values
    assert result.identity.point == 3
    assert not result.metrics.keys() & {"point", *values}


def test_search_id_is_equal_only_for_shared_searches():
    def get_search_id(**columns):
        return upgrade_supernet_record("trial", **columns).identity.search_id

    assert get_search_id() == get_search_id(channels=8) == "supernet-seed0"
    assert get_search_id(variant="a") == get_search_id(variant="b")
    assert get_search_id(variant="a") != get_search_id(variant="b", search_seconds=2.5)
    assert get_search_id(method="darts") is None


def test_format_1_has_run_ids_and_test_count(tmp_path):
    study_directory = shutil.copytree(STORED_DIRECTORY / "format-1", tmp_path / "study")
    run_ids = read_run_ids(study_directory)
    assert run_ids["beam-seed0-c4"] == "a1b56dd4eb5d496da0e2ce55945f9e40"
    assert run_ids["beam-seed0-c4/root"] == "572598a741ba4302a8fd5697d1344fce"
    assert read_trial_results(study_directory)["beam-seed0-c4"].metrics["shapes_tested"] == 20


@pytest.mark.parametrize("stored_format", range(1, 7))
def test_older_study_keeps_splits_protocols_and_search_names(stored_format):
    study_directory = STORED_DIRECTORY / f"format-{stored_format}"
    settings = read_outdated_settings(study_directory)
    expected = {
        "leaks": "keep",
        "split_version": 1,
        "up": "z",
        "views.protocol": "su2018",
        "voxels.protocol": "voxnet",
    }
    assert {name: settings[name] for name in expected} == expected
    assert Manifest.load(study_directory).search_key_version == 1
