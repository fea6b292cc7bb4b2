"""The GPU's path, on a CPU: torch's own `varlen_attn`, over a dense stand-in for its kernel."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from actors.config import FrozenConfig, TrainerConfig
from actors.models import attention
from actors.models.loading import load_language_model
from tests.models import plain
from tests.models.plain import BATCH, PROMPT, close, tokens
from tests.tiny import tiny_model

FAMILIES = {
    "llama": {"num_key_value_heads": 2},
    "qwen2": {},
    "mistral": {"sliding_window": 4},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
}


def dense(query, key, value, query_offsets, key_offsets, scale, window):
    """Flash attention's rule: each segment's last query lies at its last key."""
    key, value = (s.repeat_interleave(query.shape[1] // s.shape[1], 1) for s in (key, value))
    allowed = torch.zeros(len(query), len(key), dtype=torch.bool)
    for segment in range(len(query_offsets) - 1):
        (q0, q1), (k0, k1) = query_offsets[segment:][:2], key_offsets[segment:][:2]
        back = (torch.arange(q0, q1) - q1)[:, None] - (torch.arange(k0, k1) - k1)
        allowed[q0:q1, k0:k1] = (back >= 0) & ((back <= window) | (window < 0))
    scores = torch.einsum("qhw,khw->hqk", query, key) * (scale or query.shape[-1] ** -0.5)
    weights = scores.masked_fill(~allowed, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khw->qhw", weights, value).contiguous(), weights


class Kernel(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.keys = []
        """A weak reference to those of each forward call."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.torch_attn._varlen_attn.default:
            return self.forward(*args)
        if function is torch.ops.torch_attn._varlen_attn_backward.default:
            return self.backward(*args)
        return function(*args, **kwargs or {})

    def forward(self, q, k, v, q_at, k_at, most_q, most_k, causal, scale, window, *_):
        assert (most_q, most_k) == (q_at.diff().max(), k_at.diff().max())
        assert q_at.dtype == k_at.dtype == torch.int32
        assert window[1] == 0
        self.keys.append(weakref.ref(k))
        return dense(q, k, v, q_at, k_at, scale, window[0])[0], torch.zeros(1), torch.zeros(1)

    def backward(self, d_out, q, k, v, out, lse, q_at, k_at, most_q, most_k, causal, rng, *rest):
        scale, window = rest
        _, weights = dense(q, k, v, q_at, k_at, scale, window[0])
        groups = q.shape[1] // k.shape[1]
        k, v = (s.repeat_interleave(groups, 1) for s in (k, v))
        d_weights = torch.einsum("qhw,khw->hqk", d_out, v)
        d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
        d_scores *= scale or q.shape[-1] ** -0.5
        d_k = torch.einsum("hqk,qhw->khw", d_scores, q).unflatten(1, (-1, groups)).sum(2)
        d_v = torch.einsum("hqk,qhw->khw", weights, d_out).unflatten(1, (-1, groups)).sum(2)
        return torch.einsum("hqk,khw->qhw", d_scores, k), d_k, d_v


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(attention, "can_use_flash_attention", lambda parameters: True)
    with Kernel() as mode:
        yield mode


def policy(folder, **settings):
    model = load_language_model("policy", TrainerConfig(model=folder, **settings), vocab_size=64)
    model.probe(model)
    assert model.layout_name == "shared"
    return model


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_one_call_a_layer_gives_what_dense_attention_gives(family, checkpointed, kernel, tmp_path):
    folder = plain.other_family(tmp_path, family, head_dim=16, **FAMILIES[family])
    ours, theirs = policy(folder, gradient_checkpointing=checkpointed), plain.language_model(folder)
    kernel.keys.clear()
    actual, expected = ours(BATCH)[0], plain.logprobs(theirs)[0]
    assert len(kernel.keys) == 2
    close(actual, expected)
    plain.same_gradients(ours, theirs, actual, expected)


def test_the_kernels_copies_of_a_prompts_keys_are_not_kept_for_the_backward_pass(kernel):
    logprobs, _ = policy(tiny_model())(BATCH)
    assert logprobs.requires_grad
    assert [key() for key in kernel.keys[-2:]] == [None, None]


def test_a_segments_copy_of_a_prompts_keys_is_not_kept_either(monkeypatch):
    model, keys, attend = policy(tiny_model()), [], attention.scaled_dot_product_attention

    def watched(query, key, *others, **options):
        keys.append(weakref.ref(key.untyped_storage()))
        return attend(query, key, *others, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", watched)
    logprobs, _ = model([tokens(PROMPT, [40, 41]), tokens(PROMPT, [42, 43])])
    assert logprobs.requires_grad
    assert [key() is None for key in keys] == [False, True, True] * 2  # The prompt's are no copy.


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_the_real_kernel_agrees_with_dense_attention(family, tmp_path, monkeypatch):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU is too old for the kernel")
    monkeypatch.delattr(attention, "_by_segment")
    folder = plain.other_family(tmp_path, family, head_dim=16, **FAMILIES[family])
    config = FrozenConfig(model=folder, dtype="fp16")
    ours = load_language_model("reference", config, vocab_size=64)
    ours.probe(ours)
    assert ours.layout_name == "shared"
    close(ours(BATCH)[0].cpu(), plain.logprobs(plain.language_model(folder))[0], 0.02)
