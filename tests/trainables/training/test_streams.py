from collections import defaultdict
from itertools import cycle

import pytest
import torch

from shapenas_trainables.training import streams


def test_leased_streams_are_distinct_although_torch_repeats_them(monkeypatch):
    pools = defaultdict(lambda: cycle(range(32)))
    monkeypatch.setattr(torch.cuda, "Stream", lambda _device, priority: (priority, next(pools[priority])))
    monkeypatch.setattr(streams, "_streams", [])
    monkeypatch.setattr(streams, "_leased_streams", set())
    device = torch.device("cuda")

    leased = [streams.lease_stream(device) for _ in range(128)]

    assert len(set(leased)) == 128
    with pytest.raises(RuntimeError, match="all 128 CUDA streams are in use"):
        streams.lease_stream(device)
    streams.return_stream(leased[40])
    assert streams.lease_stream(device) == leased[40]
