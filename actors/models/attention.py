"""Attention over a packed row, without a row-sized mask.

Where torch's variable-length kernel runs, a layer makes one call. Elsewhere it makes one for each
segment.

transformers lets us register a mask builder and an attention function. Inside `packed`, our "mask"
is a `Plan`, which the model hands to each layer as it would a tensor, also when a layer is
recomputed in the backward pass. Outside it, both functions are transformers' own SDPA ones.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from actors.models.layout import Packing
from actors.models.ragged import upload
from actors.models.splitting import SequenceGroup

_NAME = "parley_segments"
_EXTRA_TERMS = ("s_aux", "softcap", "position_bias")
"""What attention by segment leaves out. On the probe's few tokens, that may not show."""
_planner: ContextVar[Callable[..., "Plan"] | None] = ContextVar("planner", default=None)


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


def is_eager(backbone: Any) -> bool:
    config = backbone.config
    return hasattr(config, "num_attention_heads") and config._attn_implementation == "eager"


@contextmanager
def packed(packing: Packing, group: SequenceGroup, checkpointed: bool) -> Iterator[None]:
    token = _planner.set(partial(Plan, packing, group, checkpointed))
    try:
        yield
    finally:
        _planner.reset(token)


class Offsets(NamedTuple):
    """A packing, as the variable-length kernel takes it."""

    key_rows: Tensor
    """For each segment in turn, where in the row its prompt's keys lie, and then its own."""
    queries: Tensor
    keys: Tensor
    most_queries: int
    most_keys: int


@dataclass(eq=False)
class Plan:
    """What attends to what, for the layers of one kind in one forward pass."""

    packing: Packing
    """Of the whole row, however the `group` splits it."""
    group: SequenceGroup
    checkpointed: bool
    """The layers keep nothing for the backward pass, and run again in it."""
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
    def offsets(self) -> Offsets:
        segments, device = self.packing.segments, self.packing.ids.device
        own = [np.arange(segment.start, segment.start + segment.length) for segment in segments]
        seen = [
            rows if segment.prompt is None else np.concatenate([own[segment.prompt], rows])
            for segment, rows in zip(segments, own, strict=True)
        ]
        queries, keys = ([len(rows) for rows in parts] for parts in (own, seen))
        return Offsets(
            upload(np.concatenate(seen), device),
            upload(np.cumsum([0, *queries]), device, torch.int32),
            upload(np.cumsum([0, *keys]), device, torch.int32),
            max(queries),
            max(keys),
        )

    @contextmanager
    def copies(self, *makers: Callable[[], Tensor]) -> Iterator[list[Tensor]]:
        """What the makers give. The backward pass calls them again, so that no copy is kept."""
        made = [make() for make in makers]
        by_id = dict(zip(map(id, made), makers, strict=True))

        def pack(tensor: Tensor) -> Any:
            return by_id.get(id(tensor)) or tensor.detach()

        def unpack(kept: Any) -> Any:
            return kept if isinstance(kept, Tensor) else kept()

        # Checkpointing has hooks of its own, which these would displace.
        with nullcontext() if self.checkpointed else saved_tensors_hooks(pack, unpack):
            yield made


def _build_mask(**arguments: Any) -> Any:
    if (planner := _planner.get()) is None:
        return AttentionMaskInterface()["sdpa"](**arguments)
    return planner(arguments["mask_function"], arguments.get("local_size"))


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    """[1, heads, tokens, width] each -> ([1, tokens, heads, width], no attention weights)."""
    if not isinstance(plan := attention_mask, Plan):
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    if terms := [name for name in _EXTRA_TERMS if options.get(name) is not None]:
        raise TypeError(f"attention is also given {terms[0]}")
    if torch.is_autocast_enabled(kind := query.device.type):  # RoPE leaves its results in fp32.
        query, key, value = (s.to(torch.get_autocast_dtype(kind)) for s in (query, key, value))
    at_once = (
        plan.window == options.get("sliding_window")  # And so not attention in chunks.
        and query.shape[-1] % 8 == 0
        and can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, True))
    )
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    attend = partial(_at_once if at_once else _by_segment, plan, scale=options.get("scaling"))
    return plan.group.attend(attend, query, key, value), None


def _at_once(plan: Plan, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    offsets = plan.offsets
    rows, query_offsets, key_offsets = (tensor.to(query.device) for tensor in offsets[:3])

    def for_each_segment(states: Tensor) -> Tensor:
        states = states.squeeze(0)
        return states.index_select(0, rows) if len(rows) > len(states) else states

    with plan.copies(partial(for_each_segment, key), partial(for_each_segment, value)) as (k, v):
        # The kernel aligns its mask to the last key, which is what a shared prompt needs.
        output = varlen_attn(
            query.squeeze(0),
            k,
            v,
            query_offsets,
            key_offsets,
            offsets.most_queries,
            offsets.most_keys,
            scale=scale,
            window_size=(plan.window - 1 if plan.window else -1, 0),
            enable_gqa=True,
        )
    assert isinstance(output, Tensor)
    return output[None]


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

    def seen_by(index: int, parts: tuple[Tensor, ...]) -> Tensor:
        prompt, own = segments[index].prompt, parts[index]
        return (own if prompt is None else torch.cat([parts[prompt], own], 1)).transpose(1, 2)

    outputs = []
    for index, q in enumerate(queries):
        with plan.copies(partial(seen_by, index, keys), partial(seen_by, index, values)) as (k, v):
            mask = plan.mask(q.shape[1], k.shape[2], q)
            output = scaled_dot_product_attention(
                q.transpose(1, 2), k, v, mask, is_causal=mask is None, scale=scale
            )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1)
