from pathlib import Path

import nbclient
import nbformat
import pytest

import shapenas


@pytest.mark.slow
def test_notebooks_run_in_order(tmp_path):
    for path in sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb")):
        nbclient.execute(nbformat.read(path, 4), cwd=tmp_path, timeout=900)
    studies = {path.name: len(shapenas.Results.load(path).complete) for path in (tmp_path / "runs").iterdir()}
    assert studies == {"first": 2, "seeds": 6, "wider": 1}
