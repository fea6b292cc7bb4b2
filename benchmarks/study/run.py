"""One run of the study, in a process of its own."""

import json
import os
import shutil
import sys
import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GPT2Config, GPT2ForSequenceClassification

import actors.roles.critic  # noqa: F401  With DeepSpeed, before the process forks.
from benchmarks.study import held_out, offset
from benchmarks.study.design import POLICY, RESULT
from orchestrator.cli import main as parley


def train(run: Path, overrides: list[str]) -> None:
    """Only the logs and the result are kept: the weights of one run take up to 3 GB."""
    with run.with_suffix(".out").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    with TemporaryDirectory() as inputs, chdir(inputs):
        shutil.copy(offset.__file__, inputs)
        if "critic.model=constant" in overrides:
            save_constant(Path("constant"))
        sys.argv = ["parley", "train", "sentiment", f"run.dir={run}", *overrides]
        try:
            parley()
        except SystemExit as ended:
            if ended.code:
                raise
    result = held_out.measure(run / "policy")
    for weights in ("checkpoints", "policy"):
        shutil.rmtree(run / weights)
    about = {"overrides": overrides, "core_seconds": time.process_time()}
    (run / RESULT).write_text(json.dumps(result | about))


def save_constant(folder: Path, value: float = 0.5) -> None:
    config = GPT2Config(n_layer=1, n_head=1, n_embd=8, num_labels=1)
    GPT2ForSequenceClassification(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(POLICY).save_pretrained(folder)
    weights = folder / "model.safetensors"
    head = {"score.weight": torch.zeros(1, config.n_embd), "score.bias": torch.tensor([value])}
    save_file(load_file(weights) | head, weights, {"format": "pt"})
