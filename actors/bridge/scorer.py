"""A reward model's side: the conversation exactly as that model would be given it alone."""

import numpy as np

from actors.bridge.codec import Codec, Fitted, drop_oldest, join
from actors.bridge.cutting import shorten
from actors.bridge.transcript import Ints, Prompt, Tokens, Transcript


class ScorerCodec(Codec):
    def check(self, prompt: Prompt) -> None:
        super().check(prompt)
        self._chat.exchange(self._chat.arrange(prompt), "answer")

    def encode(self, transcript: Transcript) -> Tokens:
        """One read, at the last position. Only the prompt is ever cut."""
        context, text = self.vocabulary.context, transcript.text
        kept = self._chat.arrange(transcript.row.prompt)
        ids = self._exchange_ids(kept, text)
        cut = len(ids) > context
        if cut and not isinstance(kept, str):
            kept = shorten(kept, lambda turns: len(self._exchange_ids(turns, text)) <= context)
            ids = self._exchange_ids(kept, text)
        # The last token of the prompt may have merged with the start of the response.
        split = _common_length(ids[:-1], self._opening_ids(kept))
        if (excess := len(ids) - context) > 0:
            needed = len(self._exchange_ids("", text) if isinstance(kept, str) else ids)
            if needed > context:
                raise self._overflow(transcript.row.name, needed)
            ids, split = drop_oldest(ids, context, keep=len(self._before)), max(split - excess, 0)
        prompt = Fitted(ids[:split], cut, kept)
        return self._tokens(prompt, ids[split:], [len(ids) - 1], transcript.response)

    def _exchange_ids(self, arranged: Prompt, response: str) -> Ints:
        ids = self._segmenter.encode(self._chat.exchange(arranged, response))
        # The template or the terminator may have written what the tokenizer would add.
        if ids[len(ids) - len(self._after) :].tolist() != self._after:
            ids = join(ids, self._after)
        ids = self._with_start(ids)
        return ids if len(ids) else self._opening_ids(arranged)


def _common_length(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    return int(np.argmax(np.append(first[:length] != second[:length], True)))
