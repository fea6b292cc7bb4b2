import pytest

from actors.rewards.rules.builtin import RULES
from tests.rewards.samples import sample, score, values


@pytest.mark.parametrize(
    ("name", "response", "args", "expected"),
    [
        ("exact_match", " 007\n", {"label": "007"}, 1),
        ("exact_match", "7", {"label": "007"}, 0),
        ("exact_match", "7", {"label": 7}, 1),
        ("exact_match", "paris", {"label": ["Rome", "Paris"]}, 0),
        ("exact_match", "paris", {"label": ["Rome", "Paris"], "ignore_case": True}, 1),
        ("exact_match", "#### 1, no, #### 2", {"label": "2", "pattern": r"#### (\d+)"}, 1),
        ("exact_match", "#### 1, no, #### 2", {"label": "1", "pattern": r"#### (\d+)"}, 0),
        ("exact_match", "2", {"label": "2", "pattern": r"#### (\d+)"}, 0),
        ("regex", "a <think>", {"pattern": "<think>"}, 1),
        ("regex", "a <think>", {"pattern": "^<think>"}, 0),
        ("length", "né né", {}, 5),
        ("length", "né né", {"words": True, "target": 5}, -3),
        ("json", ' {"a": 1}\n', {"keys": ["a"]}, 1),
        ("json", '["a"]', {"keys": ["a"]}, 0),
        ("json", "[]", {}, 1),
        ("json", "NaN", {}, 0),
        ("json", "{} and more", {}, 0),
        pytest.param("json", "[" * 100_000, {}, 0, id="deep"),
    ],
)
def test_a_built_in_rule_scores_as_documented(name, response, args, expected):
    assert RULES[name](response, **args) == expected


def test_maths_answers_are_compared_by_value():
    batch = [
        sample(r"So it is \boxed{0.5}.", answer=r"\frac{1}{2}"),
        sample("The answer is 1,000", reward_model={"ground_truth": 1000}),
        sample(r"\boxed{0.00001}", answer=1e-5),
        sample(r"\boxed{3}", answer="4"),
        sample("no idea", prompt=r"Answer like \boxed{4}", answer="4"),
        sample("4"),
    ]
    *scores, unlabelled = score("rule", batch, function="math", label_key="answer")
    assert values(scores) == [1, 1, 1, 0, 0]
    assert "the row has no label" in unlabelled.error


SOLUTIONS = {
    "7": "Pens cost $0.50 * 6 = $<<0.5*6=3.00>>3.00\nWith the pad: $3.00 + $4.00 = $7.00\n#### 7",
    "67": "2 of 3 seats is 2 / 3 * 100% = 66.666...%, which rounds to 67%\n#### 67",
    "25": "So 5 / 20 * 100% = 25%\n#### 25",
    "1250000": "Each of 5 flats costs $250,000.\n#### 1,250,000",
    "-4": "It falls by 9 from 5.\n#### -4\n",
    "12": r"There are $3$ rows of $4$, so \[ \boxed{12} \] in all 3.",
}


@pytest.mark.parametrize(("answer", "solution"), SOLUTIONS.items(), ids=list(SOLUTIONS))
def test_a_worked_solution_stands_for_its_final_answer(answer, solution):
    rule, wrong = RULES["math"], int(answer) + 1
    assert rule(solution, solution) == rule(solution, answer) == 1
    assert rule(f"The answer is {answer}", solution) == 1
    assert rule(f"The answer is {wrong}", solution) == 0
    assert rule(f"I get {answer}, or 100% = {answer}%\n#### {wrong}", solution) == 0


@pytest.mark.parametrize(
    "response",
    [
        "#### Step 1\nAdd them.\n#### Step 2\nThe answer is 18",
        "So \\boxed{18}\n#### Done",
        "$2.00 + $16.00 = $18.00 #### $18.",
        "$2.00 + $16.00 = $18.00\n#### **18**",
    ],
)
def test_markdown_in_a_response_does_not_hide_its_answer(response):
    assert RULES["math"](response, "Twice 9.\n#### 18") == 1


@pytest.mark.parametrize("gap", [None, "", " ", float("nan"), [], [""]])
def test_a_gap_in_the_labels_does_not_reward_an_empty_response(gap):
    with pytest.raises(ValueError, match="no label"):
        RULES["exact_match"]("", gap)
