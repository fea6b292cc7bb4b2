"""The two critics that the study makes for itself."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2ForSequenceClassification,
)

from benchmarks.study.design import POLICY


def save_constant(folder: Path, value: float = 0.5) -> None:
    config = GPT2Config(n_layer=1, n_head=1, n_embd=8, num_labels=1)
    GPT2ForSequenceClassification(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(POLICY).save_pretrained(folder)
    weights = folder / "model.safetensors"
    head = {"score.weight": torch.zeros(1, config.n_embd), "score.bias": torch.tensor([value])}
    save_file(load_file(weights) | head, weights, {"format": "pt"})


def save_twin(folder: Path, merges: int = 20_000) -> None:
    """The policy's model, whose tokenizer keeps only its first merges and so splits rare words."""
    AutoModelForCausalLM.from_pretrained(POLICY).save_pretrained(folder)
    AutoTokenizer.from_pretrained(POLICY).save_pretrained(folder)
    file = folder / "tokenizer.json"
    tokenizer = json.loads(file.read_bytes())
    del tokenizer["model"]["merges"][merges:]
    file.write_text(json.dumps(tokenizer))
