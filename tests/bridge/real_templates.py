"""The chat templates in TRL's wheel, on a byte tokenizer that has their control tokens."""

import dataclasses
import functools
import importlib.metadata
import re
from pathlib import Path

from actors.bridge import Vocabulary
from actors.config import TextConfig
from tests.tiny import ROOT, tiny_model, tiny_tokenizer

FOLDER = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_CONTROL = re.compile(
    r"<[|\uff5c][^<>\s'\"{}]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>"
)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def _shared():
    tokenizer = tiny_tokenizer("bytes")
    controls = sorted({tag for name in NAMES for tag in _CONTROL.findall(source(name))})
    tokenizer.add_tokens(controls, special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    folder = ROOT / "real_templates"
    tokenizer.save_pretrained(folder)
    config = Path(tiny_model(vocab_size=len(tokenizer)), "config.json")
    (folder / "config.json").write_text(config.read_text())
    return Vocabulary.load("model", TextConfig(model=str(folder), max_length=20_000))


def role(name, context=20_000, **settings):
    """A codec's first two arguments. All share one tokenizer, so use one template at a time."""
    shared = _shared()
    shared.tokenizer.chat_template = source(name)
    vocabulary = dataclasses.replace(shared, context=context)
    vars(vocabulary)["segmenter"] = shared.segmenter
    return vocabulary, TextConfig(model=name, **settings)


def decode(ids):
    return _shared().tokenizer.decode(list(ids))


def encode(markup):
    return _shared().tokenizer.encode(markup, add_special_tokens=False)


def rendered(messages, **arguments):
    """What transformers writes with the template that was last asked for."""
    return _shared().tokenizer.apply_chat_template(messages, tokenize=False, **arguments)


def tool(name, description="Looks it up"):
    properties = {"city": {"type": "string", "description": "Where"}}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def call(name, city):
    function = {"name": name, "arguments": {"city": city}}
    return {"type": "function", "id": "abc123xyz", "function": function}
