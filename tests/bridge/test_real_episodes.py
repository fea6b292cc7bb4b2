"""Episodes through real chat templates. What transformers renders is the expected value."""

import pytest

from actors.bridge import CriticCodec, ReferenceCodec, Row, ScorerCodec
from actors.errors import InputError
from tests.bridge import vocabularies as v
from tests.bridge.episodes import chain, play
from tests.bridge.real_templates import NAMES, call, decode, encode, rendered, role, source
from tests.bridge.test_real_templates import ANSWER, ASK, CALL, RESULT, TOOLS, policy, renderings

OBSERVED = {"role": "user", "content": "OBSERVED"}
TWO_CALLS = CALL | {"tool_calls": [call("weather", "ROME"), call("weather", "OSLO")]}
SECOND = RESULT | {"content": "SECOND"}
WRITTEN = '<tool_call>\n{"name": "weather", "arguments": {"city": "OSLO"}}\n</tool_call>'


def foreign_episode(*messages):
    return v.policy("bytes").from_messages(Row([ASK], tools=TOOLS), list(messages))


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("_training")][::3])
def test_after_a_turn_that_was_cut_off_comes_all_that_the_template_writes(name):
    codec = policy(name)
    codec.check_episode()
    episode, _ = play(codec, chain(([ASK], encode("ANSWER")), ([OBSERVED], [9])))
    whole = decode(codec.encode_prompt([ASK, ANSWER, OBSERVED], 20_000).ids)
    assert decode(episode.prompt_ids) == whole.partition("ANSWER")[2]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_reasoning_that_the_template_strips_from_history_stays_as_it_was_sampled(name):
    codec, thought = policy(name), "<think>\nTHOUGHT\n</think>\n\nANSWER"
    end = rendered([ASK, ANSWER]).partition("ANSWER")[2].strip()
    episode, shown = play(codec, chain(([ASK], encode(thought + end)), ([OBSERVED], [9])))
    history = [ASK, ANSWER | {"content": thought}, OBSERVED]
    again = rendered(history, add_generation_prompt=True)
    assert "THOUGHT" not in again
    opening = rendered([ASK], add_generation_prompt=True)
    assert shown[1] == encode(opening + thought + again.partition("ANSWER")[2])
    assert codec.encode(episode).ids.tolist() == [*shown[1], 9]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "gemma4", "mistral"])
def test_two_results_in_a_row_get_the_ids_that_the_template_gives_both_together(name):
    codec, messages = policy(name, tool_messages="keep"), [TWO_CALLS, RESULT, SECOND]
    try:
        codec.check_episode(TOOLS)
    except InputError:
        codec = policy(name, tool_messages="text")
        codec.check_episode(TOOLS)
    first, second = codec.from_messages(Row([ASK], tools=TOOLS), [*messages, ANSWER]).turns
    whole = decode(codec.encode_prompt([ASK, *messages], 20_000, TOOLS).ids)
    played = decode([*first.action_ids, *second.prompt_ids])
    assert played.partition("ROME")[2] == whole.partition("ROME")[2]
    assert "SECOND" in played


@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_a_result_is_written_for_its_call_and_also_for_a_call_that_was_not_parsed(name):
    codec = policy(name)
    first, second = codec.from_messages(Row([ASK], tools=TOOLS), [CALL, RESULT, ANSWER]).turns
    whole = rendered([ASK, CALL, RESULT], tools=TOOLS, add_generation_prompt=True)
    assert whole.endswith(decode([*first.action_ids, *second.prompt_ids]))
    for parsed in (None, TWO_CALLS):  # Neither template takes two calls.
        moves = chain(([ASK], first.action_ids.tolist(), parsed), ([RESULT], [9]))
        assert play(codec, moves, TOOLS)[0].prompt_ids.tolist() == second.prompt_ids.tolist()


@pytest.mark.parametrize(
    ("name", "stop", "appended"),
    [
        ("gptoss", "<|return|>", "<|start|>user<|message|>OBSERVED<|end|><|start|>assistant"),
        ("glm4moe", "<|user|>", "\nOBSERVED<|assistant|>"),
        ("glm4moe", "</s>", "<|user|>\nOBSERVED<|assistant|>"),
    ],
)
def test_a_stop_token_stands_for_the_end_of_a_turn_but_not_for_another_header(name, stop, appended):
    moves = chain(([ASK], encode(f"ANSWER{stop}")), ([OBSERVED], [9]))
    assert decode(play(policy(name, stop=[stop]), moves)[0].prompt_ids) == appended


def test_a_turn_may_follow_a_turn_with_nothing_observed():
    episode, _ = play(policy("qwen3"), chain(([ASK], encode("ANSWER<|im_end|>")), ([], [9])))
    assert decode(episode.prompt_ids) == "\n<|im_start|>assistant\n"


def test_a_foreign_critic_and_reference_read_calls_and_results_in_their_own_template():
    episode = foreign_episode(CALL, RESULT, ANSWER)
    vocabulary, config = role("qwen2_5")
    whole = rendered([ASK, CALL, RESULT, ANSWER], tools=TOOLS)
    tokens, _ = ReferenceCodec(vocabulary, config, "other").encode(episode)
    assert decode(tokens.ids) + "\n" == whole
    assert decode(tokens.ids[tokens.reads + 1]) == f"{WRITTEN}<|im_end|>ANSWER<|im_end|>"
    assert decode(CriticCodec(vocabulary, config, 99).encode(episode).ids) + "<|im_end|>\n" == whole


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3_1"])
def test_e5_a_reward_model_reads_calls_and_results_in_its_own_template(name):
    codec, messages = ScorerCodec(*role(name)), [CALL, RESULT, ANSWER, OBSERVED, ANSWER]
    codec.check_episode(TOOLS)
    read = decode(codec.encode(foreign_episode(*messages)).ids)
    assert read == next(renderings([ASK, *messages], TOOLS))


@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_a_reward_model_whose_template_takes_one_call_reads_two_as_text(name):
    episode = foreign_episode(TWO_CALLS, RESULT, SECOND, TWO_CALLS)
    read = decode(ScorerCodec(*role(name)).encode(episode).ids)
    assert [read.count(part) for part in ("ROME", "OSLO", "RESULT", "SECOND")] == [2, 2, 1, 1]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4", "llama3_1"])
def test_e6_neither_a_result_nor_the_name_of_a_call_can_spell_a_control_token(name):
    codec = policy(name)
    controls = codec.vocabulary.segmenter.controls

    def markup(text):
        calling = CALL | {"tool_calls": [call(text, text)]}
        observed = [RESULT | {"content": text, "name": text}]
        episode, _ = play(codec, chain(([ASK], [9], calling), (observed, [9])), TOOLS)
        return [index for index in episode.prompt_ids.tolist() if index in controls.values()]

    assert markup(" ".join(token for token in controls if token in source(name))) == markup("x")
