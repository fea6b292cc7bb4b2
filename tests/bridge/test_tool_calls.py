"""Sampled turns into messages. Each is written out as that family's models write it."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.bridge import Vocabulary, tool_calls
from actors.bridge.tool_calls import ToolCalls
from actors.config import PolicyConfig
from actors.errors import InputError
from tests.bridge.real_templates import encode, rendered, role, tool
from tests.tiny import tiny_model

TOOLS = [tool("weather")]
QUESTION = [{"role": "user", "content": "Rain?"}]
OSLO = {"name": "weather", "arguments": {"city": "Oslo"}}
TAGGED = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
XML = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"  # noqa: E501
HARMONY = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>"
with_vllm = pytest.mark.vllm("cpu")


@pytest.fixture
def no_vllm(monkeypatch):
    """As if it were not installed."""
    monkeypatch.setitem(sys.modules, "vllm", None)


def reader(name, **settings):
    return ToolCalls(role(name)[0], PolicyConfig(model=name, **settings))


def read(parser, response, messages=QUESTION, tools=TOOLS):
    prompt = rendered(messages, tools=tools, add_generation_prompt=True)
    return parser.parse(encode(prompt), encode(response), tools)


def parts(turn):
    assert turn.malformed is None
    calls = [call["function"] for call in turn.message.get("tool_calls", [])]
    return turn.message.get("reasoning_content"), turn.message["content"], calls


@pytest.mark.parametrize(
    ("name", "response", "expected"),
    [
        ("qwen2_5", f"Wait.\n{TAGGED}\n{TAGGED}<|im_end|>", (None, "Wait.", [OSLO, OSLO])),
        ("qwen2_5", " It is wet.\n<|im_end|>", (None, " It is wet.\n", [])),
        ("qwen3", f"<think>\nHm\n</think>\n\n{TAGGED}<|im_end|>", ("Hm", "", [OSLO])),
        ("qwen3", f"<think>\n{TAGGED}\n</think>\n\nNo<|im_end|>", (TAGGED, "No", [])),
        ("qwen3_thinking_2507", f"Perhaps {TAGGED}", (f"Perhaps {TAGGED}", "", [])),
        ("qwen3_5_think", f"Hm\n</think>\n\nWait.\n\n{XML}<|im_end|>", ("Hm", "Wait.", [OSLO])),
        ("nemotron_3_nano", f"Hm</think>\nWait.\n{XML}\n<|im_end|>", ("Hm", "Wait.", [OSLO])),
        (
            "gemma4",
            "<|channel>thought\nHm\n<channel|>"
            '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>',
            ("Hm", "", [OSLO]),
        ),
        (
            "gptoss",
            HARMONY + 'commentary to=functions.weather json<|message|>{"city":"Oslo"}<|call|>',
            ("Hm", "", [OSLO]),
        ),
        ("gptoss", f"{HARMONY}final<|message|>Wet<|return|>", ("Hm", "Wet", [])),
    ],
)
@pytest.mark.usefixtures("no_vllm")
def test_common_forms_are_read_without_vllm(name, response, expected):
    assert parts(read(reader(name), response)) == expected


@with_vllm
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("llama3_1", '{"name": "weather", "parameters": {"city": "Oslo"}}', '{"name": "weather",'),
        ("mistral_medium_3_5", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}', "[TOOL_CALLS]{}"),
        (
            "glm4moe",
            "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n</tool_call>",
            "<tool_call></tool_call>",
        ),
        (
            "lfm2_2_5",
            "<|tool_call_start|>[weather(city='Oslo')]<|tool_call_end|>",
            "<|tool_call_start|>[weather(city=]<|tool_call_end|>",
        ),
    ],
)
def test_other_forms_are_read_by_the_parser_of_vllm_that_fits(name, good, bad, capfd):
    parser = reader(name)
    assert parts(read(parser, good)) == (None, "", [OSLO])
    assert parts(read(parser, 'Ask {"name": "Bob"}')) == (None, 'Ask {"name": "Bob"}', [])
    assert "could not be parsed" in read(parser, bad).malformed
    assert "Traceback" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("{}", "no function's name"),
        ('{"name": "weather", "arguments": {"city": }}', "not valid JSON"),
        ('{"name": "weather", "arguments": [1]}', "need to be an object"),
        ("7", "no function's name"),
        ("", "not valid JSON"),
        pytest.param("[" * 5000, "not in the form of a call", id="nested"),
    ],
)
def test_a_bad_call_has_a_reason_and_the_turn_keeps_its_text_and_makes_no_call(call, cause):
    text = f"{TAGGED}<tool_call>{call}</tool_call>"
    message, malformed = read(reader("qwen2_5"), f"{text}<|im_end|>")
    assert message == {"role": "assistant", "content": text}
    assert cause in malformed


def test_a_call_that_the_parser_passes_over_is_malformed_too():
    assert read(reader("qwen3_coder"), "<tool_call>\nweather\n</tool_call><|im_end|>").malformed


def test_arguments_take_the_types_of_the_schema():
    days = tool("weather")
    days["function"]["parameters"]["properties"]["days"] = {"type": "integer"}
    response = XML.replace("Oslo", "12\n</parameter>\n<parameter=days>\n12")
    (call,) = parts(read(reader("qwen3_coder"), response, tools=[days]))[2]
    assert call["arguments"] == {"city": "12", "days": 12}


def test_ids_are_nine_letters_and_digits_and_repeat_only_with_the_whole_turn():
    def ids(messages):
        turn = read(reader("qwen2_5"), TAGGED * 2, messages)
        return [call["id"] for call in turn.message["tool_calls"]]

    first, later = ids(QUESTION), ids(QUESTION * 2)
    assert first == ids(QUESTION)
    assert len({*first, *later}) == 4
    assert all(len(each) == 9 and each.isalnum() for each in first + later)


@pytest.mark.usefixtures("no_vllm")
def test_a_tokenizers_own_response_template_is_used(monkeypatch):
    calls = {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>\w+)\[ARGS\]",
        "close": "</s>",
        "content": "json",
        "repeats": True,
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    with pytest.raises(InputError, match=r"\[TOOL_CALLS\]look_up.*Install vLLM.*tool_messages"):
        reader("mistral_medium_3_5")
    template = {"start_anchor": "[/INST]", "fields": {"tool_calls": calls, "content": {}}}
    monkeypatch.setattr(role("mistral_medium_3_5")[0].tokenizer, "response_template", template)
    response = '[THINK]Hm[/THINK]Wait.[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}</s>'
    assert parts(read(reader("mistral_medium_3_5"), response)) == ("Hm", "Wait.", [OSLO])


@pytest.mark.usefixtures("no_vllm")
def test_a_template_without_calls_needs_them_as_text():
    with pytest.raises(InputError, match=r"leaves out a tool call.*tool_messages to text"):
        reader("smollm2")
    parser = reader("smollm2", tool_messages="text")
    assert parts(read(parser, f"{TAGGED}<|im_end|>")) == (None, "", [OSLO])


@pytest.mark.parametrize("family", ["bpe", "pieces"])
@pytest.mark.usefixtures("no_vllm")
def test_a_tiny_model_calls_tools_in_tags(family):
    config = PolicyConfig(model=tiny_model("llama", family), tool_messages="text")
    vocabulary = Vocabulary.load("policy", config)
    actions = [*vocabulary.segmenter.encode_more(TAGGED), vocabulary.end_ids[0]]
    assert parts(ToolCalls(vocabulary, config).parse([5], actions, TOOLS)) == (None, "", [OSLO])


@with_vllm
def test_a_named_parser_has_to_exist_and_to_fit():
    parser = reader("qwen2_5", tool_parser="hermes")
    assert (parser.parser_name, parts(read(parser, TAGGED))) == ("hermes", (None, "", [OSLO]))
    with pytest.raises(InputError, match=r"tool_parser: found no vLLM parser 'hermit'.* hermes,"):
        reader("qwen2_5", tool_parser="hermit")
    with pytest.raises(InputError, match="tool_parser: pythonic does not read a tool call"):
        reader("qwen2_5", tool_parser="pythonic")


def test_vllm_is_not_asked_when_transformers_suffices(monkeypatch):
    monkeypatch.setattr(tool_calls, "vllm_parsers", lambda _: pytest.fail("vLLM was imported"))
    assert parts(read(reader("qwen3"), TAGGED))[2] == [OSLO]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gptoss"])
def test_any_turn_gives_a_message_that_its_template_takes(name):
    parser = reader(name)
    pieces = [TAGGED, XML, HARMONY, "<tool_call>", "</tool_call>", "<think>", "</think>", "{", "}"]
    pieces += ['"name": "\\ud800"', " to=functions.f<|message|>", "<|call|>", "<|im_end|>", "é"]

    @settings(max_examples=60, derandomize=True, deadline=None)
    @given(st.lists(st.sampled_from(pieces), max_size=8), st.integers(0, 3))
    def check(chosen, cut):
        ids = encode("".join(chosen))
        message, malformed = parser.parse([5], ids[: len(ids) - cut], TOOLS)
        assert not (malformed and "tool_calls" in message)
        assert "Rain?" in rendered([*QUESTION, message]).encode().decode()

    check()
