"""`kind: agent`: the user's program plays the episode, and calls the policy as it would OpenAI."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial

from actors.environments.agents.conversation import Conversation
from actors.environments.agents.endpoint import Endpoint
from actors.environments.config import EnvironmentConfig
from actors.environments.episode import Episode, Play
from actors.environments.failures import Overran, Raised
from actors.environments.processes.pool import Pool
from actors.environments.users.agent import Program


async def load(config: EnvironmentConfig, stack: AsyncExitStack) -> Play:
    endpoint = await stack.enter_async_context(Endpoint())
    return partial(_play, endpoint, await stack.enter_async_context(Pool(Program, config)))


async def _play(endpoint: Endpoint, pool: Pool[Program], episode: Episode) -> None:
    deadline = episode.config.deadline
    async with pool.lend() as process:
        try:
            async with asyncio.timeout(deadline) as clock:
                with endpoint.serving(Conversation(episode, clock)) as key:
                    reward = await process.call_unhurried(
                        Program.run, episode.row, episode.seed, endpoint.base_url, key
                    )
        except TimeoutError:
            story = f"the agent took no turn within its deadline of {deadline:g} s"
            raise Overran(story) from None
        except Raised as raised:
            if episode.ending == "done":
                raise
            # Few agents expect a refusal, and a retry would meet the same limit.
            episode.counts["unscored"] += 1
            episode.reward(stand_in := episode.config.reward_at_limit)
            episode.tell(
                "unscored",
                f"environment: the agent raised at environment.{episode.ending}, so that episode "
                f"gets environment.reward_at_limit ({stand_in:g}). Make that no better than a "
                f"failure, or catch the error and return a reward. It was {raised}",
            )
        else:
            episode.reward(reward)
