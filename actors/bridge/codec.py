"""What all codecs share: encoding a prompt within a budget, and counting what a crossing cost."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from actors.bridge.chat import Chat
from actors.bridge.cutting import shorten
from actors.bridge.messages import is_prefilled
from actors.bridge.vocabulary import Vocabulary
from actors.config import TextConfig
from actors.errors import InputError, ParleyError
from actors.types.transcript import Ints, Prompt, Tokens, Tools, Transcript


class ContextOverflow(ParleyError):
    """A response and its terminator do not fit a role's context, however the prompt is cut."""


class Fitted(NamedTuple):
    """A prompt within its budget."""

    ids: Ints
    cut: bool
    kept: Prompt


class Codec:
    def __init__(self, vocabulary: Vocabulary, config: TextConfig) -> None:
        self.vocabulary = vocabulary
        self._segmenter = vocabulary.segmenter
        self._chat = Chat(vocabulary, config)
        # As in transformers, a decoder's template writes all of its special tokens itself.
        framed = not (self._chat.templated and vocabulary.causal)
        self._before, self._after = vocabulary.frame if framed else ([], [])

    def check(self, prompt: Prompt, tools: Tools = ()) -> None:
        """Raise InputError if this role's template cannot write `prompt` and an answer to it."""
        arranged = self._chat.arrange(prompt)
        self._chat.opening(arranged, tools)
        self._chat.require_whole(arranged[:-1] if is_prefilled(arranged) else arranged, tools)
        self._response_ids(prompt, "answer")

    def prompt_length(self, prompt: Prompt, tools: Tools = ()) -> int:
        """Tokens in the prompt, uncut."""
        return len(self._opening_ids(self._chat.arrange(prompt), tools))

    def _with_start(self, ids: Ints) -> Ints:
        return ids if ids[: len(self._before)].tolist() == self._before else join(self._before, ids)

    def _opening_ids(self, arranged: Prompt, tools: Tools) -> Ints:
        return self._prompt_ids(self._chat.opening(arranged, tools))

    def _prompt_ids(self, sealed: str) -> Ints:
        ids = self._with_start(self._segmenter.encode(sealed))
        if len(ids):
            return ids
        # The first action needs a position to be predicted from.
        tokenizer = self.vocabulary.tokenizer
        starts = (tokenizer.bos_token_id, *self.vocabulary.end_ids, 0)
        return join([next(index for index in starts if index is not None)])

    def _fit_prompt(self, prompt: Prompt, tools: Tools, budget: int) -> Fitted:
        """The prompt in at most `budget` tokens, and never in none."""
        budget = max(budget, 1)
        kept = self._chat.arrange(prompt)
        ids = self._opening_ids(kept, tools)
        if len(ids) <= budget:
            return Fitted(ids, False, kept)
        if not isinstance(kept, str):
            kept = shorten(kept, lambda turns: len(self._opening_ids(turns, tools)) <= budget)
            ids = self._opening_ids(kept, tools)
        return Fitted(drop_oldest(ids, budget, keep=len(self._before)), True, kept)

    def _fit_sampled_prompt(self, transcript: Transcript, budget: int) -> Fitted:
        """For a role with the policy's vocabulary: the policy's own ids, where they fit."""
        if len(transcript.prompt_ids) <= budget:
            return Fitted(transcript.prompt_ids, False, transcript.row.prompt)
        row = transcript.row
        return self._fit_prompt(row.prompt, row.tools, budget)._replace(cut=True)

    def _response_ids(self, prompt: Prompt, text: str) -> Ints:
        """This role's usual encoding of a response, without a terminator."""
        return self._segmenter.encode_more(text and self._chat.lead(prompt) + text)

    def _terminator_ids(self) -> Ints:
        return self._segmenter.encode_more(self._chat.terminator)

    def _tokens(self, prompt: Fitted, response: Ints, reads: ArrayLike, raw: bytes = b"") -> Tokens:
        """`raw` is the response's bytes, if they were decoded on the way."""
        ids = join(prompt.ids, response)
        unknown = self._segmenter.unknown_id
        counts = {
            "cut": int(prompt.cut),
            "unknown": 0 if unknown is None else int(np.count_nonzero(ids == unknown)),
            "response_tokens": len(response),
            "invalid_bytes": len(raw) - len(raw.decode(errors="ignore").encode()),
        }
        return Tokens(ids, len(prompt.ids), np.asarray(reads, np.int32), counts)

    def _require_causal(self, reason: str) -> None:
        if not self.vocabulary.causal:
            role = self.vocabulary.role
            raise InputError(
                f"{role}: the model is a bidirectional encoder, so {reason}. "
                f"Set {role}.model to a causal model."
            )

    def _overflow(self, name: str, needed: int) -> ContextOverflow:
        role = self.vocabulary.role
        return ContextOverflow(
            f"{role}: the response to {name} needs a context of {needed} tokens, "
            f"and the limit is {self.vocabulary.context}"
        )


def join(*parts: ArrayLike) -> Ints:
    return np.concatenate([np.asarray(part, np.int32) for part in parts])


def common_length(first: Ints, second: Ints) -> int:
    """How many leading ids two sequences share."""
    length = min(len(first), len(second))
    return int(np.argmax(np.append(first[:length] != second[:length], True)))


def drop_oldest(ids: Ints, budget: int, keep: int) -> Ints:
    """At most `budget` ids: the first `keep`, if that leaves room, and then the latest."""
    if len(ids) <= budget:
        return ids
    keep = min(keep, budget - 1)
    return join(ids[:keep], ids[len(ids) - budget + keep :])


def predicting(prompt: Fitted, count: int) -> Ints:
    """[count] The positions whose next tokens are the first `count` after the prompt."""
    return np.arange(len(prompt.ids) - 1, len(prompt.ids) - 1 + count, dtype=np.int32)
