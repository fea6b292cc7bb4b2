"""The preflight of a PPO run."""

import importlib.util

from actors.bridge import (
    CriticCodec,
    PairCodec,
    PolicyCodec,
    ReferenceCodec,
    ScorerCodec,
    Vocabulary,
)
from actors.bridge.codec import Codec
from actors.bridge.markup import Markup
from actors.config import ModelConfig, TextConfig
from actors.errors import InputError
from actors.hub.rope_scaling import yarn_length
from actors.hub.source import ModelSource, fixed_rope_length
from actors.rewards import Rewarder, rewarder_class
from actors.rewards.kinds.model import ModelRewarder
from actors.teachers.config import TeacherConfig
from actors.types.transcript import Row
from orchestrator.algorithm.rewards import RewardMix
from orchestrator.check.algorithm import check_algorithm
from orchestrator.check.episodes import check_environment, longest_episode
from orchestrator.check.preflight import HAS_CRITIC, USUAL_PROMPT_LIMIT, Preflight
from orchestrator.check.prompts import check_prompts, check_template_args
from orchestrator.check.teachers import check_teachers
from orchestrator.cluster.connect import embeds
from orchestrator.config.schema import TrainConfig
from orchestrator.data import Examples, Prompting, load_prompts


def check_ppo(preflight: Preflight, config: TrainConfig) -> None:
    preflight.identity[HAS_CRITIC] = config.algorithm.needs_critic
    codecs = role_codecs(preflight, config)
    embedded = embeds(config.run.address) and not preflight.elsewhere
    may_have_vllm = not embedded or importlib.util.find_spec("vllm") is not None
    markup = None
    if "policy" in codecs:
        markup = Markup(codecs["policy"].vocabulary, config.policy)
        with preflight.collecting():
            context = codecs["policy"].vocabulary.context
            if may_have_vllm and config.rollout.engine != "transformers":
                context = _context_in_vllm(config, context)
            preflight.max_prompt_tokens = _prompt_budget(config, context)
            if config.environment:
                preflight.longest_episode = longest_episode(config, config.environment, context)
    for key, target in (("train", "train"), ("eval", "held_out")):
        if (source := getattr(config.data, key)) is None:
            continue
        rows = None
        with preflight.collecting(), preflight.reading(source, f"data.{key}"):
            prompting = Prompting.of(config.data, markup)
            rows = load_prompts(source, config.data.prompt_key, f"data.{key}", prompting)
            if preflight.max_prompt_tokens:
                rows = check_prompts(preflight, f"data.{key}", rows, codecs, config.data)
        setattr(preflight, target, rows)
        for name, rewarder in config.rewards.items():
            columns = None if rows is None else rows.columns
            kind = rewarder_class(rewarder.kind)
            # All that a reward model's own check adds is the dry load, which every role gets.
            checker = Rewarder if kind is ModelRewarder else kind
            preflight.add_problems(*checker.check(name, rewarder, columns))
        if (
            rows
            and not config.environment_rewards
            and any(r.where for r in config.rewards.values())
        ):
            _check_filters(preflight, f"data.{key}", rows, RewardMix(config.rewards))
    check_teachers(preflight, config, codecs)
    _check_contexts(preflight, config, codecs)
    if config.environment:
        check_environment(preflight, config, config.environment, codecs)
    check_algorithm(preflight, config)
    wanted = config.rollout.engine == "vllm" or config.rollout.tensor_parallel > 1
    if wanted and not may_have_vllm:
        preflight.add_problems(
            "rollout.engine: vLLM is not installed. Install Parley's vllm extra."
        )


def role_codecs(preflight: Preflight, config: TrainConfig) -> dict[str, Codec]:
    """The codec of each role that has a tokenizer, and whose tokenizer suits the role."""
    codecs: dict[str, Codec] = {}
    fingerprint = None
    for role, settings in config.roles().items():
        if not isinstance(settings, ModelConfig | TeacherConfig):
            continue
        if role != "policy" and fingerprint is None and settings.model == config.policy.model:
            continue  # It would repeat the policy's problem.
        with preflight.collecting():
            vocabulary = preflight.add_model(role, settings)
            if role == "policy":
                fingerprint = vocabulary.fingerprint
            codecs[role] = _codec(config, vocabulary, settings, fingerprint)
            check_template_args(preflight, vocabulary, settings)
            shares = vocabulary.fingerprint == fingerprint and not role.startswith("rewards.")
            crossing = "samples" if role == "policy" else "shares ids" if shares else "by text"
            preflight.roles[role].crossing = crossing
            if role == "reference" and fingerprint and not shares:
                _require_k1(config)
    return codecs


def _codec(
    config: TrainConfig, vocabulary: Vocabulary, settings: TextConfig, fingerprint: str | None
) -> Codec:
    """`fingerprint` is the policy's, unless its tokenizer did not load."""
    match vocabulary.role:
        case "policy":
            return PolicyCodec(vocabulary, settings, config.rollout)
        case "critic":
            return CriticCodec(vocabulary, settings, config.rollout.max_new_tokens)
        case role if role == "reference" or isinstance(settings, TeacherConfig):
            return ReferenceCodec(vocabulary, settings, fingerprint or vocabulary.fingerprint)
    return (PairCodec if getattr(settings, "pair", False) else ScorerCodec)(vocabulary, settings)


def check_tensor_parallel(preflight: Preflight, parts: int) -> None:
    shape = getattr(preflight.roles.get("policy"), "shape", None)
    # A shape has one head where the config does not tell.
    if shape and shape.heads > 1 and shape.heads % parts:
        fitting = [str(n) for n in range(1, min(shape.heads, 16) + 1) if shape.heads % n == 0]
        preflight.add_problems(
            f"rollout.tensor_parallel: {parts} does not divide the policy's {shape.heads} "
            f"attention heads. Use one of {', '.join(fitting)}"
        )


def _check_filters(preflight: Preflight, key: str, rows: Examples[Row], mix: RewardMix) -> None:
    """A `where` that misses, such as `true` against a table's "True", would be a silent zero."""
    idle, unscored, first = set(mix.configs), 0, ""
    for row in rows:
        applying = {name for name in mix.configs if mix.applies(name, row)}
        idle -= applying
        if not applying:
            unscored, first = unscored + 1, first or row.name
    for name in sorted(idle):
        preflight.warnings.append(
            f"rewards.{name}.where: it matches no row of {key}. Values are compared as text."
        )
    if unscored:
        preflight.warnings.append(
            f"{key}: {unscored} of {len(rows)} rows pass no rewarder's `where`, so their reward "
            f"is 0 (first in {first})."
        )


def _require_k1(config: TrainConfig) -> None:
    if config.algorithm.kl_estimator != "k1":
        raise InputError(
            f"algorithm.kl_estimator: {config.algorithm.kl_estimator} compares token with token, "
            "and the reference has another vocabulary. Use k1."
        )


def _context_in_vllm(config: TrainConfig, context: int) -> int:
    """vLLM chooses LongRoPE's factors by the length limit, and transformers by each sample.

    Its table of rotations also ends where YaRN's range does, whatever `max_length` says.
    """
    model = ModelSource.resolve("policy", config.policy).config
    context = min(context, yarn_length(model) or context)
    fixed = fixed_rope_length(model) or context
    longest = config.rollout.max_new_tokens + (config.data.max_prompt_tokens or 1)
    if fixed < longest <= context:
        raise InputError(
            f"rollout.max_new_tokens: with the prompt, a sample may have over {fixed} tokens. vLLM "
            "then uses the policy's RoPE for long sequences on short ones too, and the trainer "
            "does not. Lower it or data.max_prompt_tokens, or train a copy of the model whose "
            "config.json has long_factor's values as short_factor."
        )
    return min(fixed, context)


def _prompt_budget(config: TrainConfig, context: int) -> int:
    new, stated = config.rollout.max_new_tokens, config.data.max_prompt_tokens
    if new + (stated or 1) > context:
        prompt = f" and data.max_prompt_tokens={stated}" if stated else " and a prompt"
        raise InputError(
            f"rollout.max_new_tokens: {new} tokens{prompt} do not fit the policy's context of "
            f"{context}. Lower it."
        )
    return stated or min(context - new, USUAL_PROMPT_LIMIT)


def _check_contexts(preflight: Preflight, config: TrainConfig, codecs: dict[str, Codec]) -> None:
    new = config.rollout.max_new_tokens
    for role, codec in codecs.items():
        context = codec.vocabulary.context
        if role == "policy":
            continue
        prompt = min(preflight.roles[role].longest_prompt or 0, preflight.max_prompt_tokens)
        prompt = max(prompt, preflight.roles[role].reworded_prompt)
        room = context - new
        if isinstance(codec, CriticCodec) and "policy" in codecs:
            room = codec.prompt_budget(codecs["policy"].vocabulary.fingerprint)
        if new >= context:
            choice = getattr(config.roles()[role], "on_overflow", "fail")
            preflight.warnings.append(
                f"{role}: a response of {new} tokens may not fit its context of {context}, "
                f"and then {role}.on_overflow={choice} applies."
            )
        elif prompt > room:
            preflight.warnings.append(
                f"{role}: prompts reach {prompt} tokens, and it has room for about {room}. "
                "Their oldest text is cut for this role."
            )
