"""From what the preflight found to a memory plan, and from the plan to a config with its sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from actors.config import ModelConfig, RolloutConfig
from orchestrator.check.preflight import USUAL_PROMPT_LIMIT, Preflight
from orchestrator.config.schema import JobConfig, RmConfig, SupervisedConfig, TrainConfig
from orchestrator.plan.advice import advise
from orchestrator.plan.fitting import MemoryPlan
from orchestrator.plan.host import HostUse
from orchestrator.plan.memory import Workload
from orchestrator.plan.placement import Node
from orchestrator.plan.sizing import is_vllm

C = TypeVar("C", bound=JobConfig)


def plan_memory(
    preflight: Preflight, config: JobConfig, nodes: Sequence[Node], has_gpus: bool = True
) -> tuple[MemoryPlan, str | None]:
    """The plan, and if it overflows, where and what would help. Every role needs its shape."""
    run = config.roles(), _workloads(preflight, config), nodes, HostUse.of(config), has_gpus
    plan = MemoryPlan.of(*run)
    if not plan.overflows:
        return plan, None
    lines = [f"{each}." for each in plan.overflows]
    return plan, "\n".join([*lines, advise(*run)])


def as_named(config: C, nodes: Sequence[Node]) -> C:
    """Without the demands that a cluster's name says nothing about: labels, and maybe the kind."""
    unknown: dict[str, Any] = {"labels": {}} | ({} if nodes[0].labels else {"accelerator": None})
    return with_settings(config, dict.fromkeys(config.roles(), unknown))


def with_settings(config: C, settings: Mapping[str, Mapping[str, Any]]) -> C:
    """A copy in which these roles have these settings."""
    if not isinstance(config, TrainConfig):
        return replace(config, **settings.get("model", {}))
    changed: dict[str, Any] = {
        role: replace(each, **settings.get(role, {})) for role, each in config.roles().items()
    }
    rewards = {name: changed.pop(f"rewards.{name}") for name in config.rewards}
    teachers = {name: changed.pop(f"teachers.{name}") for name in config.teachers}
    return replace(config, rewards=rewards, teachers=teachers, **changed)


def _workloads(preflight: Preflight, config: JobConfig) -> dict[str, Workload]:
    if isinstance(config, TrainConfig):
        return {
            role: _of_ppo(preflight, config, role, settings)
            for role, settings in config.roles().items()
            if isinstance(settings, ModelConfig | RolloutConfig)
        }
    assert isinstance(config, SupervisedConfig)
    found = preflight.roles["model"]
    assert found.shape is not None
    longest = found.longest_example or min(found.vocabulary.context, USUAL_PROMPT_LIMIT) * (
        2 if isinstance(config, RmConfig) else 1
    )
    step = longest * config.data.batch_size
    return {"model": Workload(config, found.shape, config.dtype, longest, step)}


def _of_ppo(preflight: Preflight, config: TrainConfig, role: str, own: Any) -> Workload:
    """Every response counts as long as it may be, and every prompt as the longest one."""
    found = preflight.roles["policy" if role == "rollout" else role]
    assert found.shape is not None
    assert isinstance(found.config, ModelConfig)
    new, limit, data = config.rollout.max_new_tokens, preflight.max_prompt_tokens, config.data
    prompt, samples = min(found.longest_prompt or limit, limit), data.samples_per_prompt
    added = max(found.reworded_prompt - prompt, 0)
    if config.environment and preflight.longest_episode:
        total = config.environment.max_tokens or preflight.longest_episode
        # An engine holds one sequence of an episode, and a trainer all of them at once.
        total = preflight.longest_episode if role == "rollout" else total
        prompt = limit = min(prompt, total - 1)
        new = total - prompt
    prompt += added
    longest = min(prompt + new, found.vocabulary.context)
    group = prompt + samples * new  # The tokens of a prompt's samples, if they share it.
    return Workload(
        own,
        found.shape,
        found.config.dtype,
        longest=limit + new if role == "rollout" and is_vllm(own) else longest,
        step=longest * data.prompts_per_step * samples,
        read=samples * new / group,
        copied=samples * prompt / group if samples > 1 and found.config.share_prompts else 0,
        typical=max(prompt // samples + new // 2, 1),  # On average, a response is half done.
        bucket=config.rollout.bucket_mb * 2**20 if role in ("policy", "rollout") else 0,
    )
