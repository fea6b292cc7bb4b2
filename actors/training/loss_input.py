"""What a policy loss is given, and what it gives. Light to import: no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from actors.types.transcript import Row

if TYPE_CHECKING:
    from torch import Tensor

# exp() of more than this is no longer a useful ratio, and soon overflows.
_MAX_LOG_RATIO = 20.0


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class LossInput:
    """One response. Each tensor is [actions], in fp32 and on the trainer's device.

    A loss never sees a second response, so its gradient cannot depend on how workers and
    micro-batches divide them.
    """

    logprobs: "Tensor"
    """Of the policy as it stands. It carries the gradient."""
    entropy: "Tensor"
    """Of the whole next-token distribution. It carries a gradient too."""
    old_logprobs: "Tensor"
    """The trainer's, before the step's first update."""
    sampler_logprobs: "Tensor"
    """The engine's, as it sampled."""
    reference_logprobs: "Tensor | None"
    """None without a reference. With another vocabulary, a span's is on its last action."""
    advantages: "Tensor"
    reward: float
    """The scores, mixed."""
    row: Row
    """The prompt, and the row's other `columns`."""

    @property
    def ratio(self) -> "Tensor":
        """The policy's probability over the old one."""
        return ratio_of(self.logprobs - self.old_logprobs)


LossOutput = tuple["Tensor", Mapping[str, "Tensor"]]
"""Each action's loss, and metrics by name. All are [actions], and the trainer averages them."""
PolicyLoss = Callable[[LossInput], LossOutput]


def ratio_of(log_ratio: "Tensor") -> "Tensor":
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
