"""Tiny tokenizers and two-layer random models, built on demand and saved as ordinary folders."""

import atexit
import functools
import shutil
import string
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

ROOT = Path(tempfile.mkdtemp(prefix="parley-tiny-"))
atexit.register(shutil.rmtree, ROOT, ignore_errors=True)

_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
}
FAMILIES = {
    "llama": _LLAMA | {"head_dim": 32},
    "qwen2": _LLAMA | {"num_key_value_heads": 1},
    "gpt_neox": _LLAMA,
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 128},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},
    "opt": {
        "hidden_size": 32,
        "word_embed_proj_dim": 16,
        "ffn_dim": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 128,
    },
    "bert": _LLAMA,
}


def _bytes(merges):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = ["<pad>", "<s>", "</s>", *alphabet, *("".join(pair) for pair in merges)]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend, {"bos_token": "<s>", "eos_token": "</s>"}


def _pieces():
    merges = [("▁", "a"), ("a", "b"), ("▁", "t"), ("h", "e"), ("▁t", "he")]
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = ["<unk>", "<s>", "</s>", *fallback, "▁", *string.ascii_letters]
    pieces += ["".join(pair) for pair in merges]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    return backend, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def _wordpiece():
    letters = string.ascii_lowercase + string.digits
    pieces = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", *letters, *string.punctuation]
    pieces += [*(f"##{letter}" for letter in letters), "un", "##happy", "##help", "##ful", "the"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    backend = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    special = {"cls_token": "[CLS]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
    return backend, special | {"pad_token": "[PAD]"}


TOKENIZERS = {
    "bytes": lambda: _bytes([]),
    "bpe": lambda: _bytes([("a", "b"), ("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n")]),
    "pieces": _pieces,
    "wordpiece": _wordpiece,
}


def tiny_tokenizer(kind):
    backend, special = TOKENIZERS[kind]()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


@functools.cache
def tiny_model(family="llama", tokenizer="bytes", labels=0, seed=0, **overrides):
    """The folder of a language model, or of a classifier with `labels` outputs. Do not edit it."""
    folder = tempfile.mkdtemp(prefix=f"{family}-", dir=ROOT)
    tiny_tokenizer(tokenizer).save_pretrained(folder)
    # Some families load any tokenizer through a class of their own, which adds tokens.
    vocabulary = transformers.AutoTokenizer.from_pretrained(
        folder, config=transformers.AutoConfig.for_model(family)
    )
    settings = {
        "vocab_size": len(vocabulary),
        "bos_token_id": vocabulary.bos_token_id,
        "eos_token_id": vocabulary.eos_token_id,
        "pad_token_id": vocabulary.pad_token_id,
        "init_std" if family == "opt" else "initializer_range": 0.1,
    }
    config = transformers.AutoConfig.for_model(family, **settings | FAMILIES[family] | overrides)
    torch.manual_seed(seed)
    if labels:
        config.num_labels = labels
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    vocabulary.save_pretrained(folder)
    return folder
