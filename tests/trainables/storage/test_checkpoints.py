import os

import pytest
import torch

from shapenas_trainables.storage.checkpoints import (
    CHECKPOINT_FORMAT,
    CorruptCheckpointError,
    deserialize_checkpoint,
    deserialize_state,
    serialize_state,
)


def test_deserialize_state_rejects_changed_byte_and_executable_content(tmp_path):
    class Executable:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    corrupted = bytearray(serialize_state({"weights": torch.ones(1000)}))
    corrupted[len(corrupted) // 2] ^= 1
    for content in (bytes(corrupted), serialize_state({"weights": Executable()}), b""):
        with pytest.raises(CorruptCheckpointError):
            deserialize_state(content)
    assert not list(tmp_path.iterdir())


def test_deserialize_checkpoint_rejects_newer_format():
    with pytest.raises(ValueError, match=f"new.pt has checkpoint format {CHECKPOINT_FORMAT + 1}"):
        deserialize_checkpoint(serialize_state({"format": CHECKPOINT_FORMAT + 1}), "new.pt")
