import pytest

from actors.errors import InputError
from orchestrator.data import load_demonstrations, load_pairs, load_prompts, read_responses

SYSTEM = {"role": "system", "content": "Be brief"}
USER = {"role": "user", "content": "Hi"}
GOOD = {"role": "assistant", "content": "Hello"}
BAD = {"role": "assistant", "content": "Go away"}


def test_bad_rows_are_reported_together_by_row(jsonl):
    rows = [{"prompt": "a"}, {"prompt": None}, {"promt": "b"}, {"prompt": 3}, {"prompt": " "}]
    with pytest.raises(InputError) as raised:
        load_prompts(jsonl([*rows, {"prompt": [{"role": "user"}]}, {"prompt": [GOOD]}]))
    head, *lines = str(raised.value).splitlines()
    assert head == "data.train: 6 rows cannot be used:"
    causes = ["null", "prompt_key to 'promt'", "is 3", "empty", "turn 1", "no turn before"]
    for number, (line, cause) in enumerate(zip(lines, causes, strict=True), 2):
        assert f"prompts.jsonl row {number}: " in line
        assert cause in line


def test_a_common_fault_is_bounded_and_does_not_hide_a_rare_one(jsonl):
    with pytest.raises(InputError) as raised:
        load_prompts(jsonl([{"question": "q"}] * 2000 + [{"prompt": None}]), key="data.eval")
    message = str(raised.value)
    assert message.startswith("data.eval: 2,001 rows")
    assert "prompt_key to 'question'" in message
    assert "row 2001: 'prompt' is null" in message
    assert len(message) < 1000


def test_an_error_holds_no_raw_control_characters(jsonl):
    with pytest.raises(InputError) as raised:
        load_prompts(jsonl([{"\x1b[2J": "a"}, {"prompt": ["\x1b[2J"]}]))
    assert "\x1b" not in str(raised.value)


def test_a_row_is_named_by_its_line(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n\n{"prompt": "b"}\n')
    names = [row.name for row in load_prompts(tmp_path / "a.jsonl")]
    assert names == ["a.jsonl row 1", "a.jsonl row 3"]


def test_mixed_sources_share_their_columns_once_renamed(jsonl):
    sums = {"path": jsonl([{"Q": "1+1", "a": "2"}], "a.jsonl"), "rename": {"q": "prompt"}}
    prompts = load_prompts([sums, jsonl([{"prompt": "Hi", "b": 1}])])
    assert prompts.columns == ("a", "b")
    assert [(row.prompt, row.columns) for row in prompts] == [
        ("1+1", {"a": "2", "b": None}),
        ("Hi", {"a": None, "b": 1}),
    ]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Hi", "response": "Hello"}, "Hi"),
        ({"prompt": [USER], "completion": [GOOD]}, [USER]),
        ({"messages": [SYSTEM, USER, BAD, USER, GOOD]}, [SYSTEM, USER, BAD, USER]),
        ({"prompt": [USER, BAD], "completion": [USER, GOOD]}, [USER, BAD, USER]),
        ({"prompt": [USER, BAD], "completion": [USER, BAD, USER, GOOD]}, [USER, BAD, USER]),
        ({"prompt": "Hi", "messages": [USER, GOOD]}, [USER]),
        ({"messages": [USER | {"content": [{"type": "text", "text": "Hi"}]}, GOOD]}, [USER]),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Hi"},
                    {"from": "gpt", "value": "Hello"},
                ]
            },
            [USER],
        ),
    ],
)
def test_a_demonstration_is_the_last_reply_and_what_came_before(jsonl, row, prompt):
    (example,) = load_demonstrations(jsonl([row]))
    assert (example.row.prompt, example.response) == (prompt, "Hello")
    assert not example.row.columns


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Hi", "chosen": "Hello", "rejected": "Go away"}, "Hi"),
        ({"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}, [USER]),
        ({"prompt": "Hi", "chosen": GOOD, "rejected": BAD}, [USER]),
        ({"prompt": "Hi", "chosen": [USER, GOOD], "rejected": [USER, BAD]}, [USER]),
        ({"prompt": [SYSTEM], "chosen": [USER, GOOD], "rejected": [USER, BAD]}, [SYSTEM, USER]),
        ({"chosen": [SYSTEM, USER, GOOD], "rejected": [SYSTEM, USER, BAD]}, [SYSTEM, USER]),
    ],
)
def test_every_layout_of_a_pair_gives_the_same_sides(jsonl, row, prompt):
    (pair,) = load_pairs(jsonl([row]))
    assert (pair.row.prompt, pair.chosen, pair.rejected) == (prompt, "Hello", "Go away")
    assert pair.margin is None


def test_a_common_start_ends_on_a_whole_word(jsonl):
    (pair,) = load_pairs(jsonl([{"chosen": "It was great", "rejected": "It was grim"}]))
    assert (pair.row.prompt, pair.chosen, pair.rejected) == ("It was", " great", " grim")


def test_equal_sides_load_so_that_training_can_count_them(jsonl):
    (pair,) = load_pairs(jsonl([{"chosen": "It was fine", "rejected": "It was fine"}]))
    assert pair.chosen == pair.rejected == " fine"


def test_a_margin_in_a_table_is_a_number_or_absent(tmp_path):
    (tmp_path / "a.csv").write_text("Prompt;Chosen;Rejected;Margin\np;a;b;0.5\np;a;b;\np;a;b;nan")
    assert [pair.margin for pair in load_pairs(tmp_path / "a.csv")] == [0.5, None, None]


@pytest.mark.parametrize(
    ("load", "row", "message"),
    [
        (load_demonstrations, {"messages": [USER, GOOD, USER]}, "not by the assistant"),
        (load_demonstrations, {"messages": [GOOD]}, "no turn before"),
        (load_demonstrations, {"prompt": "a", "response": ""}, "response is empty"),
        (load_demonstrations, {"prompt": "a", "respons": "b"}, "rename: {'respons': response}"),
        (load_pairs, {"question": "q", "chosen": "a", "rejected": "b"}, "prompt_key to 'question'"),
        (load_pairs, {"chosen": [USER, GOOD], "rejected": [SYSTEM, BAD]}, "differ before"),
        (load_pairs, {"prompt": "p", "chosen": "a", "rejected": None}, "'rejected' is null"),
        (load_pairs, {"prompt": "p", "chosen": "a", "rejected": "b", "margin": "0,5"}, "margin"),
    ],
)
def test_a_row_of_the_wrong_shape_is_explained(jsonl, load, row, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        load(jsonl([row]))


def test_a_response_to_score_may_be_empty_and_keeps_its_columns(jsonl):
    ((row, response),) = read_responses(jsonl([{"prompt": "p", "response": "", "answer": "007"}]))
    assert (row.prompt, response, row.columns) == ("p", "", {"answer": "007"})


def test_advice_on_a_file_to_score_names_no_setting_that_score_ignores(jsonl):
    with pytest.raises(InputError, match="Rename the column that holds it to 'prompt'"):
        read_responses(jsonl([{"question": "q", "response": "a"}]))
