"""Reward models whose own code defines their head."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from actors.config import CriticConfig, TrainerConfig
from actors.dry_load import check_model
from actors.errors import InputError
from actors.models.export import export
from actors.models.loading import load_score_model, load_value_model
from tests.models import own_heads
from tests.models.plain import SCORED, close, disturb, row
from tests.rewards.samples import problems, rewarder, sample, values
from tests.tiny import FAMILIES, tiny_tokenizer

AUTO = {"Gated": "AutoModelForSequenceClassification", "Novel": "AutoModel", "Deep": "AutoModel"}
TEMPLATE = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
EXCHANGES = [("Why?", "Because."), ("A longer question?", "No, not at all, in the end.")]


@pytest.fixture(autouse=True)
def modules_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder))


def saved(name, folder, **settings):
    kind = getattr(own_heads, name)
    settings = {"vocab_size": 259, "pad_token_id": 0, "initializer_range": 0.2} | settings
    torch.manual_seed(0)
    model = kind(kind.config_class(**FAMILIES["llama"], **settings)).eval()
    model.save_pretrained(folder)
    tokenizer = tiny_tokenizer("bytes")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    shutil.copy(own_heads.__file__, folder)
    code = {AUTO[name]: f"own_heads.{name}"}
    if name == "Novel":
        code["AutoConfig"] = "own_heads.NovelConfig"
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": code}))
    return model


@pytest.mark.parametrize(
    ("name", "note"),
    [("Gated", "does not take a trial batch"), ("Novel", "pads"), ("Deep", "padding changes")],
)
def test_a_model_with_its_own_head_gives_the_scores_that_it_gives_alone(name, note, tmp_path):
    model, tokenizer = saved(name, tmp_path), tiny_tokenizer("bytes")
    outputs = [model(**tokenizer(f"{q}</s>{a}</s>", return_tensors="pt")) for q, a in EXCHANGES]
    assert "trust_remote_code=true" in problems("model", model=str(tmp_path))
    settings = {"model": str(tmp_path), "trust_remote_code": True}
    assert problems("model", **settings) == ""
    with rewarder("model", **settings) as it:
        scores = it.score([sample(response, prompt) for prompt, response in EXCHANGES])
        assert note in it.notes()[0]
    assert values(scores) == pytest.approx([output[-1].item() for output in outputs], abs=1e-5)


def test_its_linear_head_makes_a_critic(tmp_path):
    model = saved("Novel", tmp_path)
    critic = load_value_model("critic", CriticConfig(model=str(tmp_path), trust_remote_code=True))
    critic.probe(critic)
    alone = [model(row(s), torch.ones_like(row(s))).logits[0] for s in SCORED]
    close(critic(SCORED), torch.cat(alone))


@pytest.mark.parametrize("name", ["Gated", "Deep"])
def test_any_other_head_is_refused_as_a_critic(name, tmp_path):
    saved(name, tmp_path)
    with pytest.raises(InputError, match=r"critic: .* not one linear layer"):
        check_model("critic", CriticConfig(model=str(tmp_path), trust_remote_code=True))


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("import ModelOutput", "import ModelOutput, GONE", "GONE"),
        ("width = config.hidden_size", "width = config.gone", "gone"),
    ],
)
def test_code_for_another_release_of_transformers_is_refused_with_its_error(
    before, after, cause, tmp_path
):
    saved("Deep", tmp_path)
    code = Path(own_heads.__file__).read_text().replace(before, after)
    (tmp_path / "own_heads.py").write_text(code)
    problem = problems("model", model=str(tmp_path), trust_remote_code=True)
    assert cause in problem
    assert transformers.__version__ in problem


def test_it_trains_on_and_its_export_carries_its_code(tmp_path):
    saved("Novel", tmp_path / "initial")
    config = TrainerConfig(model=str(tmp_path / "initial"), trust_remote_code=True)
    model = load_score_model("model", config, new_head=True)
    disturb(model)
    export(model, tiny_tokenizer("bytes"), tmp_path / "trained")
    theirs = transformers.AutoModel.from_pretrained(tmp_path / "trained", trust_remote_code=True)
    alone = [theirs(row(s), torch.ones_like(row(s))).logits[0] for s in SCORED]
    assert not model.new_head
    close(model(SCORED), torch.cat(alone))


def test_the_check_refuses_zero_3_where_the_config_shows_that_sequences_must_run_alone(tmp_path):
    saved("Deep", tmp_path, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    settings = {"model": str(tmp_path), "trust_remote_code": True}
    check_model("model", TrainerConfig(**settings, zero_stage=2), ranks=True)
    with pytest.raises(InputError, match=r"zero_stage: .* each sequence alone, because its RoPE"):
        check_model("model", TrainerConfig(**settings, zero_stage=3), ranks=True)
