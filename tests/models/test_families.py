"""What is particular to some architectures: each test takes one that has the mechanism."""

import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from actors.bridge import Vocabulary
from actors.config import ReferenceConfig, TrainerConfig
from actors.dry_load import check_model
from actors.models.export import export
from actors.models.loading import load_language_model, load_value_model
from benchmarks.families.outcome import Outcome
from benchmarks.families.roles import SEQUENCES, plain_model, try_roles
from benchmarks.families.tiny import randomize, tiny_config, tiny_family
from tests.models import plain
from tests.models.plain import close, tokens
from tests.rollout import remote
from tests.tiny import tiny_tokenizer

LAYOUTS = [{}, {"share_prompts": False}, {"packing": False}]
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 16,
    "long_factor": [8.0] * 16,
    "original_max_position_embeddings": 16,
}


def language_model(folder, **settings):
    model = load_language_model("policy", TrainerConfig(model=folder, **settings), vocab_size=288)
    model.probe(model)
    return model


def built(folder, model_type, **settings):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(model_type, **settings))
    randomize(model, 0.2)
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "family",
    [
        "gemma4",  # A wrapper, with persistent buffers.
        "llama4",  # A wrapper with no classifier class.
        "qwen3_5",  # A wrapper around a hybrid.
        "deepseek_v3",  # Its router has a bias named like a head.
    ],
)
def test_every_role_gives_what_transformers_gives_for_each_sequence_alone(family):
    assert set(try_roles(tiny_family(family)).values()) == {Outcome("works")}


def test_a_model_that_cannot_run_without_an_image_is_refused_in_every_role():
    for outcome in try_roles(tiny_family("blip-2")).values():
        assert outcome.verdict == "refused"
        assert "needs pixel_values" in outcome.reason


@pytest.mark.parametrize(("width", "saved"), [(16, (4, 16, 64)), (32, (4, 64, 32))])
def test_experts_are_exported_as_published_unless_square_ones_would_be_misread(
    width, saved, tmp_path
):
    model = language_model(tiny_family("qwen3_vl_moe", moe_intermediate_size=width))
    export(model, tiny_tokenizer("bpe"), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert tensors["model.language_model.layers.0.mlp.experts.down_proj"].shape == saved
    close(plain.logprobs(plain_model(tmp_path), SEQUENCES), model(SEQUENCES))


def test_the_trial_of_roles_sees_sequences_that_attend_to_each_other(monkeypatch):
    def probe(model, run):
        model.layout_name = "packed"

    monkeypatch.setattr("actors.models.modules.RoleModel.probe", probe)
    outcomes = try_roles(tiny_family("qwen3")).values()
    assert {(each.verdict, each.reason.split()[0]) for each in outcomes} == {("wrong", "packed")}


@pytest.mark.parametrize(
    ("family", "settings", "note"),
    [
        ("gpt_oss", {}, "such as sinks"),
        ("gemma2", {"attn_logit_softcapping": 0.5}, "a soft cap"),
        ("qwen3_5_text", {}, "its linear_attention layers would carry state"),
        ("bloom", {}, "its own attention code"),
    ],
)
def test_a_model_that_cannot_be_packed_is_padded_and_says_why(family, settings, note, tmp_path):
    folder = built(tmp_path, family, **settings)
    model = language_model(folder)
    (reported,) = model.notes()
    assert reported.startswith("pads sequences instead of packing them, because")
    assert note in reported
    close(model(SEQUENCES), plain.logprobs(plain_model(folder), SEQUENCES))
    assert language_model(folder, packing=False).notes() == []


@pytest.mark.parametrize(
    ("family", "settings", "note"),
    [
        ("llama4_text", {"attention_chunk_size": 8}, None),
        ("llama4_text", {"floor_scale": 24, "attn_scale": 2.0}, "pads micro-batches of over 23"),
        (
            "phi3",
            {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16},
            "shares no prompts beside a sequence of over 16",
        ),
        (
            "llama",
            {
                "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
                "max_position_embeddings": 16,
            },
            "its RoPE changes at that length",
        ),
    ],
    ids=["chunked attention", "temperature tuning", "LongRoPE", "dynamic RoPE"],
)
def test_what_depends_on_position_or_length_is_as_for_each_sequence_alone(
    family, settings, note, tmp_path
):
    folder = built(tmp_path, family, **settings)
    models = [language_model(folder, **layout) for layout in LAYOUTS]
    assert [model.layout_name for model in models] == ["shared", "packed", "padded"]
    assert [note in each for each in models[0].notes()] == [True] * bool(note)
    # The model is loaded for each, because dynamic RoPE remembers the longest sequence.
    alone = [plain.logprobs(plain_model(folder), [sequence])[0] for sequence in SEQUENCES]
    for model in models:
        close(model(SEQUENCES)[0], torch.cat(alone))
        close(model(SEQUENCES[1:3])[0], torch.cat(alone[1:3]))


def test_transformers_samples_a_short_prompt_beside_a_long_one_as_it_would_alone(tmp_path):
    built(tmp_path, "phi3", rope_parameters=LONGROPE, original_max_position_embeddings=16)
    tiny_tokenizer("bpe").save_pretrained(tmp_path)
    with remote.process() as executor:
        pair = remote.Pair(executor, "transformers", str(tmp_path), max_new_tokens=6)
        pair.sync()
        assert pair.gap(pair.sample(["a", "a long prompt, " * 6])) < 1e-4


def test_a_hybrid_runs_on_a_cpu_although_its_gpu_kernels_are_installed(tmp_path, monkeypatch):
    folder = tiny_family("qwen3_5_text")
    batch = [tokens([5, 6, 7], [8, 9])]
    expected = plain.logprobs(plain.language_model(folder), batch)

    kernels = tmp_path / "fla/ops/gated_delta_rule.py"
    kernels.parent.mkdir(parents=True)
    kernels.write_text("def chunk_gated_delta_rule(*_, **__): raise RuntimeError('no GPU')")
    monkeypatch.syspath_prepend(tmp_path)
    code = sys.modules[transformers.Qwen3_5ForCausalLM.__module__]
    bind = transformers.integrations.use_kernel_func_from_hub_with_fallback
    written = code.torch_chunk_gated_delta_rule.__wrapped__
    bound = bind("chunk_gated_delta_rule", "fla")(written)
    for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule"):
        del sys.modules[name]
    monkeypatch.setattr(code, "torch_chunk_gated_delta_rule", bound)
    with pytest.raises(RuntimeError, match="no GPU"):
        plain.logprobs(plain.language_model(folder), batch)

    config = ReferenceConfig(model=folder, gpus=0)
    close(load_language_model("reference", config, vocab_size=288)(batch), expected)


@pytest.mark.parametrize("whole", [None, ["lm_head"]])
def test_an_adapter_that_trained_on_a_wrappers_text_model_alone_loads_into_it(whole, tmp_path):
    base = plain.language_model(tiny_family("qwen3_5"))
    settings = peft.LoraConfig(target_modules="all-linear", modules_to_save=whole)
    theirs = peft.get_peft_model(base, settings)
    plain.disturb(theirs)
    theirs.save_pretrained(tmp_path)
    config = TrainerConfig(model=str(tmp_path))
    check_model("policy", config)
    ours = language_model(str(tmp_path))
    assert isinstance(ours.pretrained, transformers.Qwen3_5ForConditionalGeneration)
    close(ours(SEQUENCES), plain.logprobs(theirs, SEQUENCES), 1e-3)
    critic = load_value_model("critic", config)
    close(critic.hidden_states(SEQUENCES)[0], ours.hidden_states(SEQUENCES)[0])


def test_a_template_that_only_the_processor_has_is_the_roles_template(tmp_path):
    folder = plain.rewritten(tiny_family("gemma4"), tmp_path, dict)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    vocabulary = Vocabulary.load("policy", TrainerConfig(model=folder))
    assert vocabulary.tokenizer.chat_template == "{{ messages }}"
