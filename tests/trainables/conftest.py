from weakref import WeakValueDictionary

import pytest

from shapenas_trainables.data import device_cache


@pytest.fixture
def set_data_resident(monkeypatch):
    """Chooses whether new loaders keep their data on the device, as on a GPU, or stream it."""

    def set_resident(is_resident):
        monkeypatch.setattr(device_cache, "_resident_rows", WeakValueDictionary())
        monkeypatch.setattr(device_cache, "fits_in_device_memory", lambda *_: is_resident)

    return set_resident
