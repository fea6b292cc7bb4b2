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


@pytest.mark.parametrize("gap", [None, "", " ", float("nan"), [], [""]])
def test_a_gap_in_the_labels_does_not_reward_an_empty_response(gap):
    with pytest.raises(ValueError, match="no label"):
        RULES["exact_match"]("", gap)
