from types import SimpleNamespace

import pytest

from shapenas.sweep import progress
from shapenas_trainables.trial.spec import Variant

SPEC = SimpleNamespace(name="beam", search_id="beam", variant=Variant())


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_time_estimate_excludes_slow_first_step(clock, tmp_path, capsys):
    log = progress.ProgressLog(tmp_path, [SPEC], 0)
    log.update_trial(SPEC, "search", 0, "node")
    clock.now += 60
    log.publish()
    assert "also compiles kernels" in capsys.readouterr().err

    log.update_trial(SPEC, "search", 0.5, "node")
    assert "left" not in capsys.readouterr().err

    clock.now += 20
    log.update_trial(SPEC, "search", 1, "node")
    assert "[ 40% in 80 s, about 60 s left]" in capsys.readouterr().err
