"""A cross-encoder's side: the prompt and the response as the two texts of a pair."""

from dataclasses import replace
from itertools import groupby

import numpy as np

from actors.bridge.codec import Fitted
from actors.bridge.ids import join
from actors.bridge.messages import as_text, history, whole_turn
from actors.bridge.scorer import ScorerCodec
from actors.bridge.vocabulary import Vocabulary
from actors.config import TextConfig
from actors.types.transcript import Ints, Prompt, Tokens, Tools, Transcript


class PairCodec(ScorerCodec):
    """The tokenizer frames the two texts. No chat template has a part in it."""

    def __init__(self, vocabulary: Vocabulary, config: TextConfig) -> None:
        super().__init__(vocabulary, config)
        example = vocabulary.tokenizer("a", "a")
        self._typed = "token_type_ids" in example
        (encoding,) = example.encodings
        places = zip(encoding.sequence_ids, encoding.type_ids, encoding.ids, strict=True)
        self._frame = [
            (text, token_type, [index for *_, index in run])
            for (text, token_type), run in groupby(places, lambda place: place[:2])
        ]
        """Runs of tokens: the text (0 or 1) or None for the tokenizer's own, type and ids."""

    def check(self, prompt: Prompt, tools: Tools = ()) -> None:
        """Any prompt can be written as plain text."""

    def check_episode(self, tools: Tools = ()) -> None:
        """So can any conversation."""

    def prompt_length(self, prompt: Prompt, tools: Tools = ()) -> int:
        return len(self._text_ids(self._chat.arrange(prompt)))

    def encode(self, transcript: Transcript) -> Tokens:
        """One read, at the end. The first text is all before the last turn. Only that is cut."""
        prompt, reply = whole_turn(self._chat.arrange(history(transcript)), transcript.message)
        first, second = self._text_ids(prompt), self._text_ids([reply])
        needed = len(second) + sum(len(ids) for text, _, ids in self._frame if text is None)
        if needed > self.vocabulary.context:
            raise self._overflow(transcript.row.name, needed)
        excess = max(len(first) + needed - self.vocabulary.context, 0)
        texts = (first[excess:], second)
        runs = [ids if text is None else texts[text] for text, _, ids in self._frame]
        at = [text for text, _, _ in self._frame].index(1)
        opening, rest = join(*runs[:at]), join(*runs[at:])
        last = len(opening) + len(rest) - 1
        tokens = self._tokens(
            Fitted(opening, excess > 0, prompt), rest, [last], transcript.response
        )
        types = np.repeat([kind for _, kind, _ in self._frame], [len(run) for run in runs])
        return replace(tokens, token_types=join(types) if self._typed else None)

    def _text_ids(self, turns: Prompt) -> Ints:
        text = turns if isinstance(turns, str) else "\n\n".join(map(as_text, turns))
        return self._segmenter.encode(text)
