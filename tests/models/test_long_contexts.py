"""A scaled RoPE is the same wherever the model goes, and a long prompt costs no logits."""

import json
import shutil

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from actors.bridge import Row, Vocabulary
from actors.config import LossConfig, PolicyConfig, RolloutConfig, RopeScalingConfig
from actors.errors import InputError
from actors.hub.source import ModelSource
from actors.models.loading import load_language_model
from actors.rollout.vllm_engine import engine_arguments
from actors.types.batches import Weighted
from benchmarks.families.tiny import tiny_family
from tests.models import plain
from tests.models.plain import BATCH, close
from tests.runs import InProcess, command, tiny_settings
from tests.tiny import tiny_model
from tests.training import roles
from tests.trajectories import trajectory

YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16}


def as_a_model_card_says(folder, target, scaling):
    shutil.copytree(folder, target)
    settings = json.loads((target / "config.json").read_text())
    theta = settings.pop("rope_parameters")["rope_theta"]
    settings |= {"rope_theta": theta, "rope_scaling": scaling}
    (target / "config.json").write_text(json.dumps(settings))
    return str(target)


def logprobs(config):
    return load_language_model("policy", config, vocab_size=259)(BATCH)[0]


@pytest.mark.parametrize(
    ("scaling", "context"), [(YARN, 256), ({"rope_type": "linear", "factor": 4.0}, 512)]
)
def test_the_setting_does_what_the_same_in_config_json_does(scaling, context, tmp_path):
    edited = as_a_model_card_says(tiny_model(), tmp_path / "edited", scaling)
    config = PolicyConfig(model=tiny_model(), rope_scaling=RopeScalingConfig(**scaling))
    expected, _ = plain.logprobs(plain.language_model(edited))
    close(logprobs(config), expected)
    assert (logprobs(PolicyConfig(model=tiny_model())) - expected).abs().max() > 0.01
    assert Vocabulary.load("policy", config).context == context

    ModelSource.resolve("policy", config).config.save_pretrained(
        config_folder := tmp_path / "edited"
    )
    again = PolicyConfig(model=str(config_folder), rope_scaling=config.rope_scaling)
    assert Vocabulary.load("policy", again).context == context, "it is not scaled twice"


def test_the_reference_the_critic_and_both_exports_have_the_policys_scaling(tmp_path):
    policy = {"rope_scaling": YARN, "lora": {"rank": 2}}
    settings = tiny_settings(tmp_path, policy=policy, run={"steps": 1}, critic={"model": None})
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "xyz" * 50}))  # Beyond 128.
    run = InProcess(settings).finish()
    assert run.column("kl") == [pytest.approx(0, abs=1e-5)]
    assert run.column("rollout/logprob_gap") == [pytest.approx(0, abs=1e-4)]
    assert "is cut" not in run.output

    command("export", run.dir, "--adapter", "--to", tmp_path / "adapter")
    whole = plain.language_model(run.dir / "policy")
    assert YARN.items() <= whole.config.rope_parameters.items()
    adapted = PolicyConfig(model=str(tmp_path / "adapter"))
    close(logprobs(adapted), plain.logprobs(whole, size=259)[0])
    arguments = engine_arguments(RolloutConfig(), adapted, 256, on_gpu=False)
    in_vllm = arguments["hf_overrides"](transformers.AutoConfig.from_pretrained(arguments["model"]))
    assert in_vllm.rope_parameters == whole.config.rope_parameters


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: tiny_model("gpt2"), "has no RoPE to scale"),
        (lambda: tiny_family("gemma3"), "has a RoPE for each layer type"),
        (lambda: tiny_family("gpt_oss"), "has yarn scaling, which linear would displace"),
    ],
)
def test_a_scaling_that_the_model_cannot_take_is_refused(model, message):
    config = PolicyConfig(
        model=model(), rope_scaling=RopeScalingConfig(rope_type="linear", factor=2)
    )
    with pytest.raises(InputError, match=f"^policy.rope_scaling: .*{message}"):
        ModelSource.resolve("policy", config)


class Largest(TorchDispatchMode):
    """The most numbers in any tensor that is made."""

    numbers = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        made = (each.numel() for each in tree_leaves(output) if isinstance(each, torch.Tensor))
        self.numbers = max(self.numbers, *made, 0)
        return output


@pytest.mark.parametrize(("prompt", "entropy_coef"), [(30_000, 0.0), (1_000, 0.1)])
def test_a_prompt_gets_no_logits_and_an_entropy_without_weight_no_gradient(prompt, entropy_coef):
    narrow = {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
    loss, size = LossConfig(entropy_coef=entropy_coef), {"max_length": 32_768, "zero_stage": 0}
    policy = roles.build("policy", tiny_model(**narrow), loss=loss, **size)
    sampled = policy.codec.transcript(Row("p"), [5] * prompt, [6, 7, 8])
    entropies = []
    policy.model.token_head.register_forward_hook(lambda *call: entropies.append(call[-1][1]))
    with Largest() as largest:
        update = roles.update(
            policy, [Weighted(trajectory(sampled, advantages=roles.wave(sampled)), 1)]
        )
    assert update.grad_norm > 0
    assert largest.numbers == (prompt + 2) * 32, "hidden states; logits would be 259 wide"
    assert [(len(each), each.requires_grad) for each in entropies] == [(3, entropy_coef > 0)]
