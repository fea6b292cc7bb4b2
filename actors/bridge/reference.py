"""The reference's side: its usual encoding of the text, and how that lines up with the actions."""

import re
import unicodedata
from typing import Self

import numpy as np

from actors.bridge.codec import Codec, Fitted
from actors.bridge.ids import join, predicting
from actors.bridge.sequences import EncodedTurn
from actors.bridge.vocabulary import Vocabulary
from actors.config import TextConfig
from actors.errors import InputError
from actors.types.spans import Spans
from actors.types.transcript import Ints, Tokens, Transcript

_PROBES = {
    "has unknown tokens": "\U0001f99c\u9f98\U00010348",
    "drops case or accents": "Ab\u00e9",
    "drops whitespace": "a  b\n\n\tc ",
}
# One match for each character of `bytes.decode(errors="replace")`: Unicode's maximal subparts.
_CHARACTER = re.compile(
    rb"[^\xc2-\xf4] | [\xc2-\xdf][\x80-\xbf]?"
    rb"| (?:\xe0[\xa0-\xbf] | \xed[\x80-\x9f] | [\xe1-\xec\xee\xef][\x80-\xbf]) [\x80-\xbf]?"
    rb"| (?:\xf0[\x90-\xbf] | \xf4[\x80-\x8f] | [\xf1-\xf3][\x80-\xbf]) [\x80-\xbf]{0,2} | .",
    re.VERBOSE,
)


class ReferenceCodec(Codec):
    """A teacher has one too."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        config: TextConfig,
        policy_fingerprint: str,
        own_prompt: bool = False,
    ) -> None:
        """With `own_prompt`, it never reads the policy's prompt ids."""
        super().__init__(vocabulary, config)
        self._own_prompt = own_prompt
        self._policy: ReferenceCodec | None = None
        """Knows the policy's usual encoding, if odd splits are charged."""
        self._require_causal("it gives no probability to a text")
        if policy_fingerprint != vocabulary.fingerprint:
            self._require_lossless()

    @classmethod
    def load(
        cls, role: str, config: TextConfig, policy_fingerprint: str, policy: TextConfig | None
    ) -> Self:
        """If it is given the `policy`, it charges for that one's odd splits."""
        own_prompt = getattr(config, "writes_own_prompt", False)
        codec = cls(Vocabulary.load(role, config), config, policy_fingerprint, own_prompt)
        if policy and codec.vocabulary.fingerprint != policy_fingerprint:
            codec._policy = cls(Vocabulary.load("policy", policy), policy, policy_fingerprint)
        return codec

    def sequences(self, transcript: Transcript) -> tuple[list[Tokens], Spans]:
        """One read for each of the reference's own tokens of each turn."""
        turns, shared = transcript.turns, transcript.fingerprint == self.vocabulary.fingerprint
        responses, spans = zip(*(self._response(turn, shared) for turn in turns), strict=True)
        budgets = [self.vocabulary.context - len(response) for response in responses]
        if min(budgets) < 1:
            raise self._overflow(transcript.row.name, max(map(len, responses)) + 1)
        prompts = self._shown(turns, budgets, self._chat.terminator)
        encoded = []
        for turn, shown, response, budget in zip(turns, prompts, responses, budgets, strict=True):
            reads, raw = predicting(0, len(response)), b"" if shared else turn.sampled
            encoded.append(
                EncodedTurn(turn.after, shown.ids, response, reads, budget, shown.cut, raw)
            )
        return self._sequences(encoded), Spans.joined(spans)

    def encode(self, transcript: Transcript) -> tuple[Tokens, Spans]:
        """For an episode of one sequence."""
        (tokens,), spans = self.sequences(transcript)
        return tokens, spans

    def _response(self, turn: Transcript, shared: bool) -> tuple[Ints, Spans]:
        if shared:
            return turn.action_ids, Spans.identity(len(turn.action_ids))
        response, ends = self._locate(turn)
        if turn.finish == "eos" and len(turn.ends):
            response = join(response, self._terminator_ids())
        spans = Spans.between(turn.ends, ends, len(response))
        return response, spans.charging(self._policy._odd_actions(turn)) if self._policy else spans

    def _odd_actions(self, turn: Transcript) -> Ints:
        """Those that spell text, and are not in this tokenizer's own encoding of the turn."""
        ids, ends = self._locate(turn)
        size = np.int64(self.vocabulary.size)
        usual = np.isin(turn.ends * size + turn.action_ids, ends * size + ids)
        return np.flatnonzero(~usual & (np.diff(turn.ends, prepend=0) > 0)).astype(np.int32)

    def _fit_sampled_prompt(self, turn: Transcript, budget: int) -> Fitted:
        if self._own_prompt and turn.after is None:
            return self._fit_prompt(turn.prompt, turn.tools, budget)
        return super()._fit_sampled_prompt(turn, budget)

    def _locate(self, transcript: Transcript) -> tuple[Ints, Ints]:
        """The text's ids [tokens], and where in `sampled` each ends, or -1 [tokens]."""
        lead = self._chat.lead(transcript.prompt) if transcript.sampled else ""
        raw = lead.encode() + transcript.sampled
        ids, offsets = self._segmenter.locate(raw.decode(errors="replace"), more=True)
        ends = np.cumsum(self._segmenter.widths[ids], dtype=np.int32)
        if len(ids) and self._segmenter.spell(ids.tolist()) != raw:
            ends = _before_normalising(ends, offsets, raw)
        return ids, np.where(ends > len(lead), ends - len(lead), -1)

    def _require_lossless(self) -> None:
        for loss, probe in _PROBES.items():
            spelled = self._segmenter.spell(self._segmenter.encode_more(probe))
            if unicodedata.normalize("NFC", spelled.decode(errors="replace")) != probe:
                role = self.vocabulary.role
                raise InputError(
                    f"{role}: the tokenizer {loss}, so different responses would get the same "
                    f"probability. Set {role}.model to a model with the policy's tokenizer, or "
                    "with a byte-level or byte-fallback one."
                )


def _before_normalising(ends: Ints, offsets: Ints, raw: bytes) -> Ints:
    """Move token ends from the text as the tokens spell it to `raw`; -1 where there is no place.

    The tokenizer's character offsets place every end that lies between two characters. An end
    inside a character has a place only if the text between its placed neighbours kept its length.
    """
    starts = np.cumsum([0, *map(len, _CHARACTER.findall(raw))])
    between = offsets[1:, 0] >= offsets[:-1, 1]
    placed = np.append(between, True)
    places = np.maximum.accumulate(np.append(starts[offsets[1:, 0][between]], len(raw)))
    drift = np.append(0, places - ends[placed])
    previous = np.cumsum(placed) - placed
    steady = drift[previous] == drift[previous + 1]
    return np.where(placed | steady, ends + drift[previous + 1], -1).astype(np.int32)
