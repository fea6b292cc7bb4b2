"""The plain transformers path, one sequence at a time, and inputs to compare it on."""

import shutil

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from actors.types.transcript import Tokens
from tests import tiny

DECODERS = ["llama", "qwen2", "gpt_neox", "gpt2", "opt", "bloom"]


def tokens(prompt, response, reads=None):
    if reads is None:
        reads = range(len(prompt) - 1, len(prompt) + len(response) - 1)
    return Tokens(np.array([*prompt, *response], np.int32), len(prompt), np.array(reads, np.int32))


PROMPT = [5, 9, 14, 33, 7, 21]
BATCH = [
    tokens(PROMPT, [40, 41, 42, 43, 44]),
    tokens([8], [50, 51]),
    tokens(PROMPT, [45]),
    tokens([11, 12, 13], []),
    tokens(range(20, 45), [6, 7, 8]),
    tokens(PROMPT, [46, 47, 48], reads=[2, 5, 5, 7]),
]
SCORED = [
    tokens(s.ids[: s.prompt_length], s.ids[s.prompt_length :], [len(s.ids) - 1]) for s in BATCH
]


def row(sequence):
    return torch.tensor(sequence.ids).long()[None]


def language_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def logprobs(model, sequences=BATCH, size=None, temperature=1.0):
    chosen, entropies = [], []
    for sequence in sequences:
        ids, reads = row(sequence), torch.tensor(sequence.reads).long()
        every = (model(ids).logits[0, reads, :size] / temperature).log_softmax(-1)
        chosen.append(every[torch.arange(len(reads)), ids[0, reads + 1]])
        entropies.append(-(every.exp() * every).sum(-1))
    return torch.cat(chosen), torch.cat(entropies)


def scores(model, sequences=SCORED):
    return torch.cat([model(row(sequence)).logits for sequence in sequences]).squeeze(-1)


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def same_gradients(ours, theirs, our_output, their_output):
    weights = torch.linspace(-1, 2, len(our_output))
    (our_output @ weights).backward()
    (their_output @ weights).backward()
    close(
        {name: parameter.grad for name, parameter in ours.pretrained.named_parameters()},
        {name: parameter.grad for name, parameter in theirs.named_parameters()},
    )


def rewritten(folder, target, change):
    """A copy of a model's folder whose tensors went through `change`."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    path = target / "model.safetensors"
    save_file(change(load_file(f"{folder}/model.safetensors")), path, {"format": "pt"})
    return str(target)


def other_family(folder, family, **settings):
    """A language model of a family that `tiny` does not list."""
    shape = tiny.FAMILIES["llama"] | {"num_key_value_heads": 1, "initializer_range": 0.1}
    ids = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **shape | ids | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def disturb(model):
    """Stand in for training: move every trainable parameter."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
