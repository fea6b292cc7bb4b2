"""The best evaluation so far, whose checkpoint is kept."""

import math
from dataclasses import dataclass


@dataclass
class Best:
    basis: str
    """A digest of what is measured. Merits on another basis cannot be compared with these."""
    step: int | None = None
    merit: float | None = None
    initial: float | None = None
    """The merit before training, of which there is no checkpoint."""

    def offer(self, step: int, merit: float) -> bool:
        """Whether this step is now the best."""
        if not math.isfinite(merit):
            return False
        if step == 0:
            self.initial = merit
        elif self.merit is None or merit > self.merit:
            self.step, self.merit = step, merit
        return self.step == step

    @property
    def caveat(self) -> str | None:
        if self.initial is None or self.merit is None or self.merit > self.initial:
            return None
        return f"even the best evaluation, after step {self.step}, did not beat the initial model's"
