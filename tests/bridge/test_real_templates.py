"""Conversations through real chat templates. What transformers renders is the expected value."""

import contextlib
import itertools
import json

import pytest

from actors.bridge import (
    CriticCodec,
    PolicyCodec,
    ReferenceCodec,
    Row,
    ScorerCodec,
    SupervisedCodec,
    Transcript,
)
from actors.bridge.markup import Markup
from actors.bridge.messages import BadMessage
from actors.config import RolloutConfig
from actors.errors import InputError
from tests.bridge.real_templates import NAMES, call, decode, encode, rendered, role, source, tool
from tests.bridge.vocabularies import chat

TOOLS = [tool("weather")]
ASK = {"role": "user", "content": "ASK"}
ANSWER = {"role": "assistant", "content": "ANSWER"}
CALL = {"role": "assistant", "content": "", "tool_calls": [call("weather", "OSLO")]}
RESULT = {"role": "tool", "content": "RESULT", "name": "weather", "tool_call_id": "abc123xyz"}
DEMONSTRATIONS = {
    "plain": (chat("ASK", "FIRST", "ASK again", "ANSWER"), [], ["FIRST", "ANSWER"]),
    "reasoning": ([ASK, ANSWER | {"reasoning_content": "THOUGHT"}], [], ["THOUGHT", "ANSWER"]),
    "call": ([ASK, CALL], TOOLS, ["OSLO"]),
    "result": ([ASK, CALL, RESULT, ANSWER], TOOLS, ["OSLO", "ANSWER"]),
}


def policy(name, stop=(), **settings):
    return PolicyCodec(*role(name, **settings), RolloutConfig(max_new_tokens=64, stop=list(stop)))


def renderings(messages, tools):
    """Of the messages in each form that some model's card asks for, if the template takes it."""
    for parts, as_json, as_null in itertools.product((False, True), repeat=3):
        turns = json.loads(json.dumps(messages))
        for turn in turns:
            if "reasoning_content" in turn:
                turn["thinking"] = turn["reasoning"] = turn["reasoning_content"]
            if parts:
                turn["content"] = [{"type": "text", "text": turn["content"]}]
            for each in turn.get("tool_calls", []):
                turn["content"] = None if as_null else turn["content"]
                if as_json:
                    each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
        with contextlib.suppress(Exception):
            yield rendered(turns, tools=tools or None)


@pytest.mark.parametrize("name", NAMES)
def test_sft_trains_on_the_templates_own_rendering_or_refuses_what_it_leaves_out(name):
    codec = SupervisedCodec(*role(name))
    for kind, (messages, tools, said) in DEMONSTRATIONS.items():
        parts = [*said, *["Looks it up"] * bool(tools), *["RESULT"] * (RESULT in messages)]
        whole = (text for text in renderings(messages, tools) if all(p in text for p in parts))
        if not (first := next(whole, None)):
            with pytest.raises(InputError, match=r"chat template (leaves out|fails on).*[Ss]et "):
                codec.encode(messages[:-1], messages[-1], tools)
            continue
        tokens = codec.encode(messages[:-1], messages[-1], tools)
        text, learnt = decode(tokens.ids), decode(tokens.ids[tokens.reads + 1])
        # It ends where a model stops. If the template writes no such token, the end of text does.
        assert any(
            own.startswith(text) or text == own.rstrip() + "</s>"
            for own in itertools.chain([first], whole)
        ), kind
        assert tokens.ids.tolist() == encode(text), kind
        assert tokens.reads[-1] == len(tokens.ids) - 2, kind
        assert all(part in learnt for part in said), kind
        assert not any(part in learnt for part in ("ASK", "RESULT", "Looks it up")), kind


def test_an_earlier_turn_is_learnt_with_its_end_where_the_last_turn_ends_otherwise():
    vocabulary, config = role("olmo3_instruct")
    vars(vocabulary)["end_ids"] = tuple(encode("</s><|im_end|>"))
    tokens = SupervisedCodec(vocabulary, config).encode(chat("ASK", "FIRST", "ASK"), "ANSWER")
    assert decode(tokens.ids[tokens.reads + 1]) == "FIRST<|im_end|>ANSWER</s>"


def test_reasoning_in_the_text_is_learnt_though_the_template_strips_it_from_history():
    codec = SupervisedCodec(*role("deepseek_r1_distill"))
    tokens = codec.encode("ASK", "<think>\nTHOUGHT\n</think>\n\nANSWER")
    opening = rendered([ASK], add_generation_prompt=True)
    assert decode(tokens.ids).startswith(opening + "THOUGHT\n</think>\n\nANSWER")


def test_tools_calls_results_and_template_args_reach_every_role():
    settings = {"template_args": {"enable_thinking": False}}
    row = Row([ASK, CALL, RESULT], tools=TOOLS)
    sample = policy("qwen3", **settings).from_text(row, "ANSWER")
    opening = rendered(row.prompt, tools=TOOLS, add_generation_prompt=True, enable_thinking=False)
    assert opening != rendered(row.prompt, tools=TOOLS, add_generation_prompt=True)
    assert sample.prompt_ids.tolist() == encode(opening)

    foreign = Transcript(row, sample.response, ends=sample.ends)
    critic = CriticCodec(*role("qwen3", **settings), 64).encode(foreign)
    reference, _ = ReferenceCodec(*role("qwen3", **settings), "other").encode(foreign)
    assert decode(critic.ids) == opening + "ANSWER"
    assert decode(reference.ids) == opening + "ANSWER<|im_end|>"
    scored = ScorerCodec(*role("gptoss", template_args={"reasoning_effort": "low"})).encode(foreign)
    whole = rendered([*row.prompt, ANSWER], tools=TOOLS, reasoning_effort="low")
    assert "Reasoning: low" in whole
    assert scored.ids.tolist() == encode(whole)


def test_a_template_that_knows_no_tools_takes_them_as_text_when_told_to():
    prompt = [ASK, CALL, RESULT]
    with pytest.raises(InputError, match="Set tool_messages to text"):
        policy("gemma3").check(prompt, TOOLS)
    shown = decode(policy("gemma3", tool_messages="text").encode_prompt(prompt, 999, TOOLS).ids)
    assert all(part in shown for part in ("Looks it up", "OSLO", "RESULT"))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gptoss", "gemma4", "llama3_1"])
def test_no_part_of_a_conversation_can_spell_a_control_token(name):
    codec = policy(name)
    controls = codec.vocabulary.segmenter.controls

    def markup(text):
        calling = CALL | {"tool_calls": [call("weather", text)], "reasoning_content": text}
        prompt = [*chat(text, system=text), calling, RESULT | {"content": text}]
        ids = codec.encode_prompt(prompt, 20_000, [tool("weather", text)]).ids
        return [index for index in ids.tolist() if index in controls.values()]

    assert markup(" ".join(token for token in controls if token in source(name))) == markup("x")


def test_a_cut_prompt_keeps_its_tools_and_each_call_with_its_result():
    codec = policy("qwen3")
    earlier = [CALL | {"tool_calls": [call("weather", "ROME")]}, RESULT]
    expected = encode(rendered([ASK, CALL, RESULT], tools=TOOLS, add_generation_prompt=True))
    prompt = [*chat("old", "older"), ASK, *earlier, CALL, RESULT]
    assert codec.encode_prompt(prompt, len(expected) + 20, TOOLS).ids.tolist() == expected


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "mistral", "llama3", "deepseek_r1_distill"])
def test_the_policy_continues_a_last_assistant_turn_and_a_scorer_reads_all_of_it(name):
    row = Row(chat("ASK", "Sure,"))
    sample = policy(name).from_text(row, " yes")
    assert sample.prompt_ids.tolist() == encode(rendered(row.prompt, continue_final_message=True))
    assert sample.text == " yes"
    scored = ScorerCodec(*role(name)).encode(sample)
    assert scored.ids.tolist() == encode(rendered(chat("ASK", "Sure, yes")))


REASONED = "<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("written", "reasoning", "answer", "finish"),
    [
        (f"{REASONED}{FINAL}ANSWER<|return|>", "THOUGHT", "ANSWER", "eos"),
        (f"{FINAL}ANSWER<|return|>", None, "ANSWER", "eos"),
        ("<|channel|>analysis<|message|>It is 4", "It is 4", "", "length"),
        (f"{REASONED}{FINAL}naïve STOP", "THOUGHT", "naïve ", "stop"),
    ],
)
def test_a_reasoning_channel_is_kept_apart_from_the_answer(written, reasoning, answer, finish):
    codec = policy("gptoss", stop=["STOP"])
    actions = encode(written)
    assert not set(actions[:-1]) & set(codec.stop_ids)
    sample = codec.transcript(Row("ASK"), codec.encode_prompt("ASK", 999).ids, actions)
    assert (sample.message.get("reasoning_content"), sample.text) == (reasoning, answer)
    assert sample.finish == finish


def test_a_reward_model_gets_another_models_reasoning_in_its_own_markup():
    codec = policy("gptoss")
    actions = encode(f"{REASONED}{FINAL}ANSWER<|return|>")
    sample = codec.transcript(Row("ASK"), codec.encode_prompt("ASK", 999).ids, actions)
    scored = ScorerCodec(*role("qwen3")).encode(sample)
    assert scored.ids.tolist() == encode(rendered([ASK, ANSWER | {"reasoning_content": "THOUGHT"}]))


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "deepseek_r1_distill", "smollm2"])
@pytest.mark.parametrize("messages", [chat("ASK it"), chat("A", "B", "C\n\nD", system="Be kind")])
def test_a_prompt_in_the_policys_markup_is_read_back_into_its_messages(name, messages):
    markup = Markup(*role(name))
    text = rendered(messages, add_generation_prompt=True)
    assert markup.holds(text)
    assert markup.read(text) == messages


def test_markup_that_the_template_would_not_write_is_refused_with_the_fix():
    markup = Markup(*role("qwen3"))
    text = "<|im_start|>narrator\nOnce<|im_end|>\n<|im_start|>assistant\n"
    assert markup.holds(text)
    with pytest.raises(BadMessage, match=r"would wrap it again.*list of \{role, content\}"):
        markup.read(text)
    assert not markup.holds("What does <|im_start|> mean, and <|im_end|>?")
