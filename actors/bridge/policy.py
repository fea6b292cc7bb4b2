"""The policy's side: prompts to ids, and sampled ids to a Transcript."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from actors.bridge.codec import Codec, Fitted, join, predicting
from actors.bridge.vocabulary import Vocabulary
from actors.config import RolloutConfig, TextConfig
from actors.errors import RunError
from actors.types.transcript import Finish, Ints, Message, Prompt, Row, Tokens, Tools, Transcript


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

    def stop_watcher(self) -> Callable[[Sequence[int]], bool]:
        """For one response: takes its newest actions, and says whether they end a stop string."""
        overlap, recent = max(map(len, self._stop_bytes), default=0), b""

        def stops(action_ids: Sequence[int]) -> bool:
            nonlocal recent
            recent = recent[-overlap:] + self._segmenter.spell(action_ids)
            return self._find_stop(recent) is not None

        return stops if overlap else lambda _: False

    def transcript(
        self, row: Row, prompt_ids: Sequence[int] | Ints, action_ids: Sequence[int] | Ints
    ) -> Transcript:
        """Work out the text of a sample. Its ids are kept exactly as they are."""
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

        lead = self._chat.lead(row.prompt).encode()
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
        ending = self._terminator_ids().tolist()
        last = next((n for n, index in enumerate(ending) if index in self.stop_ids), len(ending))
        actions = join(self._response_ids(row.prompt, text), ending[: last + 1])
        sample = self.transcript(row, prompt.ids, actions)
        return replace(sample, finish="eos") if sample.finish == "length" and ending else sample

    def encode(self, transcript: Transcript) -> Tokens:
        """The ids that were shown and sampled, with one read for each action."""
        if transcript.fingerprint != self.vocabulary.fingerprint:
            raise RunError(
                f"{self.vocabulary.role}: {transcript.row.name} was sampled with another tokenizer "
                f"({transcript.fingerprint or 'none'}, not {self.vocabulary.fingerprint}). "
                "Check that every node has the same model files."
            )
        prompt = Fitted(transcript.prompt_ids, False, transcript.row.prompt)
        reads = predicting(prompt, len(transcript.action_ids))
        return self._tokens(prompt, transcript.action_ids, reads, transcript.sampled)

    def round_trips(self, transcript: Transcript) -> bool:
        """Whether the sampled ids are the tokenizer's own encoding of their text."""
        written = (
            transcript.action_ids[:-1] if transcript.finish == "eos" else transcript.action_ids
        )
        text = transcript.sampled.decode(errors="replace")
        return np.array_equal(written, self._response_ids(transcript.row.prompt, text))

    def _find_stop(self, spelled: bytes) -> int | None:
        return min(
            (at for stop in self._stop_bytes if (at := spelled.find(stop)) >= 0), default=None
        )
