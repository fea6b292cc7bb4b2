"""Dividing work among workers."""

import heapq
from collections.abc import Hashable, Sequence


def divide(
    costs: Sequence[int], workers: int, kin: Sequence[Hashable] | None = None
) -> list[list[int]]:
    """Ascending indices for each worker, of about equal cost.

    Items of the same `kin` stay together, unless that would leave the workers unevenly loaded.
    """
    families: dict[Hashable, list[int]] = {}
    for index in range(len(costs)):
        families.setdefault(index if kin is None else kin[index], []).append(index)
    together = _greedy(list(families.values()), costs, workers)
    if max(sum(costs[i] for i in share) for share in together) <= 1.2 * sum(costs) / workers:
        return together
    return _greedy([[index] for index in range(len(costs))], costs, workers)


def _greedy(pieces: list[list[int]], costs: Sequence[int], workers: int) -> list[list[int]]:
    shares: list[list[int]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    priced = [(sum(costs[index] for index in piece), piece) for piece in pieces]
    for cost, piece in sorted(priced, key=lambda entry: -entry[0]):
        load, worker = loads[0]
        heapq.heapreplace(loads, (load + cost, worker))
        shares[worker] += piece
    return [sorted(share) for share in shares]
