"""Text to ids and ids to bytes, such that no text can ever become a control token.

The segmenter is a copy of a tokenizer whose control tokens have secret names. Text that spells
"</s>" is then ordinary text, and markup asks for the real token by its secret name: it is
"sealed". All else about the tokenizer is unchanged, so the ids are those that it would give.
"""

import json
import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from actors.bridge import description
from actors.types.transcript import Ints


class Segmenter:
    def __init__(self, described: description.Description, size: int) -> None:
        self.controls = description.control_tokens(described)
        self.unknown_id = description.unknown_id(described)
        self.spellings = description.spellings(described, size)
        self.widths = np.fromiter(map(len, self.spellings), np.int32, size)
        """[size] Bytes that each id spells."""

        secret = secrets.randbits(64)
        self._names = {token: f"<{secret}:{index}>" for token, index in self.controls.items()}
        self._sealed = re.compile(rf"<{secret}:\d+>")
        self._tokens = {name: token for token, name in self._names.items()}
        self._longest_name = max(map(len, self._tokens), default=0)
        self._wedge = f"\ufdd0{secret}\ufdd1"
        longest_first = sorted(self.controls, key=len, reverse=True)
        self._spelled = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._openings = tuple({token[:n] for token in self.controls for n in range(1, len(token))})
        self._continuation = description.word_continuation(described)

        private = description.renamed(described, self._names)
        self._whole = Tokenizer.from_str(json.dumps(private))
        self._mid_text_json = json.dumps(description.mid_text(private))

    @cached_property
    def _mid_text(self) -> Any:
        return Tokenizer.from_str(self._mid_text_json)

    def shield(self, text: str) -> str:
        """Break up any control token that `text` spells or begins, so that `seal` passes it by."""
        text = self.break_up(text, self._wedge)
        body = text.rstrip()
        return body + self._wedge + text[len(body) :] if body.endswith(self._openings) else text

    def break_up(self, text: str, wedge: str) -> str:
        """With `wedge` inside each control token that `text` spells."""
        while self._spelled.search(text):
            text = self._spelled.sub(lambda found: found[0][0] + wedge + found[0][1:], text)
        return text

    def shield_key(self, key: str) -> str:
        """For the key of a tool's schema or arguments, of which a template may make a tag."""
        tagged = any(tag in self.controls for tag in (f"<{key}>", f"</{key}>"))
        return key + self._wedge if tagged else self.shield(key)

    def seal(self, markup: str) -> str:
        """Make the control tokens in `markup` real, and restore the shielded text in it."""
        sealed = self._spelled.sub(lambda found: self._names[found[0]], markup)
        # Inside JSON that a template writes in ASCII, the wedge is escaped.
        return sealed.replace(self._wedge, "").replace(ascii(self._wedge)[1:-1], "")

    def unseal(self, sealed: str) -> str:
        """With control tokens under their own names, as a file would hold the text."""
        return self._sealed.sub(lambda found: self._tokens[found[0]], sealed)

    def without_controls(self, sealed: str) -> str:
        """With a space wherever control tokens kept two stretches of text apart."""
        return " ".join(filter(None, self._sealed.split(sealed)))

    def first_control(self, sealed: str) -> str:
        """The first control token in sealed text, or nothing."""
        found = self._sealed.search(sealed)
        return found[0] if found else ""

    def last_control(self, sealed: str) -> str:
        return "".join(self._sealed.findall(sealed)[-1:])

    def final_control(self, sealed: str) -> str:
        """The control token that sealed text ends with, or nothing."""
        last = self.last_control(sealed[-self._longest_name :])
        return last if sealed.endswith(last) else ""

    def control_at(self, sealed: str, offset: int) -> tuple[int, int]:
        """The edges of the control token that `offset` lies inside, or else `offset` twice."""
        reach = self._longest_name
        near = self._sealed.finditer(sealed, max(offset - reach, 0), offset + reach)
        return next((m.span() for m in near if m.start() < offset < m.end()), (offset, offset))

    def encode(self, text: str) -> Ints:
        """The ids of a text from its start."""
        return _ids(self._whole, text)

    def encode_more(self, text: str) -> Ints:
        """The ids of a text that follows other text, with no space put between them."""
        if not (self._continuation and text[:1].isalnum()):
            return _ids(self._mid_text, text)
        normal = self._mid_text.normalizer.normalize_str(text)
        words = [word for word, _ in self._mid_text.pre_tokenizer.pre_tokenize_str(normal)]
        words[:1] = [self._continuation + word for word in words[:1]]
        pieces = (piece for word in words for piece in self._mid_text.model.tokenize(word))
        return np.array([piece.id for piece in pieces], np.int32)

    def encode_after(self, before: str, text: str) -> Ints:
        """The ids of sealed text that is appended to `before`, whose own ids stay as they are."""
        # A tokenizer may add a space after a control token, or take one away.
        if control := self.final_control(before):
            return self.encode(control + text)[1:]
        start = found.start() if (found := self._sealed.search(text)) else len(text)
        return np.concatenate([self.encode_more(text[:start]), self.encode(text[start:])])

    def locate(self, text: str, *, more: bool = False) -> tuple[Ints, Ints]:
        """Ids [tokens], and the start and end of each in characters of `text` [tokens, 2]."""
        encoding = (self._mid_text if more else self._whole).encode(_valid(text))
        offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2)
        return np.array(encoding.ids, np.int32), offsets

    def spell(self, ids: Iterable[int]) -> bytes:
        return b"".join(map(self.spellings.__getitem__, ids))

    def transcribe(self, ids: Iterable[int]) -> bytes:
        """Like `spell`, and with control tokens, sealed."""
        return b"".join(self._control_bytes.get(index) or self.spellings[index] for index in ids)

    @cached_property
    def _control_bytes(self) -> dict[int, bytes]:
        return {self.controls[token]: name.encode() for token, name in self._names.items()}


def _ids(tokenizer: Any, text: str) -> Ints:
    # Only the batch call can skip working out offsets.
    return np.array(tokenizer.encode_batch_fast([_valid(text)])[0].ids, np.int32)


def _valid(text: str) -> str:
    """JSON can hold half a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()
