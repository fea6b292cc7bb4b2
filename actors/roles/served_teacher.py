"""A teacher whose model is behind a server. The worker holds only tokenizers."""

from collections.abc import Sequence

import numpy as np

from actors.bridge import ReferenceCodec, Transcript
from actors.bridge.crossing import cross, total_counts
from actors.models.ragged import turn_order
from actors.teachers.config import ServedTeacherConfig
from actors.teachers.server import LogprobServer
from actors.types.trajectory import Dropped, ReferenceLogprobs, Unanswered


class ServedTeacher:
    def __init__(self, config: ServedTeacherConfig, codec: ReferenceCodec) -> None:
        self.config, self.codec = config, codec
        self._server = LogprobServer(config, codec.vocabulary)

    def logprobs(self, transcripts: Sequence[Transcript]) -> list[ReferenceLogprobs | Dropped]:
        role, on_overflow = self.codec.vocabulary.role, self.config.on_overflow
        encoded, dropped, seconds = cross(role, self.codec.sequences, transcripts, on_overflow)
        asked = [(each, transcripts[n].row) for n, (own, _) in encoded.items() for each in own]
        answers = iter(self._server.logprobs(asked))
        found: dict[int, ReferenceLogprobs | Dropped] = dict(dropped)
        for index, (sequences, spans) in encoded.items():
            parts = [next(answers) for _ in sequences]
            if errors := [part for part in parts if isinstance(part, str)]:
                found[index] = Unanswered(role, errors[0])
                continue
            logprobs, order = np.concatenate(parts), turn_order([sequences])
            logprobs = logprobs if order is None else logprobs[order]
            found[index] = ReferenceLogprobs(logprobs, spans, total_counts(sequences, seconds))
        return [found[index] for index in range(len(transcripts))]

    def set_temperature(self, temperature: float) -> None:
        """A server's log-probs are always at 1."""

    def close(self) -> None:
        self._server.close()
