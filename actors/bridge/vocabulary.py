"""A role's tokenizer and the limits of its model, read without loading weights."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from actors.bridge import description
from actors.bridge.segmenter import Segmenter
from actors.config import TextConfig
from actors.errors import InputError
from actors.hub import files

NO_LIMIT = 2**31 - 1
"""The context of a model that has no limit."""


@dataclass(frozen=True, eq=False)
class Vocabulary:
    role: str
    tokenizer: Any
    """The transformers tokenizer, with the role's `template` applied."""
    size: int
    """The tokenizer's highest id, plus one."""
    rows: int
    """Rows of the model's embedding. Those from `size` on are spare."""
    fingerprint: str
    """Equal for two roles only if every text gets the same ids from both."""
    context: int
    """The longest sequence that the role takes, in tokens."""
    causal: bool
    end_ids: tuple[int, ...]
    """The ids that the tokenizer and the model's configs name as ending a text."""

    @classmethod
    def load(cls, role: str, config: TextConfig, add_tokens: Sequence[str] = ()) -> Self:
        from actors.hub.source import ModelSource

        source = ModelSource.resolve(role, config)
        model = source.config.get_text_config()
        tokenizer = _load_tokenizer(role, config, source)
        if (size := _size(tokenizer)) > model.vocab_size:
            raise InputError(
                f"{role}: the tokenizer of {config.model} has {size} tokens, but its model has "
                f"only {model.vocab_size} embedding rows. Use the tokenizer that the model was "
                "trained with, or a checkpoint that was saved after its embedding grew."
            )
        if add_tokens:
            tokenizer.add_tokens(list(add_tokens))
            size = _size(tokenizer)
        if config.template is not None:
            tokenizer.chat_template = _read_template(role, config.template)
        return cls(
            role=role,
            tokenizer=tokenizer,
            size=size,
            rows=max(model.vocab_size, size),
            fingerprint=description.fingerprint(_describe(tokenizer)),
            context=_context(role, config, model, tokenizer, source.causal),
            causal=source.causal,
            end_ids=tuple(i for i in _end_ids(role, source, tokenizer) if 0 <= i < size),
        )

    @cached_property
    def segmenter(self) -> Segmenter:
        return Segmenter(_describe(self.tokenizer), self.size)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer itself puts before and after a text."""
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        ids, added = probe["input_ids"], probe["special_tokens_mask"]
        return ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]


def _load_tokenizer(role: str, config: TextConfig, source: Any) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            source.tokenizer,
            revision=source.tokenizer_revision,
            config=source.config,
            trust_remote_code=config.trust_remote_code,
        )
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"{role}: cannot load the tokenizer of {config.model}: {error}") from error
    # Where the files are missing, transformers makes up a tokenizer of special tokens alone.
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.tokenize("a"):
        raise InputError(
            f"{role}: {config.model} has no tokenizer that the `tokenizers` library can run. "
            "Save a tokenizer.json beside the model."
        )
    # A multimodal model may keep its template with its processor alone.
    if not tokenizer.chat_template and (
        path := files.find(source.tokenizer, "chat_template.json", source.tokenizer_revision)
    ):
        tokenizer.chat_template = files.read_json(path).get("chat_template")
    return tokenizer


def _describe(tokenizer: Any) -> description.Description:
    described: description.Description = json.loads(tokenizer.backend_tokenizer.to_str())
    return described


def _size(tokenizer: Any) -> int:
    return int(max(tokenizer.get_vocab().values())) + 1


def _read_template(role: str, template: str) -> str | None:
    if not template or "{{" in template or "{%" in template:
        return template or None
    try:
        return Path(template).read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise InputError(
            f"{role}.template: {template!r} is neither Jinja nor a file that can be read "
            f"({error}). Give the template's text, or the path of a file that holds it."
        ) from error


def _context(role: str, config: TextConfig, model: Any, tokenizer: Any, causal: bool) -> int:
    stated = (getattr(model, key, None) for key in ("max_position_embeddings", "max_seq_len"))
    limit: int = next((value for value in stated if value and value > 0), NO_LIMIT)
    if not causal:
        # Some encoders number positions from just after the pad id, and their table is a round
        # number plus that offset: 514 rows for 512 tokens. No config key records it.
        offset = (getattr(model, "pad_token_id", None) or 0) + 1
        limit -= offset if limit % 8 == offset else 0
    if config.max_length is None:
        return limit if causal else min(limit, int(tokenizer.model_max_length))
    if config.max_length > limit and not getattr(model, "rope_parameters", None):
        raise InputError(
            f"{role}.max_length: {config.max_length} is more than the {limit} positions that "
            f"{config.model} has. Lower it, or leave it out."
        )
    return config.max_length


def _end_ids(role: str, source: Any, tokenizer: Any) -> list[int]:
    from transformers import GenerationConfig

    try:
        generation = GenerationConfig.from_pretrained(source.base, revision=source.revision)
    except OSError:
        generation = source.config.get_text_config()
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{role}: correct generation_config.json of {source.base}: {error}"
        ) from None
    named = getattr(generation, "eos_token_id", None)
    ids = [tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])]
    return [index for index in dict.fromkeys(ids) if index is not None]
