"""Whole runs on episodes."""

import json
import os
import signal

import pytest
import torch
import transformers

from orchestrator.config.loader import load, plain
from orchestrator.config.schema import TrainConfig
from orchestrator.telemetry.report import write_report
from tests.bridge.real_templates import source
from tests.rollout.remote import SMALL_CACHE
from tests.runs import InProcess, Run, assert_same, tiny_settings
from tests.tiny import tiny_model, tiny_tokenizer

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
USERS_CODE = '''
import json, random

def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Another.
    """
    return a + b

class Echo:
    def reset(self, seed, **columns):
        self.turns = 0
        return f" {random.random()}"

    def step(self, text):
        self.turns += 1
        return f"<|im_end|> turn {self.turns}", self.turns + len(text) / 100, self.turns == 3

class Picky(Echo):
    def reset(self, seed, broken):
        assert broken != "reset", "no board"
        self.broken = broken
        return super().reset(seed)

    def step(self, text):
        assert self.broken != "step", "no move"
        return super().step(text)

class Wordy(Echo):
    def step(self, text):
        return "x" * 200, 1.0, False

async def agent(prompt, base_url, api_key):
    import openai
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    messages = [{"role": "user", "content": prompt}]
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for turn in range(4):
            reply = await client.chat.completions.create(model="m", messages=messages, tools=tools)
            messages.append(said := reply.choices[0].message)
            results = [{"role": "tool", "tool_call_id": c.id, "content": "3"} for c in said.tool_calls or ()]
            messages += results or [{"role": "user", "content": "Go on."}]
            if turn == 2:
                messages = [{"role": "user", "content": "Sum it up."}]
    return len(said.content or "")

def calls(prompt, response, messages):
    return sum(message["role"] == "tool" for message in messages)
'''  # noqa: E501
KINDS = {
    "gym": {"kind": "gym", "factory": "users.py:Echo"},
    "tools": {"kind": "tools", "functions": ["users.py:add"], "max_turns": 3},
    "agent": {"kind": "agent", "function": "users.py:agent"},
}


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """On Qwen3's template, which strips reasoning. It mostly thinks, calls a tool, or ends."""
    folder, tokenizer = tmp_path_factory.mktemp("talker"), tiny_tokenizer("bytes")
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(likely := [CALL, "<think>\nHm\n</think>\n\n"])
    tokenizer.chat_template = source("qwen3")
    tokenizer.save_pretrained(folder)
    base = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=2048)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 1
        model.lm_head.weight[tokenizer.convert_tokens_to_ids([*likely, "<|im_end|>"]), 0] = 2
    model.save_pretrained(folder)
    return str(folder)


def episodes(folder, environment, runner=InProcess, **changes):
    settings = tiny_settings(folder, **changes)
    (folder / "users.py").write_text(USERS_CODE)
    calls = {"calls": {"kind": "rule", "function": "users.py:calls"}}
    settings["rewards"] = changes.get("rewards") or (calls if "functions" in environment else {})
    return runner(settings | {"environment": environment})


def inspected(run):
    return [sample for line in run.lines("inspect") for sample in line["samples"]]


@pytest.mark.vllm(device="cpu")
@pytest.mark.parametrize("kind", [pytest.param("gym", marks=pytest.mark.slow), "tools", "agent"])
def test_every_turn_trains_in_the_context_that_vllm_sampled_it_in(tmp_path, talker, kind):
    run = episodes(
        tmp_path,
        KINDS[kind],
        Run,
        run={"steps": 2, "inspected_samples": 8, "in_process": True},
        data={"prompts_per_step": 2, "samples_per_prompt": 4},
        policy={"model": talker},
        rollout={"engine": "vllm", "max_new_tokens": 5, "engine_args": SMALL_CACHE},
        algorithm={"advantage": "grpo", "kl_coef": 0},
    ).finish()
    turns = [turn["actions"] for sample in inspected(run) for turn in sample["turns"]]
    assert len(turns) > 20
    assert any("<think>" in "".join(actions["text"]) for actions in turns)
    for actions in turns:
        assert actions["numbers"]["trainer"] == pytest.approx(
            actions["numbers"]["sampler"], abs=1e-3
        )
    results = [
        m["content"] for s in run.lines("samples") for m in s["messages"] if m["role"] == "tool"
    ]
    assert set(results) == ({"3"} if kind == "tools" else set())
    if kind == "agent":
        assert run.column("episode/rewrites") == [8, 8]
        assert "tool" in {
            m["role"] for s in inspected(run) for t in s["turns"] for m in t["observed"]
        }


def test_each_turns_reward_lands_on_its_last_action_and_roles_of_other_families_follow(tmp_path):
    scorer = {"kind": "model", "model": tiny_model("bert", "wordpiece", 1), "weight": 0}
    run = episodes(
        tmp_path,
        KINDS["gym"],
        run={"steps": 1},
        rollout={"max_new_tokens": 3},
        reference={"model": tiny_model("gpt2", "bytes")},
        rewards={"rm": scorer},
        algorithm={"kl_coef": 1e-9, "lam": 1, "whiten": False},
    ).finish()
    assert run.column("episode/turns") == [3]
    page = write_report([run.dir]).read_text()
    assert 'data-metric="episode/turns"' in page
    assert "user: &lt;|im_end|&gt; turn 2" in page
    assert run.column("rollout/logprob_gap")[0] < 1e-5
    for sample in inspected(run):
        numbers = [turn["actions"]["numbers"] for turn in sample["turns"]]
        assert [round(each["reward"][-1]) for each in numbers] == [1, 2, 3]
        assert max(abs(reward) for each in numbers for reward in each["reward"][:-1]) < 1e-6
        first = numbers[0]["advantage"][0] + numbers[0]["value"][0]
        assert first == pytest.approx(sample["reward"], abs=1e-3)


def test_the_samples_of_a_prompt_share_a_seed_and_a_stale_run_resumes_as_it_was(tmp_path):
    def stale(name):
        (held_out := tmp_path / "held-out.txt").write_text("one\n")
        data = {"prompts_per_step": 2, "samples_per_prompt": 2, "eval": str(held_out)}
        return episodes(tmp_path / name, KINDS["gym"], data=data, algorithm={"max_staleness": 1})

    whole = stale("whole").finish()
    shown = [sample["messages"][0]["content"].split()[-1] for sample in whole.lines("samples")]
    assert shown[::2] == shown[1::2]
    assert len(set(shown)) == 6
    assert whole.lines("evals")[-1]["eval/reward"] > 6
    assert_same(stale("paused").finish("run.steps=1").finish(), whole)


def test_an_observation_that_overflows_the_context_ends_the_episode_with_its_rewards(tmp_path):
    run = episodes(
        tmp_path, {"kind": "gym", "factory": "users.py:Wordy"}, run={"steps": 1}
    ).finish()
    [metrics] = run.lines("metrics")
    keys = ("episode/turns", "episode/max_tokens", "response/truncated", "reward/mean")
    assert [metrics[key] for key in keys] == [1, 4, 1, 1]


@pytest.mark.parametrize(("on_error", "dropped"), [("drop", 2), (-5, 1), ("fail", None)])
def test_an_episode_that_cannot_be_played_is_never_a_silent_zero(tmp_path, on_error, dropped):
    environment = {"kind": "gym", "factory": "users.py:Picky", "on_error": on_error, "retries": 0}
    settings = {"data": {"shuffle": False}, "algorithm": {"max_staleness": 1}}
    run = episodes(tmp_path, environment, run={"steps": 1}, **settings)
    rows = ({"prompt": "go", "broken": each} for each in ("no", "reset", "step", "no"))
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    if on_error == "fail":
        assert "environment: could not play prompts.jsonl" in run.finish(status=1).output
        return
    run.finish().finish("run.steps=2")  # The second step's episodes come from the checkpoint.
    stand_in = None if on_error == "drop" else on_error
    assert [sample["reward"] for sample in run.lines("samples") if (sample["reward"] or 0) < 6] == [
        stand_in
    ] * 4
    assert run.column("response/dropped") == [dropped] * 2
    assert run.column("reward/environment/failures") == [2, 2]


@pytest.mark.slow
def test_killed_engines_and_environments_cost_no_step_while_they_run_ahead(tmp_path):
    rows = [f"guess {a}{b}" for a in range(1, 8) for b in range(1, 8)][:48]
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(rows))
    overrides = [f"run.dir={tmp_path / 'run'}", "run.steps=24", "checkpoint.every=0"]
    overrides += [f"data.train={prompts}", "data.shuffle=false", "data.prompts_per_step=2"]
    # With a core of its own, the engine samples while the policy trains.
    overrides += ["algorithm.max_staleness=4", "rollout.cpus=0.5"]
    run = Run(plain(load(TrainConfig, "guess", overrides))).start()
    for step, role in ((2, "rollout"), (10, "environment")):
        run.reach(step)
        os.kill(run.workers(role)[0]["pid"], signal.SIGKILL)
    run.wait()
    events = [(event["role"], event["steps_lost"]) for event in run.lines("events")]
    assert events == [("rollout", 0), ("environment", 0)]
    assert [prompt for _, prompt, _ in run.responses()][::8] == rows
    assert 1 < max(run.column("rollout/staleness")) <= 4
