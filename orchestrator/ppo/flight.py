"""A batch on its way: sampled, and scored lot by lot as its samples finish."""

import asyncio
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from actors.rewards import Score
from actors.types.batches import ReferenceLogprobs, Request, Sample
from orchestrator.cluster.tasks import together
from orchestrator.ppo.roles import Roles


@dataclass(frozen=True)
class Verdicts:
    """One entry for each sample."""

    scores: dict[str, list[Score]]
    reference: list[ReferenceLogprobs] | None


class Flight:
    def __init__(self, roles: Roles, rewarders: Sequence[str]) -> None:
        self.by_prompt: dict[int, list[Sample]] = {}
        self._roles = roles
        self._rewarders = rewarders
        self._sampling: list[asyncio.Task[None]] = []
        self._judging: list[asyncio.Task[None]] = []
        self._verdicts: dict[tuple[Sample, str | None], Any] = {}

    def sample(self, requests: Sequence[Request], version: int) -> None:
        """Start sampling, with the policy standing by until that is done."""
        generating = self._roles.engines.generate(requests, version, self.land)
        self._sampling.append(_spawn(generating))

    def sample_ahead(self, requests: Sequence[Request], version: int, judge: bool) -> None:
        """Start sampling while the policy trains. The batch lands whole, as it does on a resume."""

        async def run() -> None:
            found = self.by_prompt
            await self._roles.engines.generate(requests, version, found.update, policy_waits=False)
            if judge:
                self.land(dict(found))

        self._sampling.append(_spawn(run()))

    def land(self, lot: dict[int, list[Sample]]) -> None:
        """Take the samples of some prompts, and start scoring them."""
        self.by_prompt.update(lot)
        samples = [sample for prompt in sorted(lot) for sample in lot[prompt]]
        self._judging += [_spawn(self._judge(samples, name)) for name in (*self._rewarders, None)]

    async def samples(self) -> list[Sample]:
        await together(self._sampling)
        return [sample for prompt in sorted(self.by_prompt) for sample in self.by_prompt[prompt]]

    @property
    def prompts(self) -> list[int]:
        """For each sample, the index of its prompt."""
        return [prompt for prompt in sorted(self.by_prompt) for _ in self.by_prompt[prompt]]

    async def verdicts(self) -> Verdicts:
        samples = await self.samples()
        await together(self._judging)
        found = self._verdicts
        scores = {name: [found[sample, name] for sample in samples] for name in self._rewarders}
        anchored = (samples[0], None) in found
        return Verdicts(scores, [found[sample, None] for sample in samples] if anchored else None)

    def cancel(self) -> None:
        for task in self._sampling + self._judging:
            task.cancel()

    async def _judge(self, samples: list[Sample], rewarder: str | None) -> None:
        """By one rewarder, or with None by the reference."""
        transcripts, roles = [sample.transcript for sample in samples], self._roles
        found = await (
            roles.scores(rewarder, transcripts) if rewarder else roles.reference(transcripts)
        )
        self._verdicts |= {
            (s, rewarder): each for s, each in zip(samples, found or (), strict=False)
        }


def _spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    # A flight may be abandoned for another's failure, and then its own is of no interest.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task
