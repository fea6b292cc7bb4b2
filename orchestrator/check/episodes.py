"""The preflight of a run with an environment: its limits, and what it says, in every template."""

from collections.abc import Mapping

from actors.bridge.codec import Codec
from actors.bridge.tool_calls import ToolCalls
from actors.environments import EnvironmentConfig
from actors.errors import InputError
from actors.types.episode import Ask
from orchestrator.check.environment import try_episode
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
    trial = try_episode(environment, next(iter(rows)))
    preflight.warnings += trial.warnings
    for problem in trial.problems:
        with preflight.collecting(), preflight.if_here():
            raise InputError(problem)
    if trial.first:
        for codec in codecs.values():
            with preflight.collecting():
                codec.check(trial.first.observed, trial.first.tools)
                codec.check_episode(trial.first.tools)
        if "policy" in codecs and not preflight.problems:
            with preflight.collecting():
                _check_policy(preflight, config, codecs["policy"], trial.first)


def _check_policy(preflight: Preflight, config: TrainConfig, policy: Codec, first: Ask) -> None:
    if first.tools:
        ToolCalls(policy.vocabulary, config.policy)
    length, longest = policy.prompt_length(first.observed, first.tools), preflight.longest_episode
    if longest and length >= longest and config.data.overlong != "cut":
        raise InputError(
            f"environment.max_tokens: the first prompt has {length} tokens, and an episode may "
            f"have {longest}. Raise it, as far as the policy's context allows."
        )
