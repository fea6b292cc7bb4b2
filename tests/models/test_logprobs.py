import pytest
import torch

from actors.config import TrainerConfig
from actors.errors import InputError
from actors.models import logprobs
from actors.models.calibration import measure_head
from actors.models.loading import load_language_model
from tests.models import plain
from tests.models.plain import BATCH, close
from tests.tiny import tiny_model


@pytest.fixture
def small_chunks(monkeypatch):
    """Five rows of 60 logits to a chunk, and two to a block."""
    monkeypatch.setitem(logprobs.CHUNK, "cpu", 300)
    monkeypatch.setitem(logprobs.BLOCK, "cpu", 120)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("phi", {}),  # Its output layer has a bias.
        ("gemma2", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 4.0}),
    ],
)
def test_chunks_give_the_plain_gradients_through_scales_and_caps(family, settings, tmp_path):
    folder = plain.other_family(tmp_path, family, **settings)
    ours = load_language_model(
        "policy", TrainerConfig(model=folder), vocab_size=60, temperature=0.5
    )
    theirs = plain.language_model(folder)
    actual = torch.cat(ours(BATCH, entropy_grad=True))
    expected = torch.cat(plain.logprobs(theirs, size=60, temperature=0.5))
    close(actual, expected)
    plain.same_gradients(ours, theirs, actual, expected)


def test_a_cap_on_attention_is_applied(tmp_path):
    folder = plain.other_family(tmp_path, "gemma2", attn_logit_softcapping=0.1)
    ours = load_language_model("policy", TrainerConfig(model=folder), vocab_size=64)
    ours.probe(ours)
    theirs = plain.language_model(folder)
    theirs.set_attn_implementation("eager")
    close(ours(BATCH), plain.logprobs(theirs))


def test_logits_that_cannot_be_reproduced_are_refused():
    model = plain.language_model(tiny_model())
    model.register_forward_hook(
        lambda module, inputs, output: output.logits.relu_() is None or None
    )
    with pytest.raises(InputError, match="policy: the logits of LlamaForCausalLM"):
        measure_head("policy", model)


@pytest.mark.parametrize(("chunk", "projected"), [(10_000, [12]), (300, [2, 5, 5, 5, 2])])
def test_only_chunks_that_were_not_kept_are_recomputed(chunk, projected, monkeypatch):
    rows, project = [], logprobs._project
    monkeypatch.setitem(logprobs.CHUNK, "cpu", chunk)
    monkeypatch.setattr(logprobs, "_project", lambda *a: rows.append(len(a[0])) or project(*a))
    head = logprobs.TokenHead(torch.nn.Linear(4, 60), 60, logprobs.Squash())
    head(torch.randn(12, 4), torch.arange(12), False)[0].sum().backward()
    assert rows == projected


@pytest.mark.usefixtures("small_chunks")
def test_a_second_backward_pass_gives_the_same_gradient():
    head = logprobs.TokenHead(torch.nn.Linear(4, 60), 60, logprobs.Squash())
    loss = head(torch.randn(12, 4), torch.arange(12), False)[0].sum()
    first, second = (torch.autograd.grad(loss, head.weight, retain_graph=True) for _ in range(2))
    close(second, first)


def test_spare_rows_get_no_probability_and_no_gradient():
    layer = torch.nn.Linear(4, 64)
    with torch.no_grad():
        layer.bias[63] = 100
    head = logprobs.TokenHead(layer, 60, logprobs.Squash())
    every, entropies = head(torch.ones(60, 4), torch.arange(60), False)
    every.sum().backward()
    close(every.exp().sum(), torch.tensor(1.0))
    assert not layer.weight.grad[60:].any()
    assert not entropies.requires_grad


def test_a_tokenizer_larger_than_the_embedding_is_refused():
    with pytest.raises(InputError, match=r"policy: .* 300 tokens.* 259 embedding rows"):
        load_language_model("policy", TrainerConfig(model=tiny_model()), vocab_size=300)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"resid_pdrop": 0.5, "attn_pdrop": 0.5, "embd_pdrop": 0.5}),
        ("opt", {"dropout": 0.5, "attention_dropout": 0.5, "layerdrop": 0.5}),
        ("bloom", {"hidden_dropout": 0.5, "attention_dropout": 0.5}),
    ],
)
def test_dropout_is_off_and_layers_are_still_recomputed(family, settings):
    folder = tiny_model(family, **settings)
    config = TrainerConfig(model=folder, gradient_checkpointing=True)
    ours, theirs = (
        load_language_model("policy", config, vocab_size=200),
        plain.language_model(folder),
    )
    ours.train().probe(ours)
    calls = []
    blocks = next(m for m in ours.modules() if isinstance(m, torch.nn.ModuleList))
    blocks[0].register_forward_pre_hook(lambda *_: calls.append(1))
    actual, expected = ours(BATCH)[0], plain.logprobs(theirs, size=200)[0]
    close(actual, expected)
    plain.same_gradients(ours, theirs, actual, expected)
    assert len(calls) == 2


def test_the_gelu_written_in_python_is_fused():
    model = load_language_model("policy", TrainerConfig(model=tiny_model("gpt2")), vocab_size=200)
    assert type(model.pretrained.transformer.h[0].mlp.act) is torch.nn.GELU
