"""The critic's side: one value for each action, from nothing but what came before that action."""

import codecs

import numpy as np

from actors.bridge.codec import Codec, predicting
from actors.bridge.vocabulary import Vocabulary
from actors.config import TextConfig
from actors.types.transcript import Ints, Tokens, Transcript

_INFLATION = 2
"""Tokens that a foreign critic sets aside for each action."""
_REMEMBERED = 2**18
"""Texts of actions whose ids are kept: about the largest vocabulary in use."""


class CriticCodec(Codec):
    def __init__(self, vocabulary: Vocabulary, config: TextConfig, max_new_tokens: int) -> None:
        super().__init__(vocabulary, config)
        self._require_causal("each value would see the actions that follow it")
        self._max_new_tokens = max_new_tokens
        self._known: dict[str, list[int]] = {}

    def prompt_budget(self, policy_fingerprint: str) -> int:
        """Tokens for the prompt. Were it to depend on the response, so would every value."""
        context = self.vocabulary.context
        if policy_fingerprint == self.vocabulary.fingerprint and self._max_new_tokens < context:
            return context - self._max_new_tokens
        return max(context - _INFLATION * self._max_new_tokens, context // 4, 1)

    def encode(self, transcript: Transcript) -> Tokens:
        """One read for each action, at the last position before that action's text."""
        budget = self.prompt_budget(transcript.fingerprint)
        if transcript.fingerprint == self.vocabulary.fingerprint:
            prompt = self._fit_sampled_prompt(transcript, budget)
            response, raw = transcript.action_ids, b""
            reads = predicting(prompt, len(response))
        else:
            row = transcript.row
            prompt, raw = self._fit_prompt(row.prompt, row.tools, budget), transcript.sampled
            response, starts = self._encode_actions(transcript)
            reads = starts + len(prompt.ids) - 1
        if len(reads) and reads[-1] >= self.vocabulary.context:
            raise self._overflow(transcript.row.name, int(reads[-1]) + 1)
        # Nothing reads the last action, so it is no loss if that does not fit.
        return self._tokens(
            prompt, response[: self.vocabulary.context - len(prompt.ids)], reads, raw
        )

    def _encode_actions(self, transcript: Transcript) -> tuple[Ints, Ints]:
        """The response's ids [tokens], and how many of them precede each action [actions].

        Each action is encoded alone: in the whole text, later characters decide how earlier ones
        are split. Part of a character waits for the action that completes it.
        """
        if len(self._known) > _REMEMBERED:
            self._known.clear()
        sampled, decoded = transcript.sampled, 0
        lead = self._chat.lead(transcript.row.prompt)
        ids: list[int] = []
        starts = []
        for end in transcript.ends.tolist():
            starts.append(len(ids))
            text, used = codecs.utf_8_decode(sampled[decoded:end], "replace", False)
            decoded += used
            if text:
                text, lead = lead + text, ""
                if text not in self._known:
                    self._known[text] = self._segmenter.encode_more(text).tolist()
                ids += self._known[text]
        return np.array(ids, np.int32), np.array(starts, np.int32)
