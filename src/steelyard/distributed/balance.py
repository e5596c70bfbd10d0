"""Shares work among processes."""

import heapq
from collections.abc import Sequence


def balanced(costs: Sequence[float], parts: int) -> list[list[int]]:
    """Each index once, in `parts` ascending lists of about equal cost. The dearest are placed first."""
    shares: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0.0, part) for part in range(parts)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, part = loads[0]
        shares[part].append(index)
        heapq.heapreplace(loads, (load + costs[index], part))
    return [sorted(share) for share in shares]
