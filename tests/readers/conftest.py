import pytest

from shapenas import load_shape


@pytest.fixture
def load_content(tmp_path):
    """Return a function that writes `content` to a file called `name`, and loads it."""

    def write_and_load(name, content, up="z"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_shape(tmp_path / name, up)

    return write_and_load
