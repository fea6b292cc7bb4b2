import dataclasses
import subprocess
import sys

import pytest
import transformers
from tokenizers import normalizers

from actors.bridge import CriticCodec, ReferenceCodec, Row, ScorerCodec, Transcript, Vocabulary
from actors.config import TextConfig
from actors.errors import InputError
from tests.bridge.vocabularies import load, location
from tests.tiny import tiny_model, tiny_tokenizer


def test_importing_the_bridge_imports_no_heavy_library():
    code = "import sys, actors.bridge; sys.exit(bool({'transformers', 'torch'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_tokenizer_larger_than_its_embedding_is_refused():
    with pytest.raises(InputError, match=r"critic: .* 259 tokens.* 200 embedding rows"):
        Vocabulary.load("critic", TextConfig(model=tiny_model(vocab_size=200)))


def test_a_model_without_tokenizer_files_is_refused(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"critic: .*tokenizer"):
        Vocabulary.load("critic", TextConfig(model=str(tmp_path)))


def test_the_fingerprint_follows_behaviour_and_not_size(tmp_path):
    wider = Vocabulary.load("policy", TextConfig(model=tiny_model(vocab_size=320)))
    assert (wider.size, wider.rows, wider.fingerprint) == (259, 320, load("bytes").fingerprint)
    config = TextConfig(model=location("bytes"))
    one, other = (Vocabulary.load("sft", config, add_tokens=[new]) for new in ("<a>", "<b>"))
    assert one.size == other.size == one.rows == 260
    assert one.fingerprint != other.fingerprint


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_a_saved_tokenizer_keeps_its_fingerprint(name, tmp_path):
    load(name).tokenizer.save_pretrained(tmp_path)
    transformers.AutoConfig.from_pretrained(location(name)).save_pretrained(tmp_path)
    saved = Vocabulary.load("policy", TextConfig(model=str(tmp_path)))
    assert saved.fingerprint == load(name).fingerprint


def test_the_context_is_the_limit_that_the_model_really_has(tmp_path):
    assert [load(name).context for name in ("gpt2", "bert", "roberta")] == [1024, 512, 512]
    assert Vocabulary.load("policy", TextConfig(model=tiny_model("bloom"))).context > 10**9
    tiny_tokenizer("bytes").save_pretrained(tmp_path)  # States no limit of its own.
    transformers.RobertaConfig(max_position_embeddings=130).save_pretrained(tmp_path)
    assert Vocabulary.load("scorer", TextConfig(model=str(tmp_path))).context == 128


def test_max_length_cannot_exceed_a_table_of_positions():
    with pytest.raises(InputError, match=r"policy\.max_length: 500 .* 128 positions"):
        Vocabulary.load("policy", TextConfig(model=tiny_model("gpt2"), max_length=500))


def test_a_template_comes_from_a_file_or_is_refused(tmp_path):
    file = tmp_path / "chat.jinja"
    config = TextConfig(model=location("bytes"), template=str(file))
    with pytest.raises(InputError, match=r"policy\.template: .*neither Jinja nor a file"):
        Vocabulary.load("policy", config)
    file.write_text("{{ messages[0].content }}")
    assert Vocabulary.load("policy", config).tokenizer.chat_template == file.read_text()


def test_an_encoder_is_refused_as_a_critic():
    with pytest.raises(InputError, match="bidirectional encoder"):
        CriticCodec(load("bert"), TextConfig(model=location("bert")), 8)


def test_a_thinking_tag_is_text_even_where_it_is_marked_special():
    tokenizer = tiny_tokenizer("bytes")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "<|user|>"]})
    vocabulary = dataclasses.replace(load("bytes"), tokenizer=tokenizer, size=261)
    assert vocabulary.segmenter.spell([259, 260]) == b"<think>"
    codec = ScorerCodec(vocabulary, TextConfig(model="unused"))
    ids = codec.encode(Transcript(Row(""), b"<think><|user|>")).ids
    assert (ids[0], len(ids)) == (259, 1 + len("<|user|>"))


def test_a_space_that_a_normalizer_prepends_is_not_put_inside_a_text():
    tokenizer = tiny_tokenizer("pieces")  # As Llama 2's tokenizer.json describes it.
    tokenizer.backend_tokenizer.pre_tokenizer = None
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    segmenter = dataclasses.replace(load("pieces"), tokenizer=tokenizer).segmenter
    assert segmenter.encode(segmenter.seal("a</s>b c")).tolist() == tokenizer.encode(
        "a</s>b c", add_special_tokens=False
    )
    assert tokenizer.convert_ids_to_tokens(segmenter.encode_more("he the")) == ["he", "▁the"]


@pytest.mark.parametrize(
    ("normalizer", "loss"),
    [(normalizers.Lowercase(), "drops case"), (normalizers.Replace("\n", " "), "drops whitespace")],
)
def test_b5_a_byte_level_reference_that_loses_text_is_refused(normalizer, loss):
    tokenizer = tiny_tokenizer("bytes")
    tokenizer.backend_tokenizer.normalizer = normalizer
    vocabulary = dataclasses.replace(load("bytes"), tokenizer=tokenizer)
    with pytest.raises(InputError, match=loss):
        ReferenceCodec(vocabulary, TextConfig(model="unused"), load("bpe").fingerprint)
