"""Supervised fine-tuning: the policy's own prompt, and a loss on what the assistant says."""

import numpy as np

from actors.bridge.codec import Codec, Fitted, join, predicting
from actors.bridge.transcript import Ints, Prompt, Tokens
from actors.bridge.vocabulary import Vocabulary
from actors.config import TextConfig


class SupervisedCodec(Codec):
    def __init__(self, vocabulary: Vocabulary, config: TextConfig) -> None:
        super().__init__(vocabulary, config)
        self._require_causal("it cannot learn to write text")

    def encode(self, prompt: Prompt, response: str) -> Tokens:
        """Reads are the positions whose next token is part of an assistant turn, or ends one."""
        if self._chat.prefill and response.startswith(self._chat.prefill):
            response = response.removeprefix(self._chat.prefill).lstrip()
        answer = join(self._response_ids(prompt, response), self._terminator_ids())
        budget = self.vocabulary.context - len(answer)
        if budget < 1:
            raise self._overflow("the prompt", len(answer) + 1)
        fitted = self._fit_prompt(prompt, budget)
        reads = join(self._earlier_answers(fitted), predicting(fitted, len(answer)))
        return self._tokens(fitted, answer, reads)

    def _earlier_answers(self, prompt: Fitted) -> Ints:
        places = self._chat.answers(prompt.kept)
        if not places:
            return join([])
        _, offsets = self._segmenter.locate(self._chat.opening(prompt.kept))
        spoken = np.zeros(len(offsets), bool)
        for start, stop in places:
            spoken |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
        # Tokens are added and cut only at the front, so count from the back.
        reads = np.flatnonzero(spoken) + len(prompt.ids) - len(spoken) - 1
        return join(reads[reads >= 0])
