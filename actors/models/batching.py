"""Cutting a batch into forward passes."""

from collections.abc import Callable, Iterable, Sequence

from actors.types.transcript import Tokens

SHORTEST_SHARED_PROMPT = 4
"""A shorter prompt saves less than it costs to copy its keys for every sample."""
_PADDING_ALLOWANCE = 2
"""A model that cannot pack pads to the longest sequence, and may reach this many budgets."""
_KEY_ALLOWANCE = 16
"""One layer at a time copies a shared prompt's keys for each sample, up to this many budgets."""


def by_prompt(sequences: Sequence[Tokens]) -> list[list[int]]:
    """Indices of the sequences, grouped by equal prompts, in order of first appearance."""
    groups: dict[bytes | int, list[int]] = {}
    for index, sequence in enumerate(sequences):
        prompt = sequence.ids[: sequence.prompt_length].tobytes()
        groups.setdefault(prompt or index, []).append(index)
    return list(groups.values())


def micro_batches(
    sequences: Sequence[Tokens], budget: int, share_prompts: bool = False
) -> list[list[int]]:
    """Indices of the sequences, in batches of at most `budget` tokens, longest first.

    A longer sequence runs alone. Samples of one prompt are parted only if they exceed the budget.
    With `share_prompts`, a prompt counts once in each batch.
    """
    lengths = [len(sequence.ids) for sequence in sequences]
    groups = [sorted(group, key=lambda index: -lengths[index]) for group in by_prompt(sequences)]
    leaders = {index: group[0] for group in groups for index in group}
    shared = [s.prompt_length * (s.prompt_length >= SHORTEST_SHARED_PROMPT) for s in sequences]

    def fits(batch: list[int]) -> bool:
        sizes = [lengths[index] for index in batch]
        if not share_prompts:
            return sum(sizes) <= budget and len(sizes) * max(sizes) <= _PADDING_ALLOWANCE * budget
        prompts = sum(shared[leader] for leader in {leaders[index] for index in batch})
        computed = prompts + sum(lengths[index] - shared[index] for index in batch)
        return computed <= budget and sum(sizes) <= _KEY_ALLOWANCE * budget

    groups.sort(key=lambda group: -lengths[group[0]])
    pieces = (piece for group in groups for piece in _joined(([i] for i in group), fits))
    return _joined(pieces, fits)


def _joined(pieces: Iterable[list[int]], fits: Callable[[list[int]], bool]) -> list[list[int]]:
    batches: list[list[int]] = []
    for piece in pieces:
        if batches and fits(batches[-1] + piece):
            batches[-1] += piece
        else:
            batches.append(piece)
    return batches
