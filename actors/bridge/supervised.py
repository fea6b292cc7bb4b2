"""Supervised fine-tuning: the policy's own prompt, and a loss on what the assistant says."""

import os.path
from collections.abc import Iterator

import numpy as np

from actors.bridge.codec import Codec, Fitted
from actors.bridge.cutting import shorten
from actors.bridge.ids import common_length, drop_oldest, join, predicting
from actors.bridge.messages import as_message, as_text, is_prefilled, whole_turn
from actors.bridge.template import QUESTION, STAND_IN
from actors.bridge.vocabulary import Vocabulary
from actors.config import TextConfig
from actors.types.transcript import Ints, Message, Prompt, Reply, Tokens, Tools


class SupervisedCodec(Codec):
    def __init__(self, vocabulary: Vocabulary, config: TextConfig) -> None:
        super().__init__(vocabulary, config)
        self._require_causal("it cannot learn to write text")

    def encode(self, prompt: Prompt, response: Reply, tools: Tools = ()) -> Tokens:
        """Reads are the positions whose next token is part of an assistant turn, or ends one."""
        kept, reply = self._chat.arrange(prompt), as_message(response)
        before, turn = whole_turn(kept, reply)
        self._chat.require_whole(before, tools)
        self._chat.require_whole([QUESTION, turn], ())

        context = self.vocabulary.context
        shown, answer = self._split(kept, reply, tools)
        if len(answer) >= context:
            raise self._overflow("the prompt", len(answer) + 1)
        cut = len(shown) + len(answer) > context
        if cut and not isinstance(kept, str):
            kept = shorten(kept, lambda t: sum(map(len, self._split(t, reply, tools))) <= context)
            shown, answer = self._split(kept, reply, tools)
        fitted = Fitted(drop_oldest(shown, context - len(answer), len(self._before)), cut, kept)
        earlier = self._earlier_answers(kept, tools, len(shown)) - (len(shown) - len(fitted.ids))
        reads = join(earlier[earlier > 0] - 1, predicting(len(fitted.ids), len(answer)))
        return self._tokens(fitted, answer, reads)

    def _split(self, arranged: Prompt, reply: Message, tools: Tools) -> tuple[Ints, Ints]:
        """The template's own rendering, as the ids that are shown and those that are learnt."""
        opening = self._chat.opening(arranged, tools)
        shown = self._prompt_ids(opening)
        if not self._chat.templated and not is_prefilled(arranged):
            return shown, join(self._response_ids(arranged, as_text(reply)), self._terminator_ids())
        text = self._chat.spoken(arranged, reply, tools)
        ids = self._prompt_ids(text)
        split = max(common_length(shown, ids), 1)
        rest = text[len(opening) :]
        if split < len(shown) and text.startswith(opening) and not rest[:1].isspace():
            # The answer's first word merged with the prompt's end, which in sampling it cannot.
            return shown, self._segmenter.encode_more(rest)
        return ids[:split], ids[split:]

    def _earlier_answers(self, arranged: Prompt, tools: Tools, shown: int) -> Ints:
        """The positions of the assistant's earlier tokens, among the first `shown`."""
        if isinstance(arranged, str) or all(turn["role"] != "assistant" for turn in arranged[:-1]):
            return join([])
        text = self._chat.opening(arranged, tools)
        ids, offsets = self._segmenter.locate(text)
        spoken = np.zeros(len(ids), bool)
        for start, stop in self._places(arranged, tools, text):
            spoken |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
        positions = np.flatnonzero(spoken) + len(self._with_start(ids)) - len(ids)
        return join(positions[positions < shown])

    def _places(self, turns: list[Message], tools: Tools, text: str) -> Iterator[tuple[int, int]]:
        """The stretches of `text` in which an earlier turn stands as the model would write it.

        A mark shows one place in the turn, both in `text` and in the turn written alone. The
        stretch is as much as the two have in common on either side of it.
        """
        agreement = self._chat.template.agreement
        for index, turn in enumerate(turns[:-1]):
            if turn["role"] != "assistant":
                continue
            written = turn.copy()
            if turn.get("reasoning_content", "").strip() not in text:
                del written["reasoning_content"]
            alone = self._alone(written)
            for marked, marked_alone in zip(_marked(turn), _marked(written), strict=True):
                changed = self._chat.opening([*turns[:index], marked, *turns[index + 1 :]], tools)
                if changed == text:
                    continue
                at, own = agreement(text, changed), agreement(alone, self._alone(marked_alone))
                before = _common_end(text[max(at - own, 0) : at], alone[:own])
                start = at - len(before if len(before) == own else before.lstrip())
                stop = at + agreement(text[at : at + len(alone)], alone[own:])
                # An earlier turn may end in another token than the last one does.
                end = self._segmenter.first_control(text[stop:])
                ends = end == self._chat.end_of_turn or self._chat.ends_text(end)
                if ends and text.startswith(end, stop) and not text.endswith(end, 0, stop):
                    stop += len(end)
                yield self._segmenter.control_at(text, start)[1], stop

    def _alone(self, turn: Message) -> str:
        text = self._chat.spoken([QUESTION], turn)
        return text[self._chat.template.agreement(text, self._chat.opening([QUESTION])) :]


def _marked(turn: Message) -> Iterator[Message]:
    """The turn with a mark after its text, and with one after the name of each of its calls."""
    calls = turn.get("tool_calls", [])
    if (body := turn["content"].rstrip()) or not calls:
        yield turn | {"content": body + STAND_IN + turn["content"][len(body) :]}
    for index, call in enumerate(calls):
        function = call["function"] | {"name": call["function"]["name"] + STAND_IN}
        marked = [*calls[:index], call | {"function": function}, *calls[index + 1 :]]
        yield turn | {"tool_calls": marked}


def _common_end(first: str, second: str) -> str:
    return os.path.commonprefix([first[::-1], second[::-1]])[::-1]  # noqa: RUF071 - by character
