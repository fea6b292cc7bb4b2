import json
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from actors.bridge import PolicyCodec
from benchmarks.families.tiny import tiny_config, tiny_family
from orchestrator.check import check
from orchestrator.config.loader import load
from orchestrator.config.schema import STAGES, TrainConfig
from orchestrator.stages import evaluation
from tests.runs import tiny_settings
from tests.tiny import tiny_model, tiny_tokenizer

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TEMPLATE


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(*records):
    Path("rows.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "rows.jsonl"


def prompts(*texts):
    return rows(*({"prompt": text} for text in texts))


def checked(settings, stage="train"):
    Path("config.yaml").write_text(yaml.safe_dump(settings))
    return check(load(STAGES[stage], "config.yaml"))


def ppo(**changes):
    return checked(tiny_settings(Path.cwd(), **changes))


def supervised(stage, *records, **changes):
    settings = {"run": {"dir": "out"}, "data": {"train": rows(*records)}, "model": tiny_model()}
    return checked(settings | changes, stage)


def scorer(**changes):
    return {"rm": {"kind": "model", "model": tiny_model("llama", "bytes", labels=1)} | changes}


def test_a_sound_config_shows_how_each_role_crosses():
    found = ppo(data={"train": prompts("abab")}, rewards=scorer())
    assert found.problems == found.warnings == []
    assert {role: (each.crossing, each.longest_prompt) for role, each in found.roles.items()} == {
        "policy": ("samples", 2),  # ab ab
        "reference": ("shares ids", 2),
        "critic": ("by text", 4),  # <s> ▁a b ab
        "rewards.rm": ("by text", 4),
    }
    assert found.max_prompt_tokens == 128 - 8
    assert all(each.vocabulary.role == role for role, each in found.roles.items())


@pytest.mark.vllm
def test_samples_stay_within_the_length_up_to_which_vllm_agrees_on_longrope():
    def found(engine, new, short=1.0):
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
        rope |= {"short_factor": [short] * 16, "long_factor": [8.0] * 16}
        folder = shutil.copytree(tiny_family("phi3"), Path("phi").absolute(), dirs_exist_ok=True)
        config = tiny_config("phi3", rope_parameters=rope, original_max_position_embeddings=32)
        config.save_pretrained(folder)
        return ppo(policy={"model": str(folder)}, rollout={"engine": engine, "max_new_tokens": new})

    assert found("auto", 8).max_prompt_tokens == 32 - 8
    assert found("transformers", 8).max_prompt_tokens == 256 - 8
    (problem,) = found("vllm", 32).problems
    assert "over 32 tokens" in problem
    assert found("vllm", 32, short=8.0).problems == []


@pytest.mark.vllm
def test_samples_stay_within_the_range_of_yarn_for_which_vllm_has_rotations():
    policy = {"rope_scaling": {"factor": 2}, "max_length": 1000}
    for engine, context in (("vllm", 256), ("transformers", 1000)):
        assert ppo(policy=policy, rollout={"engine": engine}).max_prompt_tokens == context - 8


@pytest.mark.parametrize("name", ["chat", "grpo", "sft", "rm"])
def test_a_recipe_that_needs_no_earlier_stage_passes(name):
    found = check(load(STAGES.get(name, TrainConfig), name))
    assert found.problems == found.warnings == []


def test_pairs_with_equal_sides_are_skipped_counted_and_named():
    sides = [("yes", "no"), ("same", "same"), ("YES", "yes"), ("a", "b"), ("a " * 200, "b")]
    pairs = ({"prompt": "q ", "chosen": a, "rejected": b} for a, b in sides)
    found = supervised("rm", *pairs, model=tiny_model("bert", "wordpiece", labels=1))
    assert [pair.chosen for pair in found.train] == ["yes", "a"]
    equal, overlong = found.warnings
    assert "2 of 5 rows are skipped" in equal
    assert equal.endswith("equal: rows.jsonl row 2, rows.jsonl row 3")
    assert overlong.endswith("context: rows.jsonl row 5")


def test_data_with_no_usable_pair_is_refused():
    (problem,) = supervised("rm", {"prompt": "q", "chosen": "a", "rejected": "a"}).problems
    assert "no row is left" in problem


@pytest.mark.parametrize("stage", ["sft", "rm"])
def test_b6_a_supervised_row_whose_prompt_is_cut_is_kept_and_counted(stage):
    replies = {"response": "a", "chosen": "a", "rejected": "b"}
    found = supervised(stage, {"prompt": "q", **replies}, {"prompt": "x" * 200, **replies})
    (warning,) = found.warnings
    assert "1 of 2 rows do not fit" in warning
    assert warning.endswith("rows.jsonl row 2")
    assert len(found.train) == 2


def test_a_filter_that_matches_no_row_draws_a_warning():
    data = {"train": rows({"prompt": "a", "hard": "True"}, {"prompt": "b", "hard": "False"})}
    idle, unscored = ppo(data=data, rewards={"letters": {"where": {"hard": True}}}).warnings
    assert idle.startswith("rewards.letters.where: it matches no row")
    assert "2 of 2 rows" in unscored


def test_a_holdout_is_kept_out_of_training():
    replies = [{"prompt": "q", "response": str(n)} for n in range(10)]
    found = supervised("sft", *replies, data={"train": "rows.jsonl", "holdout": 0.2})
    assert len(found.held_out) == 2
    assert sorted(each.response for each in [*found.train, *found.held_out]) == list("0123456789")


@pytest.mark.parametrize(("magic", "name"), [(b"GGUF", "GGUF"), (b"tjgg", "GGML")])
def test_a_llama_cpp_file_is_named_once_with_what_is_needed(magic, name):
    Path("weights.bin").write_bytes(magic + bytes(64))
    (problem,) = ppo(policy={"model": "weights.bin"}).problems
    assert problem.startswith("policy:")
    assert f"{name} format" in problem
    assert "safetensors" in problem


def test_more_tokens_than_rows_is_refused_with_the_role_and_both_sizes():
    (problem,) = ppo(critic={"model": tiny_model("llama", "bytes", vocab_size=200)}).problems
    assert problem.startswith("critic:")
    assert "259 tokens" in problem
    assert "200 embedding rows" in problem


def test_a_rejected_system_message_is_found_with_a_setting_that_resolves_it():
    chat = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi"}]
    data = {"train": prompts(chat[1:], chat, chat)}
    (problem,) = ppo(data=data, rewards=scorer(template=NO_SYSTEM)).problems
    assert "rewards.rm.system_messages to merge" in problem
    assert "rows.jsonl row 2" in problem
    assert not ppo(data=data, rewards=scorer(template=NO_SYSTEM, system_messages="merge")).problems


def test_a_plain_language_model_is_no_reward_model():
    (problem,) = ppo(rewards=scorer(model=tiny_model("gpt2"))).problems
    assert problem.startswith("rewards.rm")
    assert "random" in problem


def test_null_and_a_wrong_key_are_reported_by_row():
    (problem,) = ppo(data={"train": rows({"prompt": "a"}, {"prompt": None}, {"q": "b"})}).problems
    assert "row 2: 'prompt' is null" in problem
    assert "row 3: has no 'prompt'" in problem


@pytest.mark.parametrize(("overlong", "kept"), [("fail", 3), ("drop", 2), ("cut", 3)])
def test_a_prompt_too_long_only_once_templated_is_reported_by_row(overlong, kept):
    # "[user]" is six tokens, so ten letters just fit.
    texts = prompts("x" * 10, "x" * 11, "ab" * 10)
    data = {"train": texts, "max_prompt_tokens": 16, "overlong": overlong}
    found = ppo(data=data, policy={"template": TEMPLATE})
    (message,) = found.problems + found.warnings
    assert bool(found.problems) == (overlong == "fail")
    assert "1 of 3 prompts" in message
    assert "rows.jsonl row 2 (17)" in message
    assert len(found.train) == kept
    assert ("x" * 11 in [row.prompt for row in found.train]) == (overlong != "drop")


def test_a_prompt_of_any_size_can_be_dropped_and_no_tokenizer_reads_it():
    found = ppo(data={"train": prompts("short", "word " * 4_000_000), "overlong": "drop"})
    assert [row.prompt for row in found.train] == ["short"]
    assert "rows.jsonl row 2 (19.1 MiB). They are dropped" in found.warnings[0]


def test_short_prompts_are_spared_the_tokenizer(monkeypatch):
    measured, measure = [], PolicyCodec.prompt_length
    monkeypatch.setattr(
        PolicyCodec, "prompt_length", lambda *args: measured.append(1) or measure(*args)
    )
    found = ppo(data={"train": prompts("x" * 119, *(f"prompt {n}" for n in range(5000)))})
    assert found.roles["policy"].longest_prompt == 119
    assert len(measured) < 100


def test_a_response_longer_than_the_policys_context_is_refused():
    assert "context of 128" in ppo(rollout={"max_new_tokens": 128}).problems[0]


def test_a_role_that_will_cut_prompts_draws_a_warning():
    (warning,) = ppo(data={"train": prompts("x" * 30)}, rewards=scorer(max_length=32)).warnings
    assert warning.startswith("rewards.rm: prompts reach 30 tokens")


def test_a_setting_that_deepspeed_would_refuse_is_named():
    def passing(**zero):
        return ppo(critic={"deepspeed": {"zero_optimization": zero}}).problems

    assert passing(overlap_comm=True) == []
    (problem,) = passing(overlap_com=True)
    assert problem.startswith("critic.deepspeed: ")
    assert "overlap_com Extra inputs" in problem


def test_an_encoder_is_no_critic():
    (problem,) = ppo(critic={"model": tiny_model("bert", "wordpiece", labels=1)}).problems
    assert problem.startswith("critic: the model is a bidirectional encoder")


def test_a_lossy_tokenizer_is_no_reference():
    (problem,) = ppo(reference={"model": tiny_model("llama", "wordpiece")}).problems
    assert problem.startswith("reference: the tokenizer has unknown tokens")


def test_k3_needs_a_reference_with_the_policys_vocabulary():
    k3 = {"kl_estimator": "k3"}
    assert not ppo(algorithm=k3, reference={"model": tiny_model("gpt2", "bpe")}).problems
    (problem,) = ppo(algorithm=k3, reference={"model": tiny_model("gpt2", "bytes")}).problems
    assert "Use k1" in problem


def test_the_problems_of_all_roles_and_the_data_come_at_once():
    found = ppo(
        data={"train": prompts(None)},
        reference={"model": tiny_model("llama", "wordpiece")},
        critic={"model": tiny_model("bert", "wordpiece", labels=1)},
        rewards=scorer(model=tiny_model("gpt2")) | {"letters": {"function": "gone.py:f"}},
    )
    keys = sorted(problem.partition(":")[0] for problem in found.problems)
    assert keys == ["critic", "data.train", "reference", "rewards.letters.function", "rewards.rm"]


class TestResuming:
    @pytest.fixture
    def manifest(self):
        return json.loads(json.dumps(ppo().provenance())) | {"step": 4}

    def refused(self, manifest, **changes):
        found = ppo(**changes)
        found.compare(manifest)
        return [problem.partition(":")[0] for problem in found.problems]

    def test_a_model_may_move_and_settings_may_change(self, manifest):
        shutil.copytree(tiny_model("llama", "bpe"), "moved")
        assert self.refused(manifest, policy={"model": "moved", "lr": 1, "workers": 2}) == []

    def test_other_weights_are_refused_by_role(self, manifest):
        other = tiny_model("gpt_neox", "pieces", seed=1)
        assert self.refused(manifest, critic={"model": other}) == ["critic.model"]

    def test_another_tokenizer_is_refused_by_role(self, manifest):
        shutil.copytree(tiny_model("llama", "bpe"), "changed")
        tiny_tokenizer("bytes").save_pretrained("changed")
        refused = self.refused(manifest, reference={"model": "changed"})
        assert refused == ["reference.model's tokenizer"]

    def test_adapters_cannot_be_added_on_the_way(self, manifest):
        assert self.refused(manifest, policy={"lora": {"rank": 2}}) == ["policy.lora"]

    def test_another_stages_folder_is_refused(self, manifest):
        assert self.refused(manifest | {"stage": "sft"}) == ["run.dir"]

    def test_other_data_only_draws_a_warning(self, manifest):
        found = ppo(data={"train": prompts("new")})
        found.compare(manifest)
        assert not found.problems
        assert "data.train has changed since step 4" in found.warnings[0]


def test_evaluating_often_without_held_out_rows_draws_a_warning():
    (warning,) = ppo(eval={"every": 2}).warnings
    assert "Set data.eval" in warning


def test_evaluations_compare_across_a_resize_but_not_across_weights_or_rows():
    def basis(*texts, **rewarder):
        found = ppo(data={"eval": prompts(*texts)}, rewards={"letters": rewarder})
        return evaluation.basis(found.held_out, found.config.eval.rows, found.config.rewards)

    assert basis("a") == basis("a", workers=2)
    assert len({basis("a"), basis("b"), basis("a", weight=0.5)}) == 3


def test_a_logger_that_is_not_installed_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    (problem,) = ppo(run={"loggers": ["tensorboard", "wandb"]}).problems
    assert "pip install 'parley-rlhf[wandb]'" in problem
