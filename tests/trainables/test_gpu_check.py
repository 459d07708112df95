import pytest

from benchmarks.gpu_check import __main__ as gpu_check


@pytest.mark.slow
def test_later_parts_run_after_timeout(monkeypatch, capsys):
    monkeypatch.setitem(gpu_check.PARTS, "traffic", (gpu_check.PARTS["traffic"][0], 0))
    monkeypatch.setitem(gpu_check.PARTS, "loaders", (gpu_check.PARTS["loaders"][0], 600))
    monkeypatch.setattr("sys.argv", ["gpu_check", "traffic", "loaders"])
    with pytest.raises(SystemExit) as raised:
        gpu_check.main()
    output = capsys.readouterr().out
    assert raised.value.code
    assert "traffic: TIMED OUT" in output and "loaders: passed" in output
