"""Dividing work among workers."""

import heapq
from collections.abc import Hashable, Sequence


def divide(
    costs: Sequence[int], workers: int, prompts: Sequence[Hashable] | None = None
) -> list[list[int]]:
    """Ascending indices for each worker, of about equal cost.

    Items with the same prompt stay together, unless that would leave the workers unevenly loaded.
    """
    by_prompt: dict[Hashable, list[int]] = {}
    for index in range(len(costs)):
        by_prompt.setdefault(index if prompts is None else prompts[index], []).append(index)
    together = _greedy(list(by_prompt.values()), costs, workers)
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
