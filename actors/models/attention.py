"""Attention over a packed row, one segment at a time, so that no row-sized mask ever exists.

transformers lets us register a mask builder and an attention function. Inside `packed`, our "mask"
is a `Plan`, which the model hands to each layer as it would a tensor, also when a layer is
recomputed in the backward pass. Outside it, both functions are transformers' own SDPA ones.
"""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from actors.models.layout import Packing

_NAME = "parley_segments"
_EXTRA_TERMS = ("s_aux", "softcap", "position_bias")
"""What attention by segment leaves out. On the probe's few tokens, that may not show."""
_HAS_FLASH = importlib.util.find_spec("flash_attn") is not None
_packing: ContextVar[Packing | None] = ContextVar("packing", default=None)


def install(backbone: Any) -> str | None:
    """Make the model attend through this module, or say why it cannot."""
    if backbone.is_backend_compatible():
        # transformers has no public name for the implementation in use.
        if backbone.config._attn_implementation not in ("sdpa", _NAME):
            return "its attention needs more than SDPA computes, such as sinks or a soft cap"
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, _build_mask)
        backbone.set_attn_implementation(_NAME)
    return (
        None if backbone.config._attn_implementation == _NAME else "it has its own attention code"
    )


@contextmanager
def packed(packing: Packing) -> Iterator[None]:
    token = _packing.set(packing)
    try:
        yield
    finally:
        _packing.reset(token)


@dataclass(eq=False)
class Plan:
    """What attends to what, for the layers of one kind in one forward pass."""

    packing: Packing
    allows: Callable[..., Tensor]
    """The model's own rule: (batch, head, query position, key position) -> bool."""
    window: int | None
    """Within this many tokens, the rule is plain causality. None: at any length."""
    _masks: dict[tuple[int, int, torch.device], Tensor] = field(default_factory=dict)

    def mask(self, queries: int, keys: int, like: Tensor) -> Tensor | None:
        """[queries, keys] Additive, for the last `queries` of a sequence. None: plainly causal."""
        if queries == keys and keys <= (self.window or keys):
            return None
        if (queries, keys, like.device) not in self._masks:
            at = torch.arange(keys, device=self.packing.ids.device)
            allowed = self.allows(at[0], at[0], at[-queries:, None], at[None]).to(like.device)
            mask = like.new_zeros(queries, keys).masked_fill_(~allowed, -torch.inf)
            self._masks[queries, keys, like.device] = mask
        return self._masks[queries, keys, like.device]

    @cached_property
    def ragged(self) -> tuple[Tensor, Tensor, Tensor, int]:
        """For flash attention: each segment's keys in turn, query and key offsets, the longest."""
        segments, device = self.packing.segments, self.packing.ids.device
        own = [torch.arange(segment.start, segment.start + segment.length) for segment in segments]
        keys = [
            rows if segment.prompt is None else torch.cat([own[segment.prompt], rows])
            for segment, rows in zip(segments, own, strict=True)
        ]
        query_offsets, key_offsets = (
            torch.tensor([0, *map(len, parts)]).cumsum(0).to(device, torch.int32)
            for parts in (own, keys)
        )
        return torch.cat(keys).to(device), query_offsets, key_offsets, max(map(len, keys))


def _build_mask(**arguments: Any) -> Any:
    if (packing := _packing.get()) is None:
        return AttentionMaskInterface()["sdpa"](**arguments)
    return Plan(packing, arguments["mask_function"], arguments.get("local_size"))


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    """[1, heads, tokens, width] each -> ([1, tokens, heads, width], no attention weights)."""
    if not isinstance(plan := attention_mask, Plan):
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    if terms := [name for name in _EXTRA_TERMS if options.get(name) is not None]:
        raise TypeError(f"attention is also given {terms[0]}")
    flash = (
        _HAS_FLASH
        and query.is_cuda
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
        and query.dtype == key.dtype == value.dtype != torch.float32
        and query.shape[-1] == value.shape[-1] <= 256
        and plan.window == options.get("sliding_window")
    )
    attend = _with_flash if flash else _by_segment
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    return attend(plan, query, key, value, options.get("scaling")), None


def _by_segment(
    plan: Plan, query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> Tensor:
    segments = plan.packing.segments
    if (repeats := query.shape[2] // key.shape[2]) > 1:
        # With fewer key heads and a mask, SDPA on a GPU would fall back to its quadratic kernel.
        key, value = (states.repeat_interleave(repeats, 2) for states in (key, value))
    # One split has one backward copy. A slice for each segment would have one for each.
    lengths = [segment.length for segment in segments]
    queries, keys, values = (states.split(lengths, 1) for states in (query, key, value))
    outputs = []
    for segment, q, k, v in zip(segments, queries, keys, values, strict=True):
        if segment.prompt is not None:
            k, v = (
                torch.cat([keys[segment.prompt], k], 1),
                torch.cat([values[segment.prompt], v], 1),
            )
        mask = plan.mask(q.shape[1], k.shape[1], q)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        output = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1)


def _with_flash(
    plan: Plan, query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> Tensor:
    *tensors, longest = plan.ragged
    rows, query_offsets, key_offsets = (torch.as_tensor(t, device=query.device) for t in tensors)
    if len(rows) > key.shape[1]:
        key, value = key.index_select(1, rows), value.index_select(1, rows)
    # Flash attention aligns its causal mask to the last key, which is what a shared prompt needs.
    output: Tensor = importlib.import_module("flash_attn").flash_attn_varlen_func(
        *(states.squeeze(0) for states in (query, key, value)),
        query_offsets,
        key_offsets,
        longest,
        longest,
        softmax_scale=scale,
        causal=True,
        window_size=(plan.window - 1, 0) if plan.window else (-1, -1),
    )
    return output[None]
