"""Cutting a batch into forward passes."""

from collections.abc import Sequence

from actors.types.transcript import Tokens

_PADDING_ALLOWANCE = 2
"""A model that cannot pack pads to the longest sequence, and may reach this many budgets."""


def by_prompt(sequences: Sequence[Tokens]) -> list[list[int]]:
    """Indices of the sequences, grouped by equal prompts, in order of first appearance."""
    groups: dict[bytes | int, list[int]] = {}
    for index, sequence in enumerate(sequences):
        prompt = sequence.ids[: sequence.prompt_length].tobytes()
        groups.setdefault(prompt or index, []).append(index)
    return list(groups.values())


def micro_batches(sequences: Sequence[Tokens], budget: int) -> list[list[int]]:
    """Indices of the sequences, in batches of at most `budget` tokens, longest first.

    A longer sequence runs alone. Samples of one prompt are parted only if they exceed the budget.
    """
    lengths = [len(sequence.ids) for sequence in sequences]

    def fits(batch: list[int]) -> bool:
        sizes = [lengths[index] for index in batch]
        return sum(sizes) <= budget and len(sizes) * max(sizes) <= _PADDING_ALLOWANCE * budget

    groups = [sorted(group, key=lambda index: -lengths[index]) for group in by_prompt(sequences)]
    batches: list[list[int]] = []
    for group in sorted(groups, key=lambda group: -lengths[group[0]]):
        for piece in [group] if fits(group) else [[index] for index in group]:
            if batches and fits(batches[-1] + piece):
                batches[-1] += piece
            else:
                batches.append(piece)
    return batches
