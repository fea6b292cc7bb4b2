"""Real and tiny tokenizers in any role, each loaded once."""

import dataclasses
import functools
import importlib.resources
import json
import shutil

import transformers

from actors.bridge import (
    CriticCodec,
    PolicyCodec,
    ReferenceCodec,
    ScorerCodec,
    SupervisedCodec,
    Vocabulary,
)
from actors.config import RolloutConfig, TextConfig
from tests.tiny import ROOT, TOKENIZERS, tiny_model

HUB = {
    "gpt2": "distilbert/distilgpt2",
    "pythia": "EleutherAI/pythia-70m",
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "bert": "google-bert/bert-base-uncased",
    "roberta": "FacebookAI/roberta-base",
    "t5": "google-t5/t5-small",
    "xlmr": "FacebookAI/xlm-roberta-base",
}
REAL = ["gpt2", "pythia", "smollm", "mistral", "bert", "t5", "xlmr"]
LOSSLESS = ["gpt2", "pythia", "smollm", "mistral"]


@functools.cache
def location(name):
    if name in TOKENIZERS:
        return tiny_model("llama", name)
    if name != "mistral":
        return HUB[name]
    folder = ROOT / "mistral"
    transformers.LlamaConfig(vocab_size=32000).save_pretrained(folder)
    pieces = importlib.resources.files("mistral_common") / "data" / "tokenizer.model.v1"
    shutil.copy(pieces, folder / "tokenizer.model")
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


@functools.cache
def load(name, template=None):
    return Vocabulary.load("role", TextConfig(model=location(name), template=template))


def _role(name, template=None, context=None, causal=None, **settings):
    """Only the tokenizer matters to a codec, so an encoder's may stand in for a decoder's."""
    loaded = load(name, template)
    vocabulary = dataclasses.replace(
        loaded, context=context or loaded.context, causal=causal or loaded.causal
    )
    vars(vocabulary)["segmenter"] = loaded.segmenter
    return vocabulary, TextConfig(model=location(name), template=template, **settings)


def policy(name, stop=(), ignore_eos=False, **settings):
    rollout = RolloutConfig(max_new_tokens=16, stop=list(stop), ignore_eos=ignore_eos)
    return PolicyCodec(*_role(name, causal=True, **settings), rollout)


def critic(name, max_new_tokens=16, **settings):
    return CriticCodec(*_role(name, causal=True, **settings), max_new_tokens)


def reference(name, of, **settings):
    return ReferenceCodec(*_role(name, causal=True, **settings), load(of).fingerprint)


def scorer(name, **settings):
    return ScorerCodec(*_role(name, **settings))


def supervised(name, **settings):
    return SupervisedCodec(*_role(name, **settings))


def ids_of(name, text):
    return load(name).tokenizer.encode(text, add_special_tokens=False)


def text_of(name, ids):
    return load(name).tokenizer.decode(list(ids))


def seen(tokens):
    """The critic's input for each value."""
    return [tokens.ids[: read + 1].tolist() for read in tokens.reads]


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns
