"""The recipes for clusters: each fits the one that it states, and its settings train."""

import json
import math
import re

import pytest
import yaml

from actors.bridge import Vocabulary
from actors.config import ModelConfig
from actors.dry_load import dry_load, shape_of
from orchestrator.config.loader import RECIPES
from tests.plan.published import CLUSTERS, MODELS, SCORER, TEMPLATE, published, run_check
from tests.runs import RULES, InProcess, merged
from tests.tiny import tiny_model

TINY = {
    "qwen2": lambda: tiny_model("qwen2", "bpe", max_position_embeddings=256),
    "qwen3": lambda: tiny_model("qwen2", "bpe", max_position_embeddings=256),
    "olmo2": lambda: tiny_model("gpt_neox", "pieces", max_position_embeddings=256),
    "llama": lambda: tiny_model("llama", "bpe", max_position_embeddings=256),
    "scorer": lambda: tiny_model("llama", "bytes", labels=1, max_position_embeddings=256),
}


def recipe(name):
    """Its settings, and the sections of those that name a model."""
    settings = yaml.safe_load((RECIPES / f"{name}.yaml").read_text())
    sections = (
        *settings.values(),
        *settings.get("rewards", {}).values(),
        *settings.get("teachers", {}).values(),
    )
    return settings, [each for each in sections if "model" in each]


def test_there_is_a_recipe_for_one_gpu_one_node_and_several():
    assert set(CLUSTERS.values()) == {"1x1x24GB", "1x8xH100", "2x8xH100", "4x8xH100", "8x8xH100"}
    assert MODELS[recipe("70b-four-nodes")[0]["policy"]["model"]].billions > 70
    assert recipe("32b-long")[0]["rollout"]["max_new_tokens"] > 32_000


@pytest.mark.parametrize("name", MODELS)
def test_the_stand_in_configs_have_the_published_number_of_parameters(name):
    role, config = "rewards.r" if name == SCORER else "policy", ModelConfig(model=published(name))
    shape = shape_of(dry_load(role, config, Vocabulary.load(role, config)))
    assert round(shape.parameters / 1e9, 1) == MODELS[name].billions


@pytest.mark.parametrize("name", CLUSTERS)
def test_a_recipe_fits_its_cluster_with_room_to_spare(name, tmp_path, capsys):
    """Without the data, every prompt counts as the longest allowed."""
    settings, models = recipe(name)
    for each in models:
        each["model"] = published(each["model"])
    if "environment" in settings:
        settings["environment"]["functions"] = [f"{RECIPES}/tools.py:calculator"]
    settings["data"] |= {"train": "/cluster/rows.jsonl", "eval": None}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(settings))
    cluster = "--cluster", CLUSTERS[name], "--host-memory", "1TiB"
    output = run_check(capsys, tmp_path / "recipe.yaml", *cluster)
    rows = re.findall(r"^node.*GPUs? [\d-]+((?: +\d+\.\d)+) *$", output, re.MULTILINE)
    assert rows
    for *peaks, size in (map(float, row.split()) for row in rows):
        assert size / 3 < max(peaks) < 0.95 * size


@pytest.mark.parametrize("name", CLUSTERS)
def test_a_recipes_settings_train_tiny_models(name, tmp_path):
    settings, models = recipe(name)
    for each in models:
        family = "scorer" if each["model"] == SCORER else MODELS[each["model"]].family
        each |= {"model": TINY[family](), "template": TEMPLATE}
    columns = re.findall(r"{{ (\w+) }}", settings["data"].get("prompt_template", "{{ prompt }}"))
    rows = ({columns[0]: f"{n} + 1?", "answer": str(n + 1)} for n in range(4))
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings["data"] |= {"train": str(data), "eval": str(data)}
    small = {
        "run": {"dir": str(tmp_path / "run"), "steps": 2},
        "data": {"prompts_per_step": 2, "max_prompt_tokens": 128},
        "rollout": {"engine": "transformers", "tensor_parallel": 1, "max_new_tokens": 4},
        "algorithm": {"critic_warmup_steps": 1} if "critic" in settings else {},
    }
    if "sequence_parallel" in settings["policy"]:  # A tiny model has two heads.
        small["policy"] = {"sequence_parallel": 2}
    if settings["algorithm"].get("drop_ties"):  # A tiny model solves nothing, so all would tie.
        (tmp_path / "rules.py").write_text(RULES)
        small["rewards"] = {"correct": {"function": f"{tmp_path}/rules.py:letters", "workers": 1}}
        small["algorithm"] = {"overlong_penalty": {"buffer": 2}}
        small["eval"] = {"samples_per_prompt": 2}
    if "environment" in settings:  # The tool's schema takes room.
        roomy = tiny_model("qwen2", "bpe", max_position_embeddings=1024)
        small["policy"] = {"model": roomy, "tool_messages": "text"}
        small["environment"] = {"functions": [f"{RECIPES}/tools.py:calculator"]}
        small["data"]["max_prompt_tokens"] = 256
    run = InProcess(merged(settings, small)).finish()
    assert run.column("step") == [1, 2]
    assert math.isfinite(run.lines("metrics")[-1]["policy/grad_norm"])
    assert [line["step"] for line in run.lines("evals")] == [0, 2]
    assert (run.dir / "policy/model.safetensors").is_file()
