"""Made-up run folders, shaped like a healthy run of the sentiment recipe."""

import json
import random

import yaml

CONFIG = {
    "policy": {"model": "distilbert/distilgpt2"},
    "critic": {"model": "EleutherAI/pythia-70m"},
    "reference": {"model": None},
    "rollout": {"ignore_eos": True},
    "rewards": {"sentiment": {"kind": "model", "model": "owner/sentiment"}},
}
PHASES = {"generate": 1.0, "score": 0.5, "train": 2.0, "sync": 0.5}
KEYS = ("loss", "grad_norm")


def healthy_metrics(steps=40, seed=0):
    noise = random.Random(seed).gauss
    for step in range(1, steps + 1):
        progress = step / steps
        reward = 0.5 + 0.4 * progress + noise(0, 0.05)
        yield {
            "step": step,
            "reward/mean": reward,
            "reward/std": 0.45 - 0.25 * progress,
            "reward/dropped": 0,
            "reward/sentiment": reward,
            "reward/sentiment/failures": 0,
            "kl": 10 * progress**2 + noise(0, 0.1 + progress),
            "kl/coef": 0.02,
            "policy/entropy": 4 - progress + noise(0, 0.2),
            "policy/clip_fraction": abs(noise(0, 0.02)),
            "policy/lr": 5e-5,
            "critic/explained_variance": 0.6 * min(step / 40, 1) - 0.3 + noise(0, 0.15),
            "response/length": 16,
            "response/truncated": 1.0,
            "rollout/logprob_gap": abs(noise(0, 1e-5)),
            "bridge/noncanonical": 0.15 + noise(0, 0.05),
            "bridge/critic/inflation": 1.25,
            "bridge/rewards.sentiment/cut": 2 * (step % 2),
            "time/step": 4.0,
            "time/role/policy": 1.5,
            **{f"time/phase/{name}": seconds for name, seconds in PHASES.items()},
            **{f"{role}/{key}": noise(1, 0.1) for role in ("policy", "critic") for key in KEYS},
        }


def write_run(folder, config=CONFIG, **files):
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    for name, lines in files.items():
        with (folder / f"{name}.jsonl").open("w") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)
    return folder


def sample(step, response, reward=0.5, prompt="The film was"):
    scores = {"reward": reward, "rewards": {"sentiment": reward}}
    return {"step": step, "prompt": prompt, "response": response, **scores}
