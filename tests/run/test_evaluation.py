"""Evaluation's figures, its settings, and `parley eval`."""

import json
from itertools import combinations
from statistics import fmean, stdev

import pytest

from actors.errors import InputError
from actors.types.score import Score
from orchestrator.check import check
from orchestrator.config.loader import load
from orchestrator.config.schema import STAGES, TrainConfig
from orchestrator.stages.estimates import standard_error
from orchestrator.stages.passing import pass_at, pass_scores, passed, reported_ks
from orchestrator.telemetry.folder import RunFolder
from tests.runs import PROMPTS, InProcess, tiny_settings
from tests.tiny import tiny_model

SOURCES = ["openai/gsm8k", "math"]
RULE = """
def even(prompt, response, source="", **columns):
    extra = {"size": len(prompt)} if source == "math" else {"other": 7}
    return {"score": float(len(response.encode()) % 2 == 0), **extra}
"""


def settings(folder, **changes):
    rewards = {"even": {"kind": "rule", "function": f"{folder}/even.py:even"}}
    found = tiny_settings(folder, data={"eval": f"{folder}/held.jsonl"}, **changes)
    rows = [{"prompt": p, "source": SOURCES[n % 2], "n": {"m": n}} for n, p in enumerate(PROMPTS)]
    (folder / "held.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "even.py").write_text(RULE)
    return found | {"rewards": rewards}


def evaluated(run, to, *arguments):
    """`parley eval` with the run's config."""
    found = InProcess({"run": {"dir": str(to)}}, "eval")
    found.config = run.config
    return found.finish("--to", str(to), *arguments)


def at(run, name, step):
    return [line for line in run.lines(name) if line["step"] == step]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    chosen = {"every": 1, "samples_per_prompt": 3, "group_by": "source"}
    folder = tmp_path_factory.mktemp("evaluated")
    changes = {"run": {"steps": 2}, "checkpoint": {"every": 1}, "policy": {"lr": 0.03}}
    return InProcess(settings(folder, eval=chosen, **changes)).finish()


def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_pass():
    for passes in range(7):
        samples = [True] * passes + [False] * (6 - passes)
        for k in range(1, 7):
            assert pass_at(k, 6, passes) == pytest.approx(fmean(map(any, combinations(samples, k))))
    assert reported_ks(6) == [1, 2, 4, 6]


def test_repeating_each_prompts_sample_does_not_shrink_the_standard_error():
    numbers = [0.0, 1.0, 1.0, 4.0]
    for copies in (1, 16):
        assert standard_error([[x] * copies for x in numbers]) == pytest.approx(stdev(numbers) / 2)
    # The mean is 2, so the prompts' residuals sum to -3 and 3: sqrt(18 * 2 / 1) / 4.
    assert standard_error([[0, 1, 2], [5]]) == pytest.approx(1.5)
    assert standard_error([[0, 1]]) is None


def test_a_response_passes_every_rule_that_applies_and_a_reward_model_has_no_say():
    rules = ["rewards.a={kind: rule, function: json}", "rewards.b={kind: rule, function: json}"]
    rules += ["rewards.long={kind: rule, function: length}"]
    rules += ["rewards.bad={kind: rule, function: json, weight: -1}"]
    least = pass_scores(load(TrainConfig, "sentiment", rules))
    assert least == {"a": 1, "b": 1}
    assert passed({"a": Score(1), "b": Score(), "sentiment": Score(-3)}, least) is True
    assert passed({"a": Score(1), "b": Score(0.5)}, least) is False
    assert passed({"a": Score(1), "b": Score(error="timed out")}, least) is False
    assert passed({"a": Score(), "b": Score(), "sentiment": Score(5)}, least) is None
    named = load(TrainConfig, "sentiment", [*rules, "eval.pass_scores.sentiment=0.5"])
    assert pass_scores(named) == {"sentiment": 0.5}


def test_the_figures_follow_from_the_saved_responses(run):
    (figures,), samples = at(run, "evals", 2), at(run, "eval_samples", 2)
    assert sorted(each["prompt"] for each in samples) == sorted(PROMPTS * 3)
    for prefix, prompts in (("", PROMPTS), ("by/openai/gsm8k/", PROMPTS[::2])):
        groups = [
            [len(each["response"].encode()) % 2 == 0 for each in samples if each["prompt"] == p]
            for p in prompts
        ]
        assert any(len(set(group)) > 1 for group in groups)
        means = list(map(fmean, groups))
        assert figures[f"eval/{prefix}reward"] == pytest.approx(fmean(means))
        assert figures[f"eval/{prefix}pass@1"] == pytest.approx(fmean(means))
        assert figures[f"eval/{prefix}pass@3"] == pytest.approx(fmean(map(any, groups)))
        error = stdev(means) / len(means) ** 0.5
        assert figures[f"eval/stderr/{prefix}reward"] == pytest.approx(error)
    assert max(len(line) for line in run.output.splitlines() if "held out" in line) <= 80


def test_each_key_that_a_rule_logs_is_averaged_over_the_rows_that_have_it(run):
    (figures,), samples = at(run, "evals", 0), at(run, "eval_samples", 0)
    assert figures["eval/reward/even/logs/size"] == pytest.approx(fmean(map(len, PROMPTS[1::2])))
    assert figures["eval/reward/even/logs/other"] == 7
    logs = {each["prompt"]: each["logs"] for each in samples}
    assert (logs["the cat"], logs["one"]) == ({"even": {"other": 7}}, {"even": {"size": 3}})


def test_eval_repeats_the_runs_own_evaluations_and_leaves_a_run_in_progress_alone(run, tmp_path):
    def files():
        return {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()}

    best = max(run.lines("evals")[1:], key=lambda line: line["eval/reward"])["step"]
    assert len({line["eval/kl"] for line in run.lines("evals")}) == 3
    choices = [(2, []), (1, ["--step", "1"]), (0, ["--step", "0"]), (best, ["--best"])]
    with RunFolder.open(str(run.dir)):
        before = files()
        for number, (step, flags) in enumerate(choices):
            found = evaluated(run, tmp_path / str(number), *flags)
            assert found.lines("evals") == [pytest.approx(at(run, "evals", step)[0], abs=1e-4)]
            assert found.lines("eval_samples") == at(run, "eval_samples", step)
            assert "critic" not in found.output
        assert files() == before
    rows = [line.split() for line in found.output.splitlines()]
    figures = at(run, "evals", best)[0]
    assert ["reward", *(f"{figures[f'eval/{k}reward']:.3f}" for k in ("", "stderr/"))] in rows
    assert ["math", "4", f"{figures['eval/by/math/reward']:.3f}"] in [row[:3] for row in rows]


def test_greedy_responses_are_those_of_plain_transformers_and_claim_no_kl(run, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    greedy = evaluated(run, tmp_path / "greedy", "eval.temperature=0", "eval.samples_per_prompt=1")
    tokenizer = AutoTokenizer.from_pretrained(run.dir / "policy")
    model = AutoModelForCausalLM.from_pretrained(run.dir / "policy")
    for sample in greedy.lines("eval_samples"):
        ids = tokenizer(sample["prompt"], return_tensors="pt").input_ids
        answer = model.generate(ids, do_sample=False, max_new_tokens=8)[0, ids.shape[1] :]
        assert sample["response"] == tokenizer.decode(answer, skip_special_tokens=True)
    assert {"eval/kl", "eval/log_ratio"} & greedy.lines("evals")[0].keys() == {"eval/log_ratio"}
    top = evaluated(run, tmp_path / "top", "eval.top_k=1", "eval.samples_per_prompt=1")
    assert top.lines("eval_samples") == greedy.lines("eval_samples")


def test_eval_loads_adapters_and_refuses_them_under_another_rank(tmp_path):
    changes = {"policy": {"lora": {"rank": 2}, "lr": 0.03}, "reference": {"share_policy": True}}
    run = InProcess(settings(tmp_path, run={"steps": 1}, **changes)).finish()
    (figures,) = evaluated(run, tmp_path / "found").lines("evals")
    assert figures == pytest.approx(run.lines("evals")[-1], abs=1e-4)
    assert abs(figures["eval/kl"]) > 0.01
    run.stage = "eval"
    assert "policy.lora: the run began" in run.finish("policy.lora.rank=4", status=2).output
    assert "no checkpoint of step 7" in run.finish("--step", "7", status=2).output
    assert "data.eval: there are no rows" in run.finish("data.eval=null", status=2).output
    assert not (run.dir / "evaluations").exists()
    other = run.finish(f"policy.model={tiny_model('gpt2', 'bytes')}")
    assert "are not of policy.model" in other.output


def test_a_model_is_evaluated_without_training_rows_and_no_result_replaces_another(tmp_path):
    given = settings(tmp_path, algorithm={"kl_coef": 0})
    del given["data"]["train"]
    run = InProcess(given, "eval").finish().finish("eval.rows=2")
    found = sorted(run.dir.glob("evaluations/*/eval_samples.jsonl"))
    assert [len(path.read_text().splitlines()) for path in found] == [8, 2]
    with RunFolder.open(str(run.dir)) as folder:  # Training can still begin there.
        assert not list(folder.records("evals.jsonl"))


def test_a_resume_cuts_the_saved_responses_back_and_new_settings_choose_the_best_anew(tmp_path):
    changes = {"eval": {"every": 1, "rows": 2}, "checkpoint": {"every": 1}}
    run = InProcess(settings(tmp_path, algorithm={"kl_coef": 0}, **changes)).finish("run.steps=2")
    (run.dir / "checkpoints/step-000002").rename(tmp_path / "lost")
    run.finish("run.steps=2", "eval.samples_per_prompt=2")
    assert [line["step"] for line in run.lines("eval_samples")] == [0, 0, 1, 1, 2, 2, 2, 2]
    assert [line["step"] for line in run.lines("inspect")] == [1, 2]
    assert "the best step is chosen anew" in run.output
    # That of a run with these settings, from before evaluation had any of its own.
    manifest = json.loads((tmp_path / "lost/manifest.json").read_text())
    assert manifest["best"]["settings"] == "c1b6c23b49419bb9"


@pytest.mark.parametrize(
    ("column", "problem"),
    [
        ("sauce", "eval.group_by: the data has no column 'sauce'"),
        ("n.k", "eval.group_by: no evaluated row has a value under 'n.k'"),
        ("n.m", "eval.group_by: 'n.m' has 65 values"),
    ],
)
def test_check_refuses_a_column_that_is_missing_or_has_too_many_values(tmp_path, column, problem):
    run = InProcess(settings(tmp_path, algorithm={"kl_coef": 0}, eval={"group_by": column}))
    rows = (json.dumps({"prompt": "a", "n": {"m": n}}) + "\n" for n in range(65))
    (tmp_path / "held.jsonl").write_text("".join(rows))
    (found,) = check(load(TrainConfig, str(run.config))).problems
    assert found.startswith(problem)


@pytest.mark.parametrize("stage", ["sft", "rm"])
def test_a_stage_that_samples_nothing_refuses_the_settings_for_it(stage):
    for setting in ("temperature=0", "samples_per_prompt=2", "group_by=a", "top_k=0"):
        with pytest.raises(InputError, match=f"eval.{setting.partition('=')[0]}: only PPO"):
            load(STAGES[stage], stage, [f"eval.{setting}"])
    assert load(STAGES[stage], stage, ["eval.rows=3", "eval.every=2"]).eval.rows == 3


def test_a_pass_score_needs_a_rewarder_of_that_name():
    with pytest.raises(InputError, match=r"eval\.pass_scores\.tests: .* one of sentiment"):
        load(TrainConfig, "sentiment", ["eval.pass_scores.tests=1"])
