import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from actors.config import FrozenConfig, LoraConfig, TextConfig, TrainerConfig
from actors.errors import InputError
from actors.hub.source import ModelSource
from actors.models import lora, naming
from actors.models.export import export
from actors.models.loading import load_language_model, load_score_model, load_value_model
from tests.models import plain
from tests.models.plain import BATCH, DECODERS, SCORED, close, tokens
from tests.tiny import tiny_model, tiny_tokenizer

LORA = LoraConfig(rank=2)


def trained_policy(folder, adapter=LORA, vocab_size=200, **options):
    config = TrainerConfig(model=folder, lora=adapter)
    model = load_language_model("policy", config, vocab_size=vocab_size, **options)
    model.probe(model)
    plain.disturb(model)
    return model


@pytest.mark.parametrize("family", DECODERS)
def test_the_synced_tensors_add_up_to_the_exported_checkpoint(family, tmp_path):
    model = trained_policy(tiny_model(family))
    tensors = {name: tensor.detach().clone() for name, tensor in lora.plain_tensors(model).items()}

    def as_saved():
        return dict(naming.as_saved(tensors.items(), naming.describe(model.pretrained)))

    close(as_saved(), load_file(f"{tiny_model(family)}/model.safetensors"), 0)
    for adapter in lora.adapters(model):
        update = adapter.scale * adapter.b @ adapter.a
        tensors[adapter.target] += update.T if adapter.transposed else update
    export(model, tiny_tokenizer("bytes"), tmp_path)
    close(as_saved(), load_file(tmp_path / "model.safetensors"))
    close(plain.logprobs(plain.language_model(tmp_path), size=200), model(BATCH))


def test_with_adapters_off_the_policy_is_its_base():
    model = trained_policy(tiny_model())
    adapted = model(BATCH)
    with model.adapters_off():
        base = model(BATCH)
    close(base, plain.logprobs(plain.language_model(tiny_model()), size=200))
    close(model(BATCH), adapted, 0)
    assert not torch.allclose(base[0], adapted[0], atol=1e-2)


def test_the_seed_decides_the_adapters():
    config = TrainerConfig(model=tiny_model(), lora=LORA)
    models = (load_language_model("p", config, vocab_size=200, seed=seed) for seed in (1, 1, 2))
    first, again, other = (lora.adapters(model)[0].a for model in models)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_an_unknown_target_lists_the_linear_layers():
    with pytest.raises(InputError, match=r"policy\.lora\.targets: .*'q_proj'.*c_attn, c_fc"):
        trained_policy(tiny_model("gpt2"), LoraConfig(targets=["q_proj"]))


@pytest.mark.parametrize("adapter", [None, LORA])
def test_the_template_eos_ids_dropout_and_activation_are_kept(adapter, tmp_path):
    base = plain.rewritten(tiny_model("gpt2", resid_pdrop=0.5), tmp_path / "base", dict)
    generation = {"eos_token_id": [2, 7], "temperature": 0.6}
    (tmp_path / "base/generation_config.json").write_text(json.dumps(generation))
    tokenizer = tiny_tokenizer("bytes")
    tokenizer.chat_template = "{{ messages[0].content }}"
    model = trained_policy(base, adapter)
    export(model, tokenizer, tmp_path / "out")
    loaded = plain.language_model(tmp_path / "out")
    close(plain.logprobs(loaded, size=200), model(BATCH))
    assert loaded.generation_config.eos_token_id == [2, 7]
    assert (loaded.config.resid_pdrop, loaded.config.activation_function) == (0.5, "gelu_new")
    reloaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert reloaded.chat_template == tokenizer.chat_template


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox"])
def test_added_tokens_train_under_lora_and_load_from_either_export(family, tmp_path):
    folder = tiny_model(family)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<a>", "<b>"])
    size = len(tokenizer)
    batch = [tokens([5, size - 1], [size - 2, 9])]
    model = trained_policy(folder, vocab_size=size, grow=True)
    expected = model(batch)
    expected[0].sum().backward()
    assert model.pretrained.get_input_embeddings().weight.grad[-2:].any(-1).all()

    export(model, tokenizer, tmp_path / "merged")
    close(plain.logprobs(plain.language_model(tmp_path / "merged"), batch), expected)
    adapter = str(tmp_path / "adapter")
    export(model, tokenizer, tmp_path / "adapter", merge=False)
    close(plain.logprobs(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), batch), expected)
    source = ModelSource.resolve("reference", TextConfig(model=adapter))
    assert (source.base, source.tokenizer, source.config.vocab_size) == (folder, adapter, size)
    close(load_language_model("r", FrozenConfig(model=adapter), vocab_size=size)(batch), expected)
    critic = load_value_model("critic", TrainerConfig(model=adapter))
    close(critic.hidden_states(batch)[0], model.hidden_states(batch)[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("whole", [None, ["embed_tokens", "lm_head"]])
def test_a_grown_adapter_that_peft_saved_loads_onto_its_base(whole, tmp_path):
    base = plain.language_model(tiny_model(tie_word_embeddings=True))
    base.resize_token_embeddings(270, mean_resizing=False)
    theirs = peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=whole)
    )
    plain.disturb(theirs)
    theirs.save_pretrained(tmp_path / "adapter")
    batch = [tokens([5, 269], [268, 9])]
    config = TrainerConfig(model=str(tmp_path / "adapter"))
    ours = load_language_model("policy", config, vocab_size=270)
    close(ours(batch), plain.logprobs(theirs, batch))
    assert all(parameter.requires_grad for parameter in ours.parameters())
    export(ours, tiny_tokenizer("bytes"), tmp_path / "out")
    close(plain.logprobs(plain.language_model(tmp_path / "out"), batch), ours(batch))


@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.parametrize("family", ["llama", "opt", "bert"])
def test_a_reward_model_under_lora_exports_its_scores_and_offset(family, merge, tmp_path):
    folder = tiny_model(family, "pieces")
    model = load_score_model("model", TrainerConfig(model=folder, lora=LORA), new_head=True)
    assert all(parameter.requires_grad for parameter in model.head.parameters())
    plain.disturb(model)
    export(model, tiny_tokenizer("pieces"), tmp_path, merge=merge, offset=1.5)
    if merge:
        theirs = plain.classifier(tmp_path)
    else:
        theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path, num_labels=1)
    close(plain.scores(theirs), model(SCORED))
    again = load_score_model("rewards.r", FrozenConfig(model=str(tmp_path)))
    close(again(SCORED), model(SCORED))
    assert (model.offset, again.offset) == (0, 1.5)


def test_an_adapter_on_top_of_an_adapter_exports_only_merged(tmp_path):
    export(trained_policy(tiny_model()), tiny_tokenizer("bytes"), tmp_path, merge=False)
    with pytest.raises(InputError, match="Export it merged"):
        export(trained_policy(str(tmp_path)), tiny_tokenizer("bytes"), tmp_path / "b", merge=False)
