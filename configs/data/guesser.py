"""Writes the model of the `guess` recipe: two layers of random weights, and 16 tokens."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = ["<unk>", "</s>", "<user>", "<you>", *"1234567", "guess", "higher", "lower", "right", " "]
TEMPLATE = (
    "{% for message in messages %}{{ '<you>' if message.role == 'assistant' else '<user>' }}"
    "{{ message.content }}</s>{% endfor %}{% if add_generation_prompt %}<you>{% endif %}"
)

if __name__ == "__main__":
    folder = Path(__file__).with_suffix("")
    words = Tokenizer(models.Unigram([(word, -1.0) for word in WORDS], unk_id=0))
    words.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(
        tokenizer_object=words,
        unk_token="<unk>",
        eos_token="</s>",
        additional_special_tokens=["<user>", "<you>"],
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=128,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=1,
    )
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
