"""What all codecs share: encoding a prompt within a budget, and counting what a crossing cost."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from actors.bridge.chat import Chat
from actors.bridge.continuation import OBSERVATION, Continuation, probes
from actors.bridge.cutting import shorten
from actors.bridge.ids import drop_oldest, join
from actors.bridge.messages import is_prefilled
from actors.bridge.sequences import EncodedTurn, lay_out
from actors.bridge.template import QUESTION
from actors.bridge.vocabulary import NO_LIMIT, Vocabulary
from actors.config import TextConfig
from actors.errors import InputError, ParleyError
from actors.types.transcript import Ints, Message, Prompt, Tokens, Tools, Transcript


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
        self._continuation = Continuation(self._chat, self._segmenter)
        # As in transformers, a decoder's template writes all of its special tokens itself.
        framed = not (self._chat.templated and vocabulary.causal)
        self._before, self._after = vocabulary.frame if framed else ([], [])

    def check(self, prompt: Prompt, tools: Tools = ()) -> None:
        """Raise InputError if this role's template cannot write `prompt` and an answer to it."""
        arranged = self._chat.arrange(prompt)
        self._chat.opening(arranged, tools)
        self._chat.require_whole(arranged[:-1] if is_prefilled(arranged) else arranged, tools)
        self._response_ids(prompt, "answer")

    def check_episode(self, tools: Tools = ()) -> None:
        """Raise InputError if the template cannot write a second turn, or these tools' results."""
        self.check([QUESTION], tools)
        for kind, (turn, observed) in probes(tools).items():
            if not self._writes(turn, observed, tools):
                raise self._chat.omission(kind)

    def _writes(self, turn: Message, observed: Message, tools: Tools) -> bool:
        return OBSERVATION in self._continuation.after(turn, [observed], tools)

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

    def _fit_sampled_prompt(self, turn: Transcript, budget: int) -> Fitted:
        """For a role with the policy's vocabulary: the policy's own ids, where they fit."""
        if len(turn.prompt_ids) <= budget or turn.after is not None:
            return Fitted(turn.prompt_ids, False, turn.prompt)
        return self._fit_prompt(turn.prompt, turn.tools, budget)._replace(cut=True)

    def _shown(self, turns: Sequence[Transcript], budgets: Sequence[int], end: str) -> list[Fitted]:
        """What this role reads before each turn. Its `end` follows a turn that ended by itself."""
        shown, tools = [], list[Tools]()
        for turn, budget in zip(turns, budgets, strict=True):
            tools.append(turn.tools if turn.after is None else tools[turn.after])
            if turn.fingerprint == self.vocabulary.fingerprint:
                shown.append(self._fit_sampled_prompt(turn, budget))
            elif turn.after is None:
                shown.append(self._fit_prompt(turn.prompt, tools[-1], budget))
            else:
                previous = turns[turn.after]
                ending = end if previous.finish == "eos" else previous.tail.decode(errors="replace")
                ids = self._appended_ids(previous.message, ending, turn.observed, tools[-1])
                shown.append(Fitted(ids, False, turn.prompt))
        return shown

    def _appended_ids(
        self, previous: Message, ending: str, observed: list[Message], tools: Tools
    ) -> Ints:
        """From the end of a turn to the start of the next. `ending` is how it stopped, sealed."""
        between = self._continuation.between(previous, observed, tools)
        return self._segmenter.encode_after(ending, self._continuation.unwritten(between, ending))

    def _response_ids(self, prompt: Prompt, text: str) -> Ints:
        """This role's usual encoding of a response, without a terminator."""
        return self._segmenter.encode_more(text and self._chat.lead(prompt) + text)

    def _terminator_ids(self) -> Ints:
        return self._segmenter.encode_more(self._chat.terminator)

    def _tokens(self, prompt: Fitted, response: Ints, reads: ArrayLike, raw: bytes = b"") -> Tokens:
        """`raw` is the response's bytes, if they were decoded on the way."""
        ids = join(prompt.ids, response)
        counts = self._counts(ids, prompt.cut, len(response), [raw])
        return Tokens(ids, len(prompt.ids), np.asarray(reads, np.int32), counts)

    def _sequences(self, turns: Sequence[EncodedTurn], longest: int = NO_LIMIT) -> list[Tokens]:
        sequences = []
        for draft in lay_out(turns):
            ids, stretches = join(*draft.parts)[:longest], draft.stretches
            reads = join(*(turns[each.turn].reads + each.start for each in stretches))
            written = sum(min(each.stop, longest) - each.start for each in stretches)
            raws = [turns[each.turn].raw for each in stretches]
            counts = self._counts(ids, draft.cut, written, raws)
            sequences.append(Tokens(ids, draft.prompt_length, reads, counts, stretches=stretches))
        return sequences

    def _counts(self, ids: Ints, cut: bool, written: int, raws: list[bytes]) -> dict[str, float]:
        unknown = self._segmenter.unknown_id
        return {
            "cut": int(cut),
            "unknown": 0 if unknown is None else int(np.count_nonzero(ids == unknown)),
            "response_tokens": written,
            "invalid_bytes": sum(len(r) - len(r.decode(errors="ignore").encode()) for r in raws),
        }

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
