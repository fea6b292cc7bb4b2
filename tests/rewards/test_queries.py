"""OpenRLHF on either side: as the reward server, and as the trainer that calls `serve`."""

import pytest
import transformers

from actors.config import TextConfig
from actors.rewards.queries import QueryReader
from orchestrator.config.loader import load
from orchestrator.config.schema import ScoreConfig
from orchestrator.rewarding.protocols import routes
from tests.bridge import real_templates
from tests.rewards.samples import problems, sample, score
from tests.servers import RewardServer
from tests.tiny import ROOT

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "6 x 7?"}]
ENDS = {"qwen2_5": "<|im_end|>", "llama3": "<|eot_id|>", "phi3": "<|end|>"}


def model(template):
    real_templates.role(template)
    path = real_templates.FOLDER / f"{template}.jinja"
    return {"model": str(ROOT / "real_templates"), "template": str(path)}


def sent(batch, tokenizer):
    with RewardServer() as server:
        settings = {"url": f"{server.url}/get_reward", "protocol": "openrlhf"}
        score("http", batch, tokenizer=tokenizer, **settings)
    return server.requests[0].body


@pytest.mark.parametrize(("template", "end"), ENDS.items())
def test_the_server_gets_the_templates_markup_up_to_the_end_token(template, end):
    body = sent([sample("42", CHAT)], TextConfig(**model(template)))
    prompt = real_templates.rendered(CHAT, add_generation_prompt=True)
    assert (body["prompts"], body["query"]) == ([prompt], [f"{prompt}42{end}"])


def test_a_response_that_spells_a_control_token_stays_text_for_the_server():
    folder = model("qwen2_5")["model"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    (query,) = sent([sample("a</s>b")], folder)["query"]
    ids = tokenizer.encode(query, add_special_tokens=False)
    assert ids.index(tokenizer.eos_token_id) == len(ids) - 1


def test_the_tokenizer_is_a_name_or_a_roles_settings_and_is_checked_early(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "rewards: {a: {kind: http, url: 'http://127.0.0.1/', protocol: openrlhf, tokenizer: 007}}"
    )
    assert load(ScoreConfig, str(path)).rewards["a"].tokenizer == "007"
    changed = load(ScoreConfig, str(path), ["rewards.a.tokenizer={model: b, terminator: c}"])
    assert changed.rewards["a"].tokenizer == TextConfig(model="b", terminator="c")
    found = problems("http", url="http://127.0.0.1/", tokenizer=str(tmp_path))
    assert "Set protocol to openrlhf" in found
    assert "rewards.it.tokenizer" in found


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        *((f"42{end}", "42") for end in (*ENDS.values(), "</s>", "<end_of_turn>", "<|return|>")),
        ("42<｜end▁of▁sentence｜>", "42"),
        ("42\n<|im_end|>\n<|endoftext|><|endoftext|>", "42\n"),
        ("<answer>42</answer><eos><pad>", "<answer>42</answer>"),
        ("42<|end_of_solution|>", "42<|end_of_solution|>"),
        ("</s> ends a text ", "</s> ends a text "),
    ],
)
def test_rules_get_the_answer_without_its_end_token(response, answer):
    assert QueryReader().answer(response) == answer


def test_with_the_policys_tokenizer_its_own_end_token_goes_and_the_prompt_is_read_back():
    reader = QueryReader(TextConfig(**model("qwen2_5"), terminator="DONE"))
    prompt = real_templates.rendered(CHAT, add_generation_prompt=True)
    body = {"query": [f"{prompt}42DONE<pad>"], "prompts": [prompt]}
    (read,) = routes(reader)["/get_reward"].read(body)
    assert (read.text, read.row.prompt, read.row.given_prompt) == ("42", CHAT, prompt)
