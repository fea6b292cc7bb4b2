"""The policy's side: prompts to ids, and sampled ids to a Transcript."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from actors.bridge.codec import Codec, Fitted
from actors.bridge.ids import join, predicting
from actors.bridge.messages import as_reply
from actors.bridge.sequences import EncodedTurn
from actors.bridge.template import QUESTION
from actors.bridge.vocabulary import NO_LIMIT, Vocabulary
from actors.config import RolloutConfig, TextConfig
from actors.errors import RunError
from actors.types.context import Context
from actors.types.episode import Ask
from actors.types.transcript import (
    Cue,
    Finish,
    Ints,
    Message,
    Prompt,
    Row,
    Tokens,
    Tools,
    Transcript,
)

_ENDING = 32
"""Actions at the end of a turn, among which it may have begun the markup that follows it."""


class PolicyCodec(Codec):
    def __init__(self, vocabulary: Vocabulary, config: TextConfig, rollout: RolloutConfig) -> None:
        super().__init__(vocabulary, config)
        self._require_causal("it cannot write text")
        self._max_new_tokens = rollout.max_new_tokens
        # A control token spells no text, so a stop string that names one has to stop by id.
        controls = self._segmenter.controls
        ids = [controls[stop] for stop in rollout.stop if stop in controls]
        strings = [stop for stop in rollout.stop if stop and stop not in controls]
        if not rollout.ignore_eos:
            terminator = self._chat.terminator
            control = self._segmenter.first_control(terminator)
            ending = self._segmenter.encode_more(control or terminator).tolist()
            ids += vocabulary.end_ids
            ids += self._segmenter.encode_more(self._chat.end_of_turn).tolist()
            ids += ending if len(ending) == 1 else []
            strings += [terminator] if terminator and not control else []
        self.stop_ids: list[int] = sorted(set(ids))
        self.stop_strings: list[str] = list(dict.fromkeys(strings))
        self._stop_bytes = [stop.encode() for stop in self.stop_strings]

    def encode_prompt(self, prompt: Prompt, budget: int, tools: Tools = ()) -> Tokens:
        """What the policy is shown: at least one token, and at most `budget`."""
        return self._tokens(self._fit_prompt(prompt, tools, budget), join([]), reads=[])

    def encode_context(self, context: Context, budget: int = NO_LIMIT) -> Tokens:
        """All that the policy is shown before a turn. Only a sequence's first prompt is cut."""
        cue, previous = context.cue, context.previous
        if previous is None:
            return self.encode_prompt(cue.observed, budget, cue.tools)
        assert not isinstance(cue.observed, str)
        last = previous.action_ids[-_ENDING:].tolist()
        ending = self._segmenter.transcribe(last).decode(errors="replace")
        if previous.finish == "length":  # Then its text is no markup, whatever it looks like.
            ending = self._segmenter.final_control(ending)
        appended = self._appended_ids(previous.message, ending, cue.observed, cue.tools)
        shown = Fitted(join(context.ids, appended), False, cue.observed)
        return self._tokens(shown, join([]), reads=[])

    def stop_watcher(self) -> Callable[[Sequence[int]], bool]:
        """For one response: takes its newest actions, and says whether they end a stop string."""
        overlap, recent = max(map(len, self._stop_bytes), default=0), b""

        def stops(action_ids: Sequence[int]) -> bool:
            nonlocal recent
            recent = recent[-overlap:] + self._segmenter.spell(action_ids)
            return self._find_stop(recent) is not None

        return stops if overlap else lambda _: False

    def transcript(
        self,
        row: Row,
        prompt_ids: Sequence[int] | Ints,
        action_ids: Sequence[int] | Ints,
        context: Context | None = None,
    ) -> Transcript:
        """Work out the text of a turn. Its ids are kept exactly, but for those of earlier turns."""
        cue = None
        if context:
            prompt_ids, cue = prompt_ids[len(context.ids) :], _kept(context.cue, row)
        actions = np.array(action_ids, np.int32)
        if len(actions) and actions.max() >= self.vocabulary.size:
            raise RunError(
                f"{self.vocabulary.role}: id {actions.max()} was sampled for {row.name}, but the "
                f"tokenizer has {self.vocabulary.size} tokens. The sampler must mask spare rows."
            )
        ended = len(actions) > 0 and int(actions[-1]) in self.stop_ids
        written = actions[:-1] if ended else actions
        spelled = self._segmenter.spell(written.tolist())
        ends = join(np.cumsum(self._segmenter.widths[written]), [len(spelled)] * ended)
        stop = self._find_stop(spelled)
        finish: Finish = "eos" if ended else "length" if stop is None else "stop"

        lead = self._chat.lead(cue.observed if cue else row.prompt).encode()
        start = len(lead) if spelled.startswith(lead) else 0
        stop = len(spelled) if stop is None else max(stop, start)
        return Transcript(
            row=row,
            response=spelled[start:stop],
            tail=spelled[stop:],
            finish=finish,
            ends=np.maximum(ends - start, 0),
            prompt_ids=np.array(prompt_ids, np.int32),
            action_ids=actions,
            fingerprint=self.vocabulary.fingerprint,
            turn=self._parts(prompt_ids, written, start, stop),
            cue=cue,
        )

    def _parts(
        self, prompt_ids: Sequence[int] | Ints, written: Ints, start: int, stop: int
    ) -> Message | None:
        """The reasoning and the answer among the bytes from `start` to `stop`."""
        if not (channels := self._chat.channels):
            return None
        # An action that the stop string begins in spells text, so its spare bytes come last.
        widths = self._segmenter.widths[written]
        kept = np.cumsum(widths) - widths < stop + (widths == 0)
        sealed = self._segmenter.transcribe(written[kept].tolist())
        sealed = sealed[: len(sealed) - (int(widths[kept].sum()) - stop)]
        prompt = self._segmenter.transcribe(np.asarray(prompt_ids).tolist())
        response = sealed.removeprefix(b" " * start)
        return channels.split(prompt.decode(errors="replace"), response.decode(errors="replace"))

    def from_text(self, row: Row, text: str, budget: int | None = None) -> Transcript:
        """The sample of a policy that wrote `text` in its usual encoding, and then finished."""
        budget = budget or self.vocabulary.context - self._max_new_tokens
        prompt = self._fit_prompt(row.prompt, row.tools, budget)
        return self._finished(row, prompt.ids, text, None)

    def from_messages(self, row: Row, messages: list[Message]) -> Transcript:
        """The episode of a policy that wrote each of the assistant's messages after the row's."""
        turns: dict[int, Transcript] = {}
        observed = Transcript(row, b"").observed.copy()
        for message in messages:
            if message["role"] != "assistant":
                observed.append(message)
                continue
            ask = Ask(len(turns), len(turns) - 1 if turns else None, observed, row.tools)
            context, observed = Context.of(ask, turns), []
            shown, reply = self.encode_context(context).ids, as_reply(message)
            if isinstance(reply, str):
                turns[ask.turn] = self._finished(row, shown, reply, context)
                continue
            opening, text = self._chat.opening([QUESTION]), self._chat.spoken([QUESTION], reply)
            start = self._chat.template.agreement(opening, text)
            actions = self._segmenter.encode_after(opening, text[start:])
            turn = self.transcript(row, shown, actions, context)
            turns[ask.turn] = replace(turn, finish="eos", turn=reply)
        return Transcript.joined(turns)

    def _finished(self, row: Row, shown: Ints, text: str, context: Context | None) -> Transcript:
        ending = self._terminator_ids().tolist()
        last = next((n for n, index in enumerate(ending) if index in self.stop_ids), len(ending))
        response = self._response_ids(context.cue.observed if context else row.prompt, text)
        sample = self.transcript(row, shown, join(response, ending[: last + 1]), context)
        return replace(sample, finish="eos") if sample.finish == "length" and ending else sample

    def sequences(self, transcript: Transcript) -> list[Tokens]:
        """The ids that were shown and sampled, with one read for each action."""
        encoded = []
        for turn in transcript.turns:
            if turn.fingerprint != self.vocabulary.fingerprint:
                raise RunError(
                    f"{self.vocabulary.role}: {turn.row.name} was sampled with another tokenizer "
                    f"({turn.fingerprint or 'none'}, not {self.vocabulary.fingerprint}). "
                    "Check that every node has the same model files."
                )
            shown, actions = turn.prompt_ids, turn.action_ids
            reads = predicting(0, len(actions))
            encoded.append(
                EncodedTurn(turn.after, shown, actions, reads, NO_LIMIT, raw=turn.sampled)
            )
        return self._sequences(encoded)

    def encode(self, transcript: Transcript) -> Tokens:
        """For an episode of one sequence."""
        (tokens,) = self.sequences(transcript)
        return tokens

    def round_trips(self, transcript: Transcript) -> bool:
        """Whether a turn's sampled ids are the tokenizer's own encoding of their text."""
        written = (
            transcript.action_ids[:-1] if transcript.finish == "eos" else transcript.action_ids
        )
        text = transcript.sampled.decode(errors="replace")
        return np.array_equal(written, self._response_ids(transcript.prompt, text))

    def _find_stop(self, spelled: bytes) -> int | None:
        return min(
            (at for stop in self._stop_bytes if (at := spelled.find(stop)) >= 0), default=None
        )


def _kept(cue: Cue, row: Row) -> Cue | None:
    """Without what the row or the sequence's first turn holds already."""
    if cue.after is not None:
        return replace(cue, tools=())
    return None if (cue.observed, list(cue.tools)) == (row.prompt, list(row.tools)) else cue
