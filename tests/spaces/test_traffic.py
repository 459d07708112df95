import torch

from shapenas_spaces.traffic import measure_traffic


def test_measure_traffic_counts_kernels_but_not_views_or_allocations():
    def multiply():
        left, right = torch.empty(3, 5, device="meta"), torch.empty(7, 5, device="meta")
        (left @ right.T).view(-1).argmax()

    assert measure_traffic(multiply) == (2, 2 * (15 + 35 + 21) + 2 * 21 + 8)
