"""Log-probs and entropies from hidden states, without ever holding a large batch's logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

CHUNK = {"cpu": 2**26, "cuda": 2**28}
"""Logits that exist at once. They are in fp32, whatever the weights are in."""
BLOCK = {"cpu": 2**19, "cuda": 2**25}
"""Logits that go through the softmax at once. On a CPU they stay in the cache."""
_ALIGNMENT = 64
"""Rows of logits start at multiples of this. A product into rows of 50,257 takes a third longer."""


@dataclass(frozen=True)
class Squash:
    """What lies between the head's output and the softmax: `cap * tanh(scale * x / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        if self.cap:
            return (logits * (self.scale / self.cap)).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits * self.scale

    def slope(self, squashed: Tensor) -> Tensor | float:
        return self.scale * (1 - (squashed / self.cap).square_()) if self.cap else self.scale

    def at(self, temperature: float) -> "Squash":
        return Squash(self.scale / temperature, self.cap and self.cap / temperature)


class TokenHead(nn.Module):
    """Stands in for a language model's output layer, and shares its parameters.

    It is a module so that ZeRO-3 gathers those parameters once, however many chunks there are.
    """

    def __init__(self, output_layer: nn.Linear, vocab_size: int, squash: Squash) -> None:
        super().__init__()
        self.weight, self.bias = output_layer.weight, output_layer.bias
        self.vocab_size, self.squash, self._own_squash = vocab_size, squash, squash

    def set_temperature(self, temperature: float) -> None:
        self.squash = self._own_squash.at(temperature)

    def forward(self, hidden: Tensor, targets: Tensor, entropy_grad: bool) -> tuple[Tensor, Tensor]:
        """[reads, width], [reads] -> log-probs of the targets and entropies, [reads] in fp32."""
        weight: Tensor = self.weight
        if torch.is_autocast_enabled(weight.device.type):  # It leaves products with `out` alone.
            weight = weight.to(torch.get_autocast_dtype(weight.device.type))
        hidden, targets = hidden.to(weight), targets.to(weight.device)
        logprobs, entropies = _LogProbs.apply(  # type: ignore[no-untyped-call]
            hidden, weight, self.bias, targets, self.vocab_size, self.squash
        )
        return logprobs, entropies if entropy_grad else entropies.detach()


def _slices(rows: slice, limits: dict[str, int], width: int, device: torch.device) -> list[slice]:
    step = max(1, limits.get(device.type, limits["cuda"]) // width)
    return [slice(i, min(i + step, rows.stop)) for i in range(rows.start, rows.stop, step)]


def _blocks(chunk: slice, logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    for rows in _slices(chunk, BLOCK, logits.shape[1], logits.device):
        yield rows, logits[rows.start - chunk.start : rows.stop - chunk.start]


def product_in_fp32(hidden: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """`hidden @ weight.T`. bf16 would round a logit of 20 to a multiple of 0.125."""
    if hidden.is_cuda and hidden.dtype == weight.dtype != torch.float32:
        return torch.mm(hidden, weight.T, out_dtype=torch.float32, out=out)  # It copies no weights.
    return torch.mm(hidden.float(), weight.float().T, out=out)


def _project(hidden: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """Logits of the rows that the tokenizer has. The others get no probability at all."""
    out = out[: len(hidden)]
    size = out.shape[1]
    product_in_fp32(hidden, weight[:size], out)
    return out if bias is None else out.add_(bias[:size])


def _buffer(hidden: Tensor, chunks: list[slice], size: int) -> Tensor:
    rows = max((chunk.stop - chunk.start for chunk in chunks), default=0)
    return hidden.new_empty(rows, size + -size % _ALIGNMENT, dtype=torch.float32)


class _LogProbs(torch.autograd.Function):
    """One buffer holds each chunk's logits in turn, and in the backward pass their gradient.

    The last chunk is still there when the backward pass starts, so only the others are recomputed.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        size: int,
        squash: Squash,
    ) -> tuple[Tensor, Tensor]:
        count = len(hidden)
        chunks = _slices(slice(0, count), CHUNK, size, hidden.device)
        # The short chunk goes first, so that the one that is kept is a full one.
        chunks.reverse()
        buffer = _buffer(hidden, chunks, size)
        out = buffer[:, :size]
        logprobs, entropies = (hidden.new_empty(count, dtype=torch.float32) for _ in range(2))
        for chunk in chunks:
            for rows, logits in _blocks(chunk, _project(hidden[chunk], weight, bias, out)):
                every = squash(logits).log_softmax(-1)
                logprobs[rows] = every.gather(1, targets[rows, None]).squeeze(1)
                entropies[rows] = -every.exp().mul_(every).sum(-1)
        ctx.save_for_backward(hidden, weight, bias, targets, entropies)
        ctx.set_materialize_grads(False)
        ctx.chunks, ctx.size, ctx.squash, ctx.buffer = chunks, size, squash, buffer
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropies: Tensor | None) -> Any:
        hidden, weight, bias, targets, entropies = ctx.saved_tensors
        size, squash, chunks = ctx.size, ctx.squash, ctx.chunks[::-1]
        kept, ctx.buffer = ctx.buffer, None
        buffer = _buffer(hidden, chunks, size) if kept is None else kept
        if d_logprobs is None:
            d_logprobs = torch.zeros_like(entropies)
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        d_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None

        for index, chunk in enumerate(chunks):
            if index == 0 and kept is not None:
                logits = kept[:, :size]
            else:
                logits = _project(hidden[chunk], weight, bias, buffer[:, :size])
            for rows, block in _blocks(chunk, logits):
                squashed, upstream = squash(block), d_logprobs[rows, None]
                factor = -upstream
                if d_entropies is not None:
                    surprise = squashed.log_softmax(-1).add_(entropies[rows, None])
                    factor = factor - surprise.mul_(d_entropies[rows, None])
                gradient = squashed.softmax(-1).mul_(factor)
                gradient.scatter_add_(1, targets[rows, None], upstream)
                torch.mul(gradient, squash.slope(squashed), out=block)
            d_logits = buffer[: len(logits)].to(hidden.dtype)[:, :size]
            torch.mm(d_logits, weight[:size], out=d_hidden[chunk])
            if d_weight is not None:
                d_weight[:size].addmm_(d_logits.T, hidden[chunk], beta=min(index, 1))
            if d_bias is not None:
                d_bias[:size] += logits.sum(0)
        if d_weight is not None:
            d_weight[size if chunks else 0 :] = 0
        return d_hidden, d_weight, d_bias, None, None, None
