"""Folders with the shapes of the recipes' models: a config and a tiny tokenizer, and no weights."""

import functools
import re
import tempfile
from typing import NamedTuple

import transformers

from orchestrator.config.loader import RECIPES
from tests.runs import command
from tests.tiny import ROOT, tiny_tokenizer


class Published(NamedTuple):
    family: str
    billions: float
    """Of parameters, as its makers count them."""
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    max_position_embeddings: int
    tie_word_embeddings: bool = False


SMALL, LARGE, HUGE = "Qwen/Qwen3-4B-Instruct-2507", "Qwen/Qwen3-8B", "Qwen/Qwen3-32B"
LARGEST = "meta-llama/Llama-3.3-70B-Instruct"
SCORER = "Skywork/Skywork-Reward-V2-Llama-3.1-8B"
MODELS = {
    SMALL: Published("qwen3", 4.0, 2560, 9728, 36, 32, 8, 151936, 262144, True),
    LARGE: Published("qwen3", 8.2, 4096, 12288, 36, 32, 8, 151936, 40960),
    HUGE: Published("qwen3", 32.8, 5120, 25600, 64, 64, 8, 151936, 40960),
    LARGEST: Published("llama", 70.6, 8192, 28672, 80, 64, 8, 128256, 131072),
    "Qwen/Qwen2.5-32B": Published("qwen2", 32.8, 5120, 27648, 64, 40, 8, 152064, 131072),
    "allenai/OLMo-2-0425-1B-Instruct": Published(
        "olmo2", 1.5, 2048, 8192, 16, 16, 16, 100352, 4096
    ),
    SCORER: Published("llama", 7.5, 4096, 14336, 32, 32, 8, 128256, 131072),
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}{% if enable_thinking %}hm{% endif %}"
)
CLUSTERS = {
    path.stem: found[1]
    for path in sorted(RECIPES.glob("*.yaml"))
    if (found := re.match(r"# Cluster: (\S+)", path.read_text()))
}


@functools.cache
def published(name):
    sizes, folder = MODELS[name]._asdict(), tempfile.mkdtemp(dir=ROOT)
    family, _ = sizes.pop("family"), sizes.pop("billions")
    config = transformers.AutoConfig.for_model(family, head_dim=128, **sizes)
    if name == SCORER:
        config.architectures, config.num_labels = ["LlamaForSequenceClassification"], 1
    config.save_pretrained(folder)
    tokenizer = tiny_tokenizer("bytes")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def run_check(capsys, *arguments, status=0):
    """All that `parley check` prints, in this process."""
    command("check", *arguments, status=status)
    return "".join(capsys.readouterr())
