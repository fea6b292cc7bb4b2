"""Telling a role that drops some samples from one that has failed for good."""

from collections.abc import Mapping, Sequence

from actors.errors import RunError
from actors.types.sample import Sample

PATIENCE = 3
"""Steps' worth of samples that may be dropped in a row."""
_ANYONE = "*"


def count_drops(before: Mapping[str, int], batch: Sequence[Sample], steps: int) -> dict[str, int]:
    """For each rewarder, and for all roles together: the samples of the latest steps, as far
    back as all of them were dropped.

    Raises when there are too many. A run of `steps` steps has less patience at its last one.
    """
    step, after = batch[0].key.step, dict(before)
    asked = {_ANYONE: list(batch)} | {f"rewards.{n}": _asked(n, batch) for n in batch[0].scores}
    for role, own in asked.items():
        drops = [next((d for d in t.dropped if role in (d.by, _ANYONE)), None) for t in own]
        if not own:
            continue
        after[role] = before.get(role, 0) + len(own) if all(drops) else 0
        patience = min(PATIENCE - 1, step) if step == steps else PATIENCE
        if after[role] >= patience * len(batch) and (first := drops[0]):
            raise RunError(
                f"{first.by}: {after[role]} samples in a row were dropped, so it seems to fail for "
                f"good. For {own[0].row.name}: {first.reason.rstrip('.')}. "
                "Mend that, and the same command resumes the run."
            )
    return after


def count_ties(before: int, batch: Sequence[Sample]) -> int:
    """The latest steps in a row of which dynamic sampling left nothing. Raises at too many."""
    if not all(each.tied for each in batch):
        return 0
    if before + 1 >= PATIENCE:
        rewards = [each.reward for each in batch]
        raise RunError(
            f"algorithm.drop_ties: for {PATIENCE} steps, the samples of every prompt have had "
            f"equal rewards (from {min(rewards):.3g} to {max(rewards):.3g} in the last). The "
            "prompts are too easy or too hard, or the rewarders tell no responses apart. Change "
            "those, or raise data.samples_per_prompt or algorithm.max_tie_rounds."
        )
    return before + 1


def failing(batch: Sequence[Sample]) -> dict[str, str]:
    """The rewarders that gave no sample a score, each with a reason."""
    errors = {name: [t.scores[name].error for t in _asked(name, batch)] for name in batch[0].scores}
    return {f"rewards.{name}": str(own[0]) for name, own in errors.items() if own and all(own)}


def _asked(name: str, batch: Sequence[Sample]) -> list[Sample]:
    return [t for t in batch if t.scores[name].error or t.scores[name].value is not None]
