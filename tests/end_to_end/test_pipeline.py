"""SFT, reward training and PPO from both, with another family at each stage."""

import json
from statistics import fmean

import pytest
import torch
import transformers

from tests.runs import InProcess, Run, command, tiny_settings
from tests.tiny import tiny_model

PROMPTS = [f"{word} {number}:" for word in ("say", "now", "go") for number in range(12)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pipeline")


def trained(folder, stage, rows, begin, **settings):
    """`begin` runs half of it, on two ranks if on Ray. One resumes it, with more rows held out."""
    data = {"train": write(folder / f"{stage}.jsonl", rows), "holdout": 0.2, "batch_size": 8}
    settings |= {"run": {"dir": str(folder / stage), "steps": 60}, "data": data}
    begin(settings, stage).finish("run.steps=30", "workers=2", "eval.rows=2")
    run = InProcess(settings, stage).finish()
    assert run.column("step") == list(range(1, 61))
    assert "going on after step 30" in run.output
    return run


@pytest.fixture(scope="module")
def sft(folder):
    rows = [{"prompt": p, "response": r} for p in PROMPTS for r in (" yes<!>", " no<!>")]
    return trained(
        folder, "sft", rows, Run, model=tiny_model("llama", "bpe"), lr=1e-2, add_tokens=["<!>"]
    )


@pytest.fixture(scope="module")
def rm(folder):
    rows = [{"prompt": p, "chosen": " yes<!>", "rejected": " no<!>"} for p in PROMPTS]
    rows.insert(2, {"prompt": "tie", "chosen": " same", "rejected": " same"})
    model = tiny_model("gpt_neox", "pieces")
    return trained(
        folder, "rm", rows, InProcess, model=model, lr=3e-3, lora={"rank": 4}, zero_stage=3
    )


def test_sft_learns_its_responses_and_their_new_token(sft):
    first, *_, last = sft.lines("evals")
    assert last["eval/loss"] < 0.5 < 4 < first["eval/loss"]
    model = transformers.AutoModelForCausalLM.from_pretrained(sft.dir / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(sft.dir / "model")
    written = model.generate(**tokenizer("say 3:", return_tensors="pt"), max_new_tokens=8)[0]
    assert tokenizer.decode(written) in ("say 3: yes<!></s>", "say 3: no<!></s>")


def test_the_best_step_is_chosen_anew_when_the_held_out_rows_change(sft):
    assert "the best step is chosen anew" in sft.output
    best = min((e for e in sft.lines("evals") if e["step"] > 30), key=lambda e: e["eval/loss"])
    assert (f"Step {best['step']} evaluated best" in sft.output) == (best["step"] != 60)
    manifest = json.loads((sft.dir / "checkpoints/step-000060/manifest.json").read_text())
    assert manifest["best"]["step"] == best["step"]
    assert manifest["best"]["initial"] is None


def test_the_reward_model_learns_and_skips_equal_pairs_by_row(rm):
    assert rm.lines("evals")[-1]["eval/accuracy"] > 0.85
    assert "1 of 37 rows are skipped" in rm.output
    assert "rm.jsonl row 3" in rm.output


def test_scoring_gives_plain_transformers_score_less_the_stored_centre(rm, folder, capsys):
    rows = [{"prompt": p, "response": r} for p in PROMPTS for r in (" yes<!>", " no<!>")]
    rewards = {
        "rewards": {"rm": {"kind": "model", "model": str(rm.dir / "model"), "dtype": "fp32"}}
    }
    (folder / "score.yaml").write_text(json.dumps(rewards))
    command("score", folder / "score.yaml", write(folder / "rows.jsonl", rows))
    scores = [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()]

    model = transformers.AutoModelForSequenceClassification.from_pretrained(rm.dir / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(rm.dir / "model")
    with torch.no_grad():
        raw = model.float()(**tokenizer("say 0: yes<!>", return_tensors="pt")).logits.item()
    assert scores[0] == pytest.approx(raw - model.config.parley_score_offset, abs=1e-4)
    assert abs(fmean(scores)) < 0.05 * (scores[0] - scores[1])


def test_adapters_are_not_exported_onto_another_base(rm, folder, capsys):
    other = tiny_model("gpt_neox", "pieces", seed=1)
    command("export", rm.dir, "--to", folder / "wrong", "--base", other, status=2)
    assert "Give the initial model with --base" in capsys.readouterr().err


def test_ppo_from_both_learns_the_preference_and_stops_at_its_kl_budget(sft, rm, folder):
    model = str(rm.dir / "model")
    settings = tiny_settings(
        folder / "ppo",
        run={"steps": 200},
        data={"train": write(folder / "p.jsonl", [{"prompt": p} for p in PROMPTS])},
        policy={"model": str(sft.dir / "model"), "lr": 1e-3},
        critic={"model": model},
        rewards={"letters": None, "rm": {"kind": "model", "model": model}},
        algorithm={"kl_budget": 0.45},
    )
    run = InProcess(settings).finish("data.prompts_per_step=32")
    *earlier, last = run.lines("metrics")
    assert max(line["kl"] for line in earlier) <= 0.45 < last["kl"]
    assert "algorithm.kl_budget" in run.output
    assert "new value head" not in run.output
    assert last["reward/mean"] > earlier[0]["reward/mean"]
    assert sum(r == " yes<!>" for step, _, r in run.responses() if step == last["step"]) > 24

    assert f"finished at step {last['step']}. The KL reached" in run.finish().output
