"""From rows as people have them to whole conversations."""

import json

import pyarrow.parquet
import pytest

from actors.bridge import Transcript, Vocabulary
from actors.bridge.markup import Markup
from actors.config import TextConfig
from actors.errors import InputError
from orchestrator.config.data import PromptConfig
from orchestrator.data import Prompting, load_demonstrations, load_pairs, load_prompts
from tests.bridge.real_templates import call, tool
from tests.bridge.vocabularies import chat, load
from tests.rewards.samples import score, values
from tests.tiny import tiny_model

CHATML = (
    "<|im_start|>system\nBe kind<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
)


def one(loader, path, markup=None, **settings):
    (example,) = loader(path, prompting=Prompting.of(PromptConfig(**settings), markup))
    return example


@pytest.fixture
def markup():
    return Markup(load("smollm"), TextConfig())


def test_system_and_template_build_the_prompt_in_every_stage_and_leave_the_columns(jsonl):
    path = jsonl([{"q": "2+2?", "n": 1, "response": "4", "chosen": "4", "rejected": "5"}])
    settings = {"system": "Think.", "prompt_template": "Q{{ n }}: {{ q }}"}
    rows = [one(load_prompts, path, **settings)]
    rows += [one(loader, path, **settings).row for loader in (load_demonstrations, load_pairs)]
    assert [row.prompt for row in rows] == [chat("Q1: 2+2?", system="Think.")] * 3
    assert [row.columns["q"] for row in rows] == ["2+2?"] * 3


def test_a_rows_own_system_message_wins(jsonl):
    rows = [{"prompt": chat("Hi", system="Mine")}, {"prompt": "Hi", "system": "Mine"}]
    loaded = load_prompts(jsonl(rows), prompting=Prompting.of(PromptConfig(system="Usual")))
    assert [row.prompt for row in loaded] == [chat("Hi", system="Mine")] * 2


def test_a_column_is_a_value_and_never_a_template(jsonl):
    row = one(load_prompts, jsonl([{"q": "{{ 7 * 7 }} <b>"}]), prompt_template="{{ q }}")
    assert row.prompt == "{{ 7 * 7 }} <b>"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ questoin }}", r"'questoin' is undefined. The row has \['q', 'hint', 'blank'\]"),
        ("{{ q }} {{ hint }}", "null"),
        ("{{ q.__class__.__name__ }}", "unsafe"),
        ("{{ q.title }}", "prints a method"),
        ("{{ q", "line 1"),
        ("Q: {{ blank }}", r"\['blank'\], which the row has empty"),
        ("Q: {q}", "names no column"),
    ],
)
def test_a_template_that_cannot_give_the_prompt_is_refused_with_the_cause(jsonl, template, cause):
    with pytest.raises(InputError, match=f"data.prompt_template.*{cause}"):
        one(
            load_prompts, jsonl([{"q": "Hi", "hint": None, "blank": " "}]), prompt_template=template
        )


def test_other_wording_is_other_data_to_a_resumed_run(jsonl):
    path = jsonl([{"prompt": "Hi"}])
    wordings = [{}, {"system": "A"}, {"system": "B"}, {"prompt_template": "{{ prompt }}?"}]
    loaded = (load_prompts(path, prompting=Prompting.of(PromptConfig(**each))) for each in wordings)
    assert len({rows.digest() for rows in loaded}) == 4


@pytest.mark.parametrize(("given", "prompt"), [("2, 1", "Sort.\n\n2, 1"), ("", "Sort.")])
def test_alpacas_input_is_part_of_the_prompt(jsonl, given, prompt):
    path = jsonl([{"instruction": "Sort.", "input": given, "output": "1, 2"}])
    example = one(load_demonstrations, path)
    assert (example.row.prompt, example.response) == (prompt, "1, 2")
    assert [row.prompt for row in load_prompts(path, "instruction")] == [prompt]
    renamed = {"path": path, "rename": {"instruction": "prompt", "output": "response"}}
    assert one(load_demonstrations, renamed).row.prompt == prompt


def test_beside_another_prompt_input_is_an_ordinary_column(jsonl):
    row = one(load_prompts, jsonl([{"prompt": "Write a sorter.", "input": "2, 1"}]))
    assert (row.prompt, row.columns) == ("Write a sorter.", {"input": "2, 1"})


def test_sharegpts_system_tools_and_calls_are_read(jsonl):
    turns = [
        {"from": "human", "value": "Rain?"},
        {"from": "function_call", "value": '{"name": "weather", "arguments": {"city": "Oslo"}}'},
        {"from": "observation", "value": "wet"},
        {"from": "gpt", "value": "Yes"},
    ]
    tools = json.dumps([tool("weather")["function"]])
    path = jsonl([{"conversations": turns, "system": "Be kind", "tools": tools}])
    example = one(load_demonstrations, path)
    called = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    assert example.row.prompt == [
        *chat("Rain?", system="Be kind"),
        {"role": "assistant", "content": "", "tool_calls": [called]},
        {"role": "tool", "content": "wet"},
    ]
    assert (example.row.tools, example.response) == ([tool("weather")], "Yes")


def test_openais_null_content_and_arguments_as_text_are_read_with_the_reasoning(jsonl):
    written = call("weather", "Oslo")
    written["function"]["arguments"] = '{"city": "Oslo"}'
    turn = {"role": "assistant", "content": None, "tool_calls": [written], "thinking": "Hm"}
    example = one(load_demonstrations, jsonl([{"messages": [*chat("Rain?"), turn]}]))
    assert example.response == {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Hm",
        "tool_calls": [call("weather", "Oslo")],
    }


def test_in_parquet_a_call_does_not_gain_the_arguments_of_other_rows(tmp_path):
    functions = [{"name": "f", "arguments": {"city": "Oslo"}}, {"name": "g", "arguments": {"n": 1}}]
    turns = [{"role": "assistant", "tool_calls": [{"function": each}]} for each in functions]
    table = pyarrow.Table.from_pylist([{"messages": [*chat("Hi"), turn]} for turn in turns])
    pyarrow.parquet.write_table(table, path := tmp_path / "rows.parquet")
    read = [each.response["tool_calls"][0]["function"] for each in load_demonstrations(path)]
    assert read == functions


@pytest.mark.parametrize("tools", [["hammer"], [{"id": 3}], "{'a': 1}", 7])
def test_a_tools_column_without_schemas_is_an_ordinary_column(jsonl, tools):
    row = one(load_prompts, jsonl([{"prompt": "Hi", "tools": tools}]))
    assert (row.tools, row.columns) == ((), {"tools": tools})


def test_two_transcripts_are_split_at_the_last_turn(jsonl, markup):
    start = "\n\nHuman: Hi\n\nAssistant: Yo\n\nHuman: Help?\n\nAssistant:"
    path = jsonl([{"chosen": f"{start} Sure, I will.", "rejected": f"{start} Sure, I won't."}])
    plain, templated = one(load_pairs, path), one(load_pairs, path, markup)
    assert plain.row.prompt == start
    assert (plain.chosen, plain.rejected) == (" Sure, I will.", " Sure, I won't.")
    assert templated.row.prompt == chat("Hi", "Yo", "Help?")
    assert (templated.chosen, templated.rejected) == ("Sure, I will.", "Sure, I won't.")


def test_rows_in_the_models_markup_become_messages_in_every_stage(jsonl, markup):
    expected = chat("Hi", system="Be kind")
    path = jsonl([{"prompt": CHATML, "response": "Yo<|im_end|>\n"}])
    assert one(load_prompts, path, markup).prompt == expected
    example = one(load_demonstrations, path, markup)
    assert (example.row.prompt, example.response) == (expected, "Yo")
    sides = {"chosen": f"{CHATML}I will<|im_end|>\n", "rejected": f"{CHATML}I won't<|im_end|>\n"}
    pair = one(load_pairs, jsonl([sides]), markup)
    assert (pair.row.prompt, pair.chosen, pair.rejected) == (expected, "I will", "I won't")


def test_markup_from_a_prompt_template_is_refused_since_a_column_could_forge_a_turn(jsonl, markup):
    template = CHATML.replace("Hi", "{{ q }}")
    with pytest.raises(InputError, match=r"row 1: data.prompt_template gives chat markup"):
        one(load_prompts, jsonl([{"q": "Hi"}]), markup, prompt_template=template)


@pytest.mark.parametrize("row", [{"prompt": "Hi", "system": "Be kind"}, {"prompt": CHATML}])
def test_a_prompt_that_is_text_in_the_data_is_text_for_a_rule(row, jsonl, markup, tmp_path):
    (rules := tmp_path / "rules.py").write_text("def size(prompt, _): return len(prompt.lower())")
    path = jsonl([row | {"response": "Hello"}])
    rows = [one(load_prompts, path, markup), one(load_demonstrations, path, markup).row]
    assert [each.prompt for each in rows] == [chat("Hi", system="Be kind")] * 2
    scores = score("rule", [Transcript.of(each, "a") for each in rows], function=f"{rules}:size")
    assert values(scores) == [len(row["prompt"])] * 2


def test_a_template_that_adds_no_markup_leaves_a_transcript_as_it_is(jsonl):
    text = "\n\nHuman: Hi\n\nAssistant:"
    config = TextConfig(model=tiny_model(), template="{{ messages[0].content }}")
    markup = Markup(Vocabulary.load("policy", config), config)
    assert one(load_prompts, jsonl([{"prompt": text}]), markup).prompt == text


def test_a_template_finds_a_column_in_any_letter_case(tmp_path):
    (path := tmp_path / "rows.csv").write_text("Question,Answer\nWhy?,So\n")
    assert one(load_prompts, path, prompt_template="Q: {{ Question }}").prompt == "Q: Why?"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{{ q }} in \boxed{}", "write it twice"),
        ("{{ q }} as \frac{a}{b}", "write it twice"),
        (__file__, "is a file"),
    ],
)
@pytest.mark.parametrize("key", ["system", "prompt_template"])
def test_text_that_is_not_what_the_user_meant_is_refused(key, text, cause):
    assert cause in next(PromptConfig(**{key: text}).problems())
    assert not list(PromptConfig(**{key: "{{ q }}\r\nin \\boxed{}" + "." * 300}).problems())


def test_dollys_context_and_alpacas_history_are_part_of_the_prompt(jsonl):
    dolly = {"instruction": "When?", "context": "In 2000.", "response": "2000"}
    alpaca = {"instruction": "And now?", "output": "No", "history": [["Rain?", "Yes"]]}
    found = [example.row.prompt for example in load_demonstrations(jsonl([dolly, alpaca]))]
    assert found == ["When?\n\nIn 2000.", chat("Rain?", "Yes", "And now?")]


def test_openais_older_function_call_is_a_tool_call(jsonl):
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    turn = {"role": "assistant", "content": None, "function_call": function}
    example = one(load_demonstrations, jsonl([{"messages": [*chat("Rain?"), turn]}]))
    assert example.response["tool_calls"] == [{"type": "function", "function": function}]
