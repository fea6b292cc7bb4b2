"""What a tokenizer's JSON description says: the only module that reads or rewrites that format."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

Description = dict[str, Any]

_CONTENT_TAG = re.compile(r"[<\[]/?(think|thinking|reasoning|answer|tool_call)[>\]]", re.I)
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE writes printable bytes as themselves, and the others from U+0100 upwards.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = {0x100 + place: byte for place, byte in enumerate(_UNPRINTABLE)}


def fingerprint(description: Description) -> str:
    """A digest of all that decides which ids a text gets, and so what each id means."""
    model = {key: value for key, value in description["model"].items() if value}
    stages = [
        {key: value for key, value in step.items() if key != "trim_offsets"}
        for stage in ("normalizer", "pre_tokenizer")
        for step in _steps(description[stage])
    ]
    behaviour = json.dumps([model, stages, description["added_tokens"]], sort_keys=True)
    return hashlib.sha256(behaviour.encode()).hexdigest()[:16]


def control_tokens(description: Description) -> dict[str, int]:
    """Tokens that are markup. Some tokenizers mark content tags or a character as special too."""
    return {
        token["content"]: token["id"]
        for token in description["added_tokens"]
        if token["special"]
        and len(token["content"]) > 1
        and not _CONTENT_TAG.fullmatch(token["content"])
    }


def unknown_id(description: Description) -> int | None:
    model = description["model"]
    unigram = model["type"] == "Unigram"
    found: int | None = model["unk_id"] if unigram else model["vocab"].get(model["unk_token"])
    return found


def word_continuation(description: Description) -> str:
    """What marks a piece as continuing a word, such as WordPiece's "##"."""
    return description["model"].get("continuing_subword_prefix") or ""


def spellings(description: Description, size: int) -> list[bytes]:
    """[size] The bytes that each id adds to a text. A control token adds none."""
    model = description["model"]
    steps = [*_steps(description["pre_tokenizer"]), *_steps(description["decoder"])]
    byte_level = any(step["type"] == "ByteLevel" for step in steps)
    space = _space_marker(steps)
    prefix, suffix = word_continuation(description), model.get("end_of_word_suffix")

    def spell(piece: str) -> bytes:
        if model.get("byte_fallback") and (byte := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if prefix:
            piece = piece.removeprefix(prefix) if piece.startswith(prefix) else f" {piece}"
        if suffix and piece.endswith(suffix):
            piece = f"{piece.removesuffix(suffix)} "
        if byte_level:
            return piece.translate(_TO_LATIN_1).encode("latin-1", errors="replace")
        return piece.replace(space, " ").encode()

    table = [b""] * size
    for piece, index in _pieces(model):
        table[index] = spell(piece)
    for token in description["added_tokens"]:
        if not table[token["id"]] or byte_level:
            table[token["id"]] = token["content"].replace(space, " ").encode()
    for index in control_tokens(description).values():
        table[index] = b""
    return table


def renamed(description: Description, names: Mapping[str, str]) -> Description:
    """The same tokenizer with some tokens under other names, and adding no tokens of its own.

    The names change in the model too: a Unigram model would find "</s>" in a text by itself.
    """
    model = dict(description["model"])
    if model["type"] == "Unigram":
        model["vocab"] = [(names.get(piece, piece), score) for piece, score in model["vocab"]]
    else:
        model["vocab"] = {names.get(piece, piece): index for piece, index in _pieces(model)}
        model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
    if "merges" in model:
        model["merges"] = [
            (left, right)
            for left, right in model["merges"]
            if left not in names and right not in names and left + right not in names
        ]
    added = [
        token | {"content": names.get(token["content"], token["content"])}
        for token in description["added_tokens"]
    ]
    unused = dict.fromkeys(("post_processor", "truncation", "padding"))
    return description | unused | {"model": model, "added_tokens": added}


def mid_text(description: Description) -> Description:
    """The same tokenizer for text that continues other text: it adds and strips no space."""
    normalizers = [
        step
        for step in _steps(description["normalizer"])
        if step["type"] not in ("Prepend", "Strip")
    ]
    splitters = list(_steps(description["pre_tokenizer"]))
    if {"WhitespaceSplit", "Metaspace"} <= {step["type"] for step in splitters}:
        # This pair drops whitespace and then marks every word. Mark only where whitespace was.
        splitters = [step for step in splitters if step["type"] != "WhitespaceSplit"]
        normalizers.append({"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "})
    no_space: dict[str, Description] = {
        "Metaspace": {"prepend_scheme": "never"},
        "ByteLevel": {"add_prefix_space": False},
    }
    splitters = [step | no_space.get(step["type"], {}) for step in splitters]
    return description | {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
    }


def _pieces(model: Description) -> Iterator[tuple[str, int]]:
    if model["type"] == "Unigram":
        yield from ((piece, index) for index, (piece, _) in enumerate(model["vocab"]))
    else:
        yield from model["vocab"].items()


def _steps(stage: Description | None) -> Iterator[Description]:
    if stage and stage["type"] == "Sequence":
        for key in ("normalizers", "pretokenizers", "decoders"):
            for step in stage.get(key, ()):
                yield from _steps(step)
    elif stage:
        yield stage


def _space_marker(steps: list[Description]) -> str:
    for step in steps:
        if step["type"] == "Metaspace":
            return str(step["replacement"])
        if step["type"] == "Replace" and step["content"] == " " and "String" in step["pattern"]:
            return str(step["pattern"]["String"])
    return " "
