import json

import pytest

from shapenas_trainables.implementation import Implementation
from shapenas_trainables.training import selection
from shapenas_trainables.training.selection import REFERENCE, select_fastest, select_implementation
from tests.support.trainers import CPU

CANDIDATES = [Implementation(backend=name) for name in ("torch", "wrong", "raising", "crashing", "composed")]


def test_cpu_uses_its_kernels_without_check():
    assert select_implementation(CPU) == Implementation(backend="cpu")


@pytest.mark.slow
def test_selection_takes_fastest_agreeing_candidate_and_caches_it(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(selection, "_TIME_BUDGET_SECONDS", 3600)
    selected = select_fastest(CPU, CANDIDATES, tmp_path, check_module="tests.support.faulty_self_check")

    assert selected == Implementation(backend="composed")
    wrong, raising, crashing = (message for message in caplog.messages if message.startswith("Not using"))
    assert "backend=wrong" in wrong and "disagrees with the reference" in wrong
    assert "backend=raising" in raising and "does not compile" in raising
    assert "backend=crashing" in crashing and "crashed" in crashing
    assert select_fastest(CPU, CANDIDATES, tmp_path, check_module="missing_module") == selected


def test_selection_uses_reference_and_caches_nothing_when_check_cannot_run(tmp_path, caplog):
    assert select_fastest(CPU, CANDIDATES, tmp_path, check_module="missing_module") == REFERENCE
    assert "No module named missing_module" in caplog.text
    assert not list(tmp_path.glob("*.json"))


@pytest.mark.parametrize("is_transient", [False, True])
def test_cache_is_keyed_by_device_and_skips_transient_failures(tmp_path, monkeypatch, is_transient):
    result = {"implementation": {}, "step_seconds": None, "error": "failed", "is_transient": is_transient}
    monkeypatch.setattr(selection, "_run_child_process", lambda *_: [result])
    for name in ("first", "second"):
        monkeypatch.setattr(selection, "describe_device", lambda _, name=name: name)
        assert select_fastest(CPU, CANDIDATES[:1], tmp_path) == REFERENCE
    devices = {json.loads(path.read_text())["environment"]["device"] for path in tmp_path.glob("*.json")}
    assert devices == (set() if is_transient else {"first", "second"})
