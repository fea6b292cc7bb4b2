"""Tiny runs whose samples, metrics and final weights were recorded, to show any change of result.

`python -m tests.recording` records them anew through the real command, for a change that is meant.
"""

import json
import tempfile
from pathlib import Path

import torch

from tests.runs import PROMPTS, Run, tiny_settings
from tests.tiny import tiny_model

RECORDS = Path(__file__).with_name("recorded")


def _ppo(folder):
    return tiny_settings(
        folder,
        run={"steps": 5},
        data={"samples_per_prompt": 2, "eval": str(folder / "prompts.jsonl")},
        policy={"schedule": "cosine", "warmup_steps": 2},
        reference={"model": tiny_model("gpt2", "bytes")},
        rewards={
            "letters": {"normalize": True},
            "model": {"kind": "model", "model": tiny_model("bert", "wordpiece", 1), "weight": 0.1},
        },
        algorithm={"epochs": 2, "minibatches": 2, "kl_target": 1, "kl_horizon": 16},
        eval={"every": 2},
    )


def _grpo(folder):
    return tiny_settings(
        folder,
        run={"steps": 5},
        data={"samples_per_prompt": 4},
        rollout={"stop": ["e", "ab"]},
        algorithm={"advantage": "grpo", "kl_estimator": "k3", "entropy_coef": 0.01},
    )


def _stale_lora(folder):
    return tiny_settings(
        folder,
        run={"steps": 5},
        data={"samples_per_prompt": 4},
        policy={"lora": {"rank": 4}},
        reference={"share_policy": True},
        algorithm={"advantage": "rloo", "max_staleness": 1},
    )


def _supervised(folder, rows, model):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"train": str(folder / "rows.jsonl"), "holdout": 0.25, "batch_size": 4}
    run = {"dir": str(folder / "run"), "steps": 5}
    return {"run": run, "data": data, "model": model, "lr": 3e-3, "eps": 1e-4}


def _sft(folder):
    rows = [{"prompt": prompt, "response": f" {prompt[::-1]}"} for prompt in PROMPTS]
    return _supervised(folder, rows, tiny_model("llama", "bpe"))


def _rm(folder):
    rows = [{"prompt": prompt, "chosen": " yes", "rejected": " no"} for prompt in PROMPTS]
    return _supervised(folder, rows, tiny_model("gpt_neox", "pieces"))


RUNS = {
    "ppo": (_ppo, "train"),
    "grpo": (_grpo, "train"),
    "stale-lora": (_stale_lora, "train"),
    "sft": (_sft, "sft"),
    "rm": (_rm, "rm"),
}


def results(run):
    """All that does not depend on the clock. A tensor is given by one random projection."""

    def timeless(line):
        timed = ("time/", "speed/", "idle/")
        return {k: v for k, v in line.items() if not k.startswith(timed) and "seconds" not in k}

    def projection(tensor):
        direction = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
        return float((tensor * direction).sum() / direction.norm())

    weights = run.weights("policy" if run.stage == "train" else "model")
    return {
        "samples": run.lines("samples"),
        "metrics": [timeless(line) for line in run.lines("metrics") + run.lines("evals")],
        "weights": [{name: projection(tensor) for name, tensor in weights.items()}],
    }


def _record(name, folder):
    settings, stage = RUNS[name]
    found = results(Run(settings(folder), stage).finish())
    lines = (json.dumps([kind, line]) + "\n" for kind in found for line in found[kind])
    (RECORDS / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in RUNS:
            _record(name, Path(scratch, name))
