"""The critic's side: one value for each action, from nothing but what came before that action."""

import codecs

import numpy as np

from actors.bridge.codec import Codec
from actors.bridge.ids import predicting
from actors.bridge.sequences import EncodedTurn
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
        """Tokens before a turn. Were it to depend on the response, so would every value."""
        context = self.vocabulary.context
        if policy_fingerprint == self.vocabulary.fingerprint and self._max_new_tokens < context:
            return context - self._max_new_tokens
        return max(context - _INFLATION * self._max_new_tokens, context // 4, 1)

    def sequences(self, transcript: Transcript) -> list[Tokens]:
        """One read for each action, at the last position before that action's text."""
        turns, budget = transcript.turns, self.prompt_budget(transcript.fingerprint)
        encoded = []
        for turn, shown in zip(turns, self._shown(turns, [budget] * len(turns), ""), strict=True):
            if turn.fingerprint == self.vocabulary.fingerprint:
                response, reads, raw = turn.action_ids, predicting(0, len(turn.action_ids)), b""
            else:
                response, starts = self._encode_actions(turn)
                reads, raw = starts - 1, turn.sampled
            encoded.append(
                EncodedTurn(turn.after, shown.ids, response, reads, budget, shown.cut, raw)
            )
        # Nothing reads the last action, so it is no loss if that does not fit.
        sequences = self._sequences(encoded, longest=self.vocabulary.context)
        needed = max(int(tokens.reads.max(initial=0)) + 1 for tokens in sequences)
        if needed > self.vocabulary.context:
            raise self._overflow(transcript.row.name, needed)
        return sequences

    def encode(self, transcript: Transcript) -> Tokens:
        """For an episode of one sequence."""
        (tokens,) = self.sequences(transcript)
        return tokens

    def _encode_actions(self, transcript: Transcript) -> tuple[Ints, Ints]:
        """The response's ids [tokens], and how many of them precede each action [actions].

        Each action is encoded alone: in the whole text, later characters decide how earlier ones
        are split. Part of a character waits for the action that completes it.
        """
        if len(self._known) > _REMEMBERED:
            self._known.clear()
        sampled, decoded = transcript.sampled, 0
        lead = self._chat.lead(transcript.prompt)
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
