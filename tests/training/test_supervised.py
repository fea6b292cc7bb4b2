"""Imitation and reward training, and what `export_checkpoint` makes of a trainer's files."""

from functools import partial

import peft
import pytest
import torch
import transformers

from actors.bridge import Row
from actors.config import LoraConfig, TrainerConfig
from actors.errors import InputError
from actors.roles.supervised import RewardModelTrainer
from actors.training.export import Export, export_checkpoint
from actors.types.batches import Demonstration, Pair, Weighted
from benchmarks.families.tiny import tiny_family
from tests.rewards.samples import score, values
from tests.tiny import tiny_model
from tests.training import plain, roles
from tests.training.roles import TEXTS, close

PAIRS = [Pair(Row(prompt), response, " no") for prompt, response in TEXTS]


def exported(trainer, folder, add_tokens=(), merge=True):
    scores = isinstance(trainer, RewardModelTrainer)
    folder.mkdir(exist_ok=True)
    pad_id = roles.save(trainer, folder / "saved").get("pad_token_id")
    export = Export(
        "model", folder / "saved", trainer.config, [*add_tokens], scores, None, merge, pad_id
    )
    export_checkpoint(export, folder / "model")
    return folder / "model"


def plain_scores(model, rm):
    """[pairs, 2]"""
    sides = [rm.codec.encode(side).ids for pair in PAIRS for side in pair.transcripts]
    return torch.cat([model(torch.tensor(ids).long()[None]).logits for ids in sides]).view(-1, 2)


def test_imitation_has_transformers_own_loss_on_the_response_and_its_end_only():
    sft, model = roles.build("sft", tiny_model()), plain.language_model(tiny_model())
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model())
    prompt, response = tokenizer.encode("Say:"), [*tokenizer.encode(" hi"), tokenizer.eos_token_id]
    labels = torch.tensor([[-100] * len(prompt) + response])
    loss = model(torch.tensor([prompt + response]), labels=labels).loss
    update = sft.update([Weighted(Demonstration(Row("Say:"), " hi"), 1 / 4)], 1.0)
    assert update.sums["loss"] == pytest.approx(loss.item(), rel=1e-5)
    close(roles.gradients(sft), plain.gradients(model, loss))


def test_ranking_has_the_bradley_terry_gradient_with_margins():
    folder = tiny_model(labels=1)
    rm, model = roles.build("rm", folder, micro_batch_tokens=30), plain.classifier(folder)
    chosen, rejected = plain_scores(model, rm).T
    loss = -torch.sigmoid(chosen - rejected - torch.arange(5)).log().mean()
    batch = [Weighted(Pair(p.row, p.chosen, p.rejected, n), 0.2) for n, p in enumerate(PAIRS)]
    accuracy = (chosen > rejected).float().mean().item()
    sums = rm.update(batch, 1.0).sums
    assert sums == pytest.approx({"loss": loss.item(), "accuracy": accuracy}, rel=1e-5)
    close(roles.gradients(rm), plain.gradients(model, loss))


@pytest.mark.parametrize(
    ("family", "tokenizer", "lora"),
    [
        ("llama", "bytes", None),
        ("opt", "bpe", None),
        ("bert", "wordpiece", None),
        ("llama", "pieces", LoraConfig()),  # This tokenizer has no pad token.
    ],
)
def test_a_language_model_learns_to_rank_and_plain_transformers_scores_alike(
    family, tokenizer, lora, tmp_path
):
    rm = roles.build("rm", tiny_model(family, tokenizer), lora=lora, lr=5e-3, eps=1e-8)
    for _ in range(15):
        rm.update([Weighted(pair, 0.2) for pair in PAIRS], 1.0)
    scores = torch.tensor(rm.predict(PAIRS))
    assert (scores[:, 0] > scores[:, 1]).all()
    close(plain_scores(plain.classifier(exported(rm, tmp_path)), rm), scores, 1e-4)
    if lora:
        base = transformers.AutoModelForSequenceClassification.from_pretrained(
            rm.config.model, num_labels=1
        )
        adapted = peft.PeftModel.from_pretrained(base, exported(rm, tmp_path, merge=False))
        close(plain_scores(adapted, rm), scores, 1e-4)


@pytest.mark.parametrize(
    ("model", "terminator", "pad_token"),
    [
        (partial(tiny_model, "gpt2"), "</s>", "<s>"),
        (partial(tiny_model, "llama", pad_token_id=2), "</s>", "</s>"),
        (partial(tiny_family, "gemma3"), "<s>", "</s>"),
    ],
    ids=["no pad token", "its own ends the text", "a wrapper"],
)
def test_plain_transformers_gives_a_trained_reward_models_scores_on_a_padded_batch(
    model, terminator, pad_token, tmp_path
):
    rm = roles.build("rm", model(), terminator=terminator, zero_stage=0, lora=LoraConfig())
    roles.update(rm)
    scores = torch.tensor(rm.predict(PAIRS)).flatten()
    folder = exported(rm, tmp_path / "whole")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [p.row.prompt + side + terminator for p in PAIRS for side in (p.chosen, p.rejected)]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    assert tokenizer.pad_token == pad_token
    close(plain.classifier(folder)(**batch).logits[:, 0], scores, 1e-4)

    adapter = exported(rm, tmp_path / "adapter", merge=False)
    sides = [side for pair in PAIRS for side in pair.transcripts]
    found = values(score("model", sides, model=str(adapter), terminator=terminator))
    close(torch.tensor(found), scores, 1e-4)


def test_a_checkpoint_without_a_pad_id_resumes_with_the_head_on_the_same_token(tmp_path):
    folder = tiny_model("gpt2")
    rm = roles.build("rm", folder)
    counters = roles.save(rm, tmp_path)
    assert counters.pop("pad_token_id") is not None
    rm.load(tmp_path, counters)
    assert roles.save(rm, tmp_path)["pad_token_id"] is None


@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("gpt2", {"lora": LoraConfig(), "zero_stage": 3})]
)
def test_an_added_token_grows_the_embedding_trains_and_is_exported(family, settings, tmp_path):
    sft = roles.build(
        "sft", tiny_model(family), add_tokens=["<new>"], lr=0.02, eps=1e-8, **settings
    )
    example = Demonstration(Row("Say:"), "<new>")
    assert sft.predict([example])[0][0] < -4
    for _ in range(15):
        sft.update([Weighted(example, 0.5)], 1.0)
    folder = exported(sft, tmp_path, ["<new>"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    logits = plain.language_model(folder)(torch.tensor([tokenizer.encode("Say:")])).logits[0, -1]
    assert (tokenizer.encode("<new>"), len(logits), logits.argmax()) == ([259], 260, 259)
    close(logits.log_softmax(-1)[259].item(), sft.predict([example])[0][0].item(), 1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_exports_merged_and_as_an_adapter(family, tmp_path):
    policy = roles.build("policy", tiny_model(family), lora=LoraConfig(), zero_stage=3)
    sampled = roles.transcripts(policy.codec)
    initial = policy.logprobs(sampled)
    for _ in range(2):
        roles.update(policy)
    trained = policy.logprobs(sampled)
    assert abs(trained[0] - initial[0]).max() > 0.01
    merged = plain.language_model(exported(policy, tmp_path / "a"))
    adapted = peft.PeftModel.from_pretrained(
        plain.language_model(tiny_model(family)), exported(policy, tmp_path / "b", merge=False)
    )
    for model in (merged, adapted):
        close([plain.logprobs(model, t).detach().numpy() for t in sampled], trained, 1e-4)


def test_the_template_and_the_end_ids_are_kept(tmp_path):
    source, template = tmp_path / "source", "{% for m in messages %}{{ m.content }};{% endfor %}"
    model = plain.language_model(tiny_model())
    model.generation_config.eos_token_id = [2, 7]
    model.save_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model(), chat_template=template)
    tokenizer.save_pretrained(source)
    folder = exported(roles.build("policy", str(source)), tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == template
    assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [2, 7]


def test_an_export_onto_another_model_is_refused_and_keeps_the_earlier_export(tmp_path):
    folder = exported(roles.build("policy", tiny_model(), zero_stage=0), tmp_path)
    deeper = TrainerConfig(model=tiny_model(num_hidden_layers=3))
    with pytest.raises(InputError, match=r"not the model that this run trained: see .*layers\.2"):
        export_checkpoint(Export("policy", tmp_path / "saved", deeper, [], False, None), folder)
    assert plain.language_model(folder).config.num_hidden_layers == 2
