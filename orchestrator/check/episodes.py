"""The preflight of a run with an environment: its limits, and what it says, in every template."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from actors.bridge import PolicyCodec
from actors.bridge.codec import Codec
from actors.bridge.tool_calls import ToolCalls
from actors.bridge.vocabulary import NO_LIMIT
from actors.environments import EnvironmentConfig
from actors.errors import InputError
from actors.types.context import Context
from actors.types.episode import Ask
from actors.types.transcript import Row
from orchestrator.check.environment import REPLY, try_episode
from orchestrator.check.preflight import Preflight
from orchestrator.config.schema import TrainConfig

USUAL_EPISODE_LIMIT = 32768  # Memory is planned by the limit, so it should not be vast.


def longest_episode(config: TrainConfig, environment: EnvironmentConfig, context: int) -> int:
    """The tokens that one sequence may reach."""
    one_turn = config.rollout.max_new_tokens + (config.data.max_prompt_tokens or 0)
    return min(environment.max_tokens or max(USUAL_EPISODE_LIMIT, one_turn), context)


def check_environment(
    preflight: Preflight,
    config: TrainConfig,
    environment: EnvironmentConfig,
    codecs: Mapping[str, Codec],
) -> None:
    """Plays one episode with a fixed reply."""
    if not (rows := preflight.train or preflight.held_out):
        preflight.add_problems(*(() if preflight.elsewhere else environment.missing()))
        return
    trial = try_episode(environment, row := next(iter(rows)))
    if trial.ended and not trial.ended.error:
        preflight.notes.append(_account(row, trial.asks))
    preflight.warnings += trial.warnings
    for problem in trial.problems:
        with preflight.collecting(), preflight.if_here():
            raise InputError(problem)
    if trial.first:
        for codec in codecs.values():
            with preflight.collecting():
                codec.check(trial.first.observed, trial.first.tools)
                codec.check_episode(trial.first.tools)
        if isinstance(policy := codecs.get("policy"), PolicyCodec) and not preflight.problems:
            with preflight.collecting():
                if trial.first.tools:
                    ToolCalls(policy.vocabulary, config.policy)
                _check_room(preflight, config, environment, policy, row, trial.asks)


def _account(row: Row, asks: Sequence[Ask]) -> str:
    names = dict.fromkeys(tool["function"]["name"] for ask in asks for tool in ask.tools)
    turns = f"{len(asks)} turn{'s' * (len(asks) > 1)}"
    tools = f"Tools: {', '.join(names)}" if names else "No tools"
    return f"environment: played an episode of {turns} on {row.name}, with a fixed reply. {tools}"


def _check_room(
    preflight: Preflight,
    config: TrainConfig,
    environment: EnvironmentConfig,
    policy: PolicyCodec,
    row: Row,
    asks: Sequence[Ask],
) -> None:
    """For the first turn, and for the second if the episode had one."""
    if not (longest := preflight.longest_episode):
        return
    # The engine's context may be shorter than the model's, and shows only where it is the limit.
    capped = longest < longest_episode(config, environment, NO_LIMIT)
    context = longest if capped else policy.vocabulary.context

    def lack_of_room(what: str, tokens: int, sequence: int) -> str:
        if sequence >= context:
            return (
                f"environment: {what} {sequence} tokens, and the policy's context is {context}. "
                "Shorten the prompt, the tools' descriptions or the observations, or choose a "
                "policy with a longer context."
            )
        return (
            f"environment.max_tokens: {what} {tokens} tokens, and an episode may have "
            f"{environment.max_tokens or longest}. Raise it."
        )

    first, *later = asks
    length = policy.prompt_length(first.observed, first.tools)
    if policy.prompt_length(row.prompt, row.tools) > preflight.max_prompt_tokens:
        length = min(length, preflight.max_prompt_tokens)  # Only such a row's prompt is cut.
    if length >= longest:
        raise InputError(lack_of_room("the first prompt has", length, length))
    if not later:
        return
    turn = policy.from_text(Row(first.observed, tools=first.tools), REPLY, length)
    turn = replace(turn, action_ids=turn.action_ids[: config.rollout.max_new_tokens])
    second = Context.of(later[0], {0: turn})
    sequence = len(policy.encode_context(second).ids)
    tokens = len(turn.prompt_ids) + len(turn.action_ids) + sequence - len(second.ids)
    if sequence >= longest or tokens >= (environment.max_tokens or longest):
        what = "the episode that was played has no room for its second turn, which comes after"
        preflight.warnings.append(lack_of_room(what, tokens, sequence))
