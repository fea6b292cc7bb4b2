"""A frozen language model, of any family, that the policy is held to: reference or teacher."""

from collections.abc import Callable, Sequence

import torch

from actors.bridge import Floats, ReferenceCodec, Tokens, Transcript
from actors.bridge.crossing import cross, total_counts
from actors.config import ReferenceConfig, TextConfig
from actors.models.loading import load_language_model
from actors.models.offloading import Offloadable
from actors.models.ragged import Outputs, by_episode
from actors.progress import report_progress
from actors.teachers.config import LocalTeacherConfig
from actors.types.trajectory import Dropped, ReferenceLogprobs


class Reference(Offloadable):
    def __init__(
        self,
        config: ReferenceConfig | LocalTeacherConfig,
        policy_fingerprint: str,
        temperature: float,
        role: str = "reference",
        policy: TextConfig | None = None,
    ) -> None:
        """If it is given the `policy`, it charges for that one's odd splits."""
        self.config = config
        self.codec = ReferenceCodec.load(role, config, policy_fingerprint, policy)
        self.model = load_language_model(
            role, config, vocab_size=self.codec.vocabulary.size, temperature=temperature
        )
        self.model.probe(self.model)
        self.meter = self.model.meter

    def notes(self) -> list[str]:
        notes: list[str] = self.model.notes()
        return notes

    def set_temperature(self, temperature: float) -> None:
        self.model.token_head.set_temperature(temperature)

    def logprobs(self, transcripts: Sequence[Transcript]) -> list[ReferenceLogprobs | Dropped]:
        return reference_logprobs(self.codec, self._infer, transcripts, self.config.on_overflow)

    @torch.no_grad()
    def _infer(self, sequences: Sequence[Tokens]) -> list[Floats]:
        outputs = Outputs()
        for indices in self.model.micro_batches(sequences):
            batch = [sequences[index] for index in indices]
            logprobs, _ = self.model(batch)
            outputs.add(indices, [len(tokens.reads) for tokens in batch], logprobs)
            report_progress()
        return outputs.fetch()


def reference_logprobs(
    codec: ReferenceCodec,
    infer: Callable[[Sequence[Tokens]], list[Floats]],
    transcripts: Sequence[Transcript],
    on_overflow: str,
) -> list[ReferenceLogprobs | Dropped]:
    role = "reference" if codec.vocabulary.role == "policy" else codec.vocabulary.role
    encoded, dropped, seconds = cross(role, codec.sequences, transcripts, on_overflow)
    found: dict[int, ReferenceLogprobs | Dropped] = dict(dropped)
    outputs = by_episode(infer, [sequences for sequences, _ in encoded.values()])
    for (index, (sequences, spans)), logprobs in zip(encoded.items(), outputs, strict=True):
        found[index] = ReferenceLogprobs(logprobs, spans, total_counts(sequences, seconds))
    return [found[index] for index in range(len(transcripts))]
