import pytest
import torch
from safetensors.torch import save_file

from actors.config import FrozenConfig, TrainerConfig
from actors.dry_load import check_model
from actors.errors import InputError
from actors.models.loading import load_score_model, load_value_model
from actors.rewards.kinds.model import ModelRewarderConfig
from tests.models import plain
from tests.models.plain import BATCH, DECODERS, SCORED, close
from tests.tiny import tiny_model

WEIGHT, BIAS = torch.linspace(-1, 1, 32)[None], torch.tensor([0.25])
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def problem(folder, label=None):
    try:
        check_model("rewards.r", ModelRewarderConfig(model=folder, label=label))
    except InputError as error:
        return str(error)
    return None


def by_hand(folder):
    backbone = plain.language_model(folder).base_model
    return torch.stack([backbone(plain.row(s))[0][0, -1] @ WEIGHT[0] for s in SCORED])


@pytest.mark.parametrize(
    ("head", "backbone", "biased"),
    [
        ("score", "model.", False),
        ("value_head", "model.", False),
        ("reward_head", "model.", True),
        ("v_head", "rwtransformer.", False),
        ("v_head", "rwtranrsformer.", False),
        ("v_head.summary", "model.", True),
        ("v_head.summary", "pretrained_model.model.", True),
    ],
)
def test_heads_of_other_tools_give_the_hand_computed_score(head, backbone, biased, tmp_path):
    def change(tensors):
        kept = {
            backbone + k.removeprefix("model."): v for k, v in tensors.items() if "lm_" not in k
        }
        return kept | {f"{head}.weight": WEIGHT} | ({f"{head}.bias": BIAS} if biased else {})

    folder = plain.rewritten(tiny_model(), tmp_path, change)
    expected = by_hand(tiny_model()) + (BIAS if biased else 0)
    assert problem(folder) is None
    close(load_score_model("rewards.r", FrozenConfig(model=folder))(SCORED), expected)
    close(load_value_model("critic", TrainerConfig(model=folder))(SCORED), expected)


def test_a_head_in_a_file_of_its_own_is_found(tmp_path):
    folder = plain.rewritten(tiny_model(), tmp_path, dict)
    head = {"v_head.summary.weight": WEIGHT, "v_head.summary.bias": BIAS}
    save_file(head, tmp_path / "value_head.safetensors")
    close(load_score_model("r", FrozenConfig(model=folder))(SCORED), by_hand(folder) + BIAS)


def test_a_pickled_deepspeed_chat_checkpoint_of_opt_loads(tmp_path):
    plain.rewritten(tiny_model("opt"), tmp_path, dict)
    (tmp_path / "model.safetensors").unlink()
    backbone = plain.language_model(tiny_model("opt")).base_model
    tensors = {f"rwtranrsformer.{key}": value for key, value in backbone.state_dict().items()}
    torch.save(tensors | {"v_head.weight": WEIGHT[:, :16]}, tmp_path / "pytorch_model.bin")
    expected = torch.stack([backbone(plain.row(s))[0][0, -1] @ WEIGHT[0, :16] for s in SCORED])
    close(load_score_model("r", FrozenConfig(model=str(tmp_path)))(SCORED), expected)


@pytest.mark.parametrize("load", [load_score_model, load_value_model])
@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"value_head.0.weight": WEIGHT}, r"Keys found: value_head\.0\.weight"),
        ({"score.weight": WEIGHT, "v_head.weight": -WEIGHT}, "several heads: score.weight, v_head"),
        ({"v_head.weight": torch.ones(1, 259)}, "reads 259 numbers, but the hidden states have 32"),
    ],
)
def test_a_head_that_cannot_be_used_is_named(load, extra, message, tmp_path):
    folder = plain.rewritten(tiny_model(), tmp_path, lambda tensors: tensors | extra)
    with pytest.raises(InputError, match=message):
        load("role", FrozenConfig(model=folder))


def test_a_backbone_under_an_unknown_prefix_is_not_left_random(tmp_path):
    def change(tensors):
        return {f"trunk.{k}": v for k, v in tensors.items()} | {"score.weight": WEIGHT}

    with pytest.raises(InputError, match=r"would be random\. Keys found: score\.weight, trunk\."):
        load_score_model("r", FrozenConfig(model=plain.rewritten(tiny_model(), tmp_path, change)))


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_language_model_is_refused_as_a_reward_model(family):
    assert "rewards.r: " in problem(tiny_model(family))
    with pytest.raises(InputError, match="would be random"):
        load_score_model("rewards.r", FrozenConfig(model=tiny_model(family)))


def test_a_critic_gets_a_small_new_head_that_its_seed_decides():
    config = TrainerConfig(model=tiny_model())
    first, again, other = (load_value_model("critic", config, seed=seed) for seed in (1, 1, 2))
    assert first.new_head
    assert torch.equal(first.head.weight, again.head.weight)
    assert not torch.equal(first.head.weight, other.head.weight)
    assert 0 < first(BATCH).abs().max() < 1


def test_a_decoder_without_a_classifier_class_can_be_a_critic(tmp_path):
    folder = plain.other_family(tmp_path, "cohere")
    critic = load_value_model("critic", TrainerConfig(model=folder))
    critic.head.weight.data = WEIGHT
    critic.probe(critic)
    close(critic(SCORED), by_hand(folder))


def test_b4_an_encoder_is_refused_as_a_critic():
    with pytest.raises(InputError, match=r"critic: .* not a causal model"):
        load_value_model("critic", TrainerConfig(model=tiny_model("bert", labels=1)))


@pytest.mark.parametrize("family", [*DECODERS, "bert"])
def test_a_reward_model_learns_from_any_backbone_without_a_pad_token(family):
    config = TrainerConfig(model=tiny_model(family, pad_token_id=None))
    model = load_score_model("model", config, new_head=True)
    model.probe(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(5):
        chosen, rejected = model(SCORED[:2])
        optimizer.zero_grad()
        torch.nn.functional.softplus(rejected - chosen).backward()
        optimizer.step()
    assert chosen > rejected + 0.5
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert model.head.in_features == {"opt": 16, "gpt2": 64}.get(family, 32)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_classifier_scores_with_its_labels_probability(family):
    folder = tiny_model(family, labels=3)
    model = load_score_model("r", FrozenConfig(model=folder), label="LABEL_2")
    close(model(SCORED), plain.scores(plain.classifier(folder)).softmax(-1)[:, 2])


def test_b3_a_model_that_regresses_several_scores_gives_the_named_one_as_it_is():
    folder = tiny_model(labels=3, problem_type="regression")
    model = load_score_model("r", FrozenConfig(model=folder), label="LABEL_2")
    close(model(SCORED), plain.scores(plain.classifier(folder))[:, 2])


def test_a_missing_or_wrong_label_lists_the_labels():
    assert problem(SST2).endswith("needs a label. Set it to one of: NEGATIVE, POSITIVE")
    assert "no label 'GOOD'" in problem(SST2, "GOOD")
    assert problem(SST2, "POSITIVE") is None
    assert "one output" in problem(tiny_model(labels=1), "POSITIVE")


@pytest.mark.parametrize("bits", ["8bit", "4bit"])
def test_a_quantized_model_scores_nearly_as_the_whole_one(bits):
    pytest.importorskip("bitsandbytes")
    folder = tiny_model("gpt2", labels=1)
    model = load_score_model("r", FrozenConfig(model=folder, quantize=bits))
    model.probe(model)
    assert any(parameter.element_size() == 1 for parameter in model.parameters())
    close(model(SCORED).cpu(), plain.scores(plain.classifier(folder)), 0.4)


def test_b3_a_classifier_whose_pad_id_ends_the_text_scores_as_it_does_alone():
    folder = tiny_model(labels=1, pad_token_id=2)
    ended = [plain.tokens([5, 2, 6], [7, 2], reads=[4])]
    model = load_score_model("r", FrozenConfig(model=folder))
    close(model(ended), plain.scores(plain.classifier(folder), ended))
