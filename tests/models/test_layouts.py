import pytest
import torch
import transformers

from actors.config import FrozenConfig, TrainerConfig
from actors.models.layout import Packing
from actors.models.loading import load_language_model, load_score_model, load_value_model
from tests.models import plain
from tests.models.plain import BATCH, DECODERS, PROMPT, SCORED, close, tokens
from tests.tiny import tiny_model

LAYOUTS = {"shared": {}, "packed": {"share_prompts": False}, "padded": {"packing": False}}
CPU = torch.device("cpu")


def probed(model):
    model.probe(model)
    return model


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", DECODERS)
def test_logprobs_and_gradients_equal_those_of_separate_sequences(family, layout):
    folder = tiny_model(family)
    config = TrainerConfig(model=folder, **LAYOUTS[layout])
    ours = probed(load_language_model("policy", config, vocab_size=200, temperature=0.7))
    theirs = plain.language_model(folder)
    assert ours.layout_name == ("padded" if family == "bloom" else layout)
    actual, expected = ours(BATCH), plain.logprobs(theirs, size=200, temperature=0.7)
    close(actual, expected)
    plain.same_gradients(ours, theirs, actual[0], expected[0])


@pytest.mark.parametrize("family", DECODERS)
def test_values_equal_the_score_of_each_prefix(family):
    folder = tiny_model(family, labels=1)
    ours = probed(load_value_model("critic", TrainerConfig(model=folder)))
    theirs = plain.classifier(folder)
    prefixes = [tokens(s.ids[: read + 1], []) for s in BATCH for read in s.reads]
    actual, expected = ours(BATCH), plain.scores(theirs, prefixes)
    assert not ours.new_head
    close(actual, expected)
    plain.same_gradients(ours, theirs, actual, expected)


@pytest.mark.parametrize("family", [*DECODERS, "bert"])
def test_scores_equal_those_of_separate_sequences(family):
    folder = tiny_model(family, labels=1)
    ours = probed(load_score_model("rewards.r", FrozenConfig(model=folder)))
    assert ours.layout_name == ("padded" if family in ("bloom", "bert") else "shared")
    close(ours(SCORED), plain.scores(plain.classifier(folder)))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": 4}),
        (
            "gemma3_text",
            {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        ("mixtral", {"num_local_experts": 2}),
    ],
)
def test_windows_and_experts_stay_right_when_packed(family, settings, tmp_path):
    folder = plain.other_family(tmp_path, family, head_dim=16, **settings)
    ours = probed(load_language_model("policy", TrainerConfig(model=folder), vocab_size=64))
    assert ours.layout_name == "shared"
    close(ours(BATCH), plain.logprobs(plain.language_model(folder)))


@pytest.mark.parametrize(("dtype", "strength"), [("fp32", 0.3), ("bf16", 0.3), ("bf16", 0.04)])
def test_a_model_that_leaks_through_a_convolution_is_padded(dtype, strength, tmp_path):
    layers = {"layer_types": ["conv", "full_attention"], "initializer_range": strength}
    folder = plain.other_family(tmp_path, "lfm2", **layers)
    ours = load_language_model("policy", TrainerConfig(model=folder, dtype=dtype), vocab_size=64)
    assert probed(ours).layout_name == "padded"


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def test_rounding_is_not_taken_for_a_leak(four_threads):
    config = FrozenConfig(model="EleutherAI/pythia-70m", dtype="bf16")
    ours = probed(load_language_model("reference", config, vocab_size=50257))
    assert ours.layout_name == "shared"
    assert ours(BATCH)[0].dtype == torch.float32
    assert torch.get_num_threads() == 4


def test_an_encoder_that_padding_disturbs_scores_each_sequence_alone(tmp_path):
    config = transformers.FNetConfig(vocab_size=64, hidden_size=16, num_hidden_layers=1)
    config.update({"num_labels": 1, "initializer_range": 0.3, "intermediate_size": 16})
    torch.manual_seed(0)
    transformers.FNetForSequenceClassification(config).save_pretrained(tmp_path)
    ours = probed(load_score_model("rewards.r", FrozenConfig(model=str(tmp_path))))
    assert ours.layout_name == "separate"
    close(ours(SCORED), plain.scores(plain.classifier(tmp_path)))


@pytest.mark.parametrize("load", [load_language_model, load_value_model])
@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_a_sequence_without_reads_gives_every_parameter_a_zero_gradient(load, family):
    options = {"vocab_size": 200} if load is load_language_model else {}
    model = probed(load("role", TrainerConfig(model=tiny_model(family)), **options))
    output = model([tokens([5, 6], [])])
    (output[0] if options else output).sum().backward()
    assert all(not parameter.grad.any() for parameter in model.parameters())


def test_the_last_feed_forward_block_skips_tokens_that_are_not_read():
    model = probed(load_value_model("critic", TrainerConfig(model=tiny_model())))
    widths = []
    for layer in model.pretrained.model.layers:
        layer.mlp.up_proj.register_forward_hook(lambda _, x, y: widths.append(y.shape[1]))
    model([tokens(PROMPT, [40, 41])])
    assert widths == [7, 3]


def test_a_shared_prompt_is_laid_out_once():
    packing = Packing.of([tokens(PROMPT, [1, 2, 3]), tokens(PROMPT, [4, 5])], True, CPU)
    assert packing.ids.tolist() == [[*PROMPT, 1, 2, 4]]
    assert packing.positions.tolist() == [[0, 1, 2, 3, 4, 5, 6, 7, 6]]
    assert packing.reads.tolist() == [5, 6, 7, 5, 8]


def test_a_sample_that_is_not_read_does_not_stop_the_others_from_sharing():
    samples = [tokens(PROMPT, [1], reads=[]), tokens(PROMPT, [2, 3]), tokens(PROMPT, [4, 5])]
    assert Packing.of(samples, True, CPU).ids.tolist() == [[*PROMPT, 2, 4]]


@pytest.mark.gpu
def test_packing_on_a_gpu_agrees_with_the_plain_model():
    folder = tiny_model("qwen2")
    ours = probed(load_language_model("reference", FrozenConfig(model=folder), vocab_size=200))
    assert ours.layout_name == "shared"
    close(ours(BATCH)[0].cpu(), plain.logprobs(plain.language_model(folder), size=200)[0], 0.05)
