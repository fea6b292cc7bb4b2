"""Multimodal wrappers and mixtures of experts, through DeepSpeed and out again."""

from dataclasses import replace
from pathlib import Path

import peft
import pytest
from safetensors.torch import load_file, save_file

from actors.bridge import Row
from actors.config import LoraConfig
from actors.training.export import Export, export_checkpoint
from actors.types.batches import Weighted
from benchmarks.families.roles import plain_model
from benchmarks.families.tiny import tiny_family
from tests.models.plain import disturb, rewritten
from tests.training import plain, ranks, roles
from tests.training.roles import close, same
from tests.trajectories import trajectory


@pytest.mark.parametrize(
    ("family", "stage", "lora"),
    [
        ("gemma3", 0, None),
        ("mistral3", 1, LoraConfig()),
        ("llama4", 2, None),
        ("qwen3_5", 3, None),
        ("gemma4", 3, LoraConfig()),
    ],
)
def test_a_wrappers_text_model_trains_and_its_export_keeps_the_other_towers(
    family, stage, lora, tmp_path
):
    processor = '{"image_processor_type": "Novel"}'
    folder = rewritten(tiny_family(family), tmp_path / "model", dict)
    Path(folder, "preprocessor_config.json").write_text(processor)
    policy = roles.build("policy", folder, zero_stage=stage, lora=lora, weight_decay=0.1)
    sampled = roles.transcripts(policy.codec)[:2]
    initial = policy.logprobs(sampled)
    roles.update(policy)
    trained = policy.logprobs(sampled)
    assert abs(trained[0] - initial[0]).max() > 0.01

    roles.save(policy, tmp_path / "saved")
    export = Export("policy", tmp_path / "saved", policy.config, [], False, None)
    export_checkpoint(export, tmp_path / "whole")
    models = [plain_model(tmp_path / "whole")]
    if lora:
        export_checkpoint(replace(export, merge=False), tmp_path / "adapter")
        models.append(peft.PeftModel.from_pretrained(plain_model(folder), tmp_path / "adapter"))
    size = policy.codec.vocabulary.size
    for model in models:
        close([plain.logprobs(model, t, size).detach().numpy() for t in sampled], trained, 1e-3)

    assert type(models[0]).__name__.endswith("ForConditionalGeneration")
    assert (tmp_path / "whole/preprocessor_config.json").read_text() == processor
    before, after = (
        load_file(tmp_path / name / "model.safetensors") for name in ("model", "whole")
    )
    towers = [key for key in before if "language_model" not in key and "lm_head" not in key]
    assert before.keys() == after.keys()
    assert towers
    same([after[key] for key in towers], [before[key] for key in towers])


@pytest.mark.parametrize(("family", "stage"), [("deepseek_v3", 3), ("qwen3_moe", 2)])
def test_two_ranks_give_the_whole_gradient_although_each_leaves_other_experts_idle(
    two_ranks, family, stage
):
    folder = tiny_family(family, num_experts_per_tok=1)
    codec, model = roles.policy_codec(folder), plain_model(folder)
    sampled = [codec.transcript(Row("p"), [first], [9]) for first in (5, 60, 7, 80)]
    batch = [Weighted(trajectory(t, advantages=roles.floats(1)), 1.0) for t in sampled]
    losses = [-plain.logprobs(model, t, codec.vocabulary.size).sum() for t in sampled]
    sum(losses).backward()
    expected = {name: p.grad for name, p in model.named_parameters()}
    experts = expected["model.layers.1.mlp.experts.down_proj"]
    assert experts.flatten(1).any(1).sum() > 1  # A pass has one token, which uses one expert.
    for _, gradients in two_ranks(
        ranks.step_on, folder, [batch], zero_stage=stage, micro_batch_tokens=1
    ):
        close(gradients, expected, 1e-4)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_wrappers_checkpoint_from_an_earlier_release_resumes_and_exports(family, tmp_path):
    """It trained AutoModelForCausalLM, which has Gemma 3's vision tower and not Qwen3.5's."""
    folder = tiny_family(family)
    earlier = plain.language_model(folder)
    disturb(earlier)
    weights = {f"pretrained.{name}": tensor for name, tensor in plain.weights(earlier).items()}
    (tmp_path / "saved").mkdir()
    save_file(weights, tmp_path / "saved/weights-00000.safetensors")
    policy = roles.build("policy", folder, zero_stage=0)
    policy.load(tmp_path / "saved", {"updates": 0, "loss_scale": {}})
    export = Export("policy", tmp_path / "saved", policy.config, [], False, None)
    export_checkpoint(export, tmp_path / "whole")

    sampled, size = roles.transcripts(policy.codec)[0], policy.codec.vocabulary.size
    expected = plain.logprobs(earlier, sampled, size)
    close(policy.logprobs([sampled])[0], expected.detach().numpy(), 1e-3)
    close(plain.logprobs(plain_model(tmp_path / "whole"), sampled, size), expected, 1e-3)
