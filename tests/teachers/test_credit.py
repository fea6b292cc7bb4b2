"""From a teacher's log-probs to advantages. Expected values are worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest

from actors.bridge import ReferenceCodec, Row, Spans
from actors.config import TextConfig
from actors.teachers.config import TeacherConfig
from actors.types.trajectory import ReferenceLogprobs
from orchestrator.algorithm.moments import pooled
from orchestrator.algorithm.teachers import Ratio, baselines, distances, with_credit
from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.stages.estimates import Outcome, estimates
from tests.bridge.episodes import chain, play
from tests.tiny import tiny_model
from tests.training.roles import policy_codec
from tests.trajectories import trajectory, with_advantages


def floats(*numbers):
    return np.array(numbers, np.float32)


def foreign(action_ends, token_ends, *logprobs):
    spans = Spans.between(np.array(action_ends), np.array(token_ends), len(logprobs))
    return ReferenceLogprobs(floats(*logprobs), spans, {})


def shared(*logprobs):
    return ReferenceLogprobs(floats(*logprobs), Spans.identity(len(logprobs)), {})


def credit(found, logprobs, discount):
    """Each sample is a chunk of its own."""
    teachers = {"it": TeacherConfig(discount=discount)}
    chunks = [
        [trajectory(len(own), logprobs=own, advantages=0 * own, teachers={"it": each})]
        for each, own in zip(found, logprobs, strict=True)
    ]
    step = pooled(baselines(chunk, teachers) for chunk in chunks)
    return [with_credit(chunk, teachers, step)[0].credit for chunk in chunks]


def test_with_one_vocabulary_each_token_gets_minus_its_own_log_ratio():
    (found,) = credit([shared(-1, -5, -0.5)], [floats(-2, -1, -0.5)], None)
    assert found.tolist() == [1, -4, 0]


def test_an_action_pays_for_its_span_for_half_of_what_follows_and_for_a_span_that_it_closes():
    # The spans cost 2, 4 and 8, and with what follows 6, 8 and 8. The first has two actions.
    teacher = foreign([1, 2, 4, 5], [2, 3, 4, 5], -4, -2, -3, -9)
    (found,) = credit([teacher], [floats(-1, -1, -1, -1)], 0.5)
    assert found == pytest.approx(8.5 - floats(6, 6, 2 + 8, 4 + 8))


def test_an_invisible_token_does_not_pay_even_where_every_visible_one_costs_more_than_a_nat():
    teachers = [foreign(ends, [1, 2], -9, -3) for ends in ([1, 2], [0, 1, 2])]
    teachers.append(foreign([0, 0], []))
    plain, delayed, silent = credit(
        teachers, [floats(-1, -1), floats(-7, -1, -1), floats(-7, -7)], 0.5
    )
    assert delayed[0] == pytest.approx(plain[0] - 1)
    # With what follows, the four visible spans cost 9, 2, 10 and 2.
    assert silent - plain[0] == pytest.approx([9 - (5.75 + 1)] * 2)


def test_teachers_add_by_weight_to_the_estimators_advantages_with_the_trainers_log_probs():
    taught = trajectory(2, logprobs=[-9, -9], old_logprobs=[-1, -2], advantages=[10, 20])
    taught = replace(taught, teachers={"a": shared(-2, -2), "b": shared(-1, -6)})
    teachers = {"a": TeacherConfig(weight=2), "b": TeacherConfig(weight=0.5)}
    batch = [taught, trajectory(1, advantages=[3])]
    assert [t.advantages.tolist() for t in with_credit(batch, teachers, {})] == [[8, 18], [3]]
    found = {name: each.mean for name, each in distances(batch, teachers).items()}
    assert (found["teacher/a/kl"], found["teacher/b/kl"]) == (0.5, 2)
    assert found["teacher_kl"] == pytest.approx(0.8)


@pytest.fixture(scope="module")
def codecs():
    policy = policy_codec(folder := tiny_model("llama", "bpe"))
    other = TextConfig(model=tiny_model("gpt_neox", "pieces"))
    fingerprint = policy.vocabulary.fingerprint
    charging = ReferenceCodec.load("reference", other, fingerprint, TextConfig(model=folder))
    return policy, charging, ReferenceCodec.load("reference", other, fingerprint, None)


@pytest.mark.parametrize(
    ("pieces", "odd"),
    [
        (["x", "ab", "Ġthe", "</s>"], []),
        (["x", "a", "b", "Ġthe", "</s>"], [1, 2]),
        (["ab", "Ġt", "he", "x"], [1, 2]),
        (["Ã", "©", "x"], []),
    ],
)
def test_only_the_actions_of_an_odd_split_are_charged_and_only_if_that_is_asked(
    codecs, pieces, odd
):
    policy, charging, lenient = codecs
    ids = policy.vocabulary.tokenizer.convert_tokens_to_ids(pieces)
    sample = policy.transcript(Row("Say:"), [5], ids)
    assert charging.sequences(sample)[1].unseen.tolist() == odd
    assert lenient.sequences(sample)[1].unseen.tolist() == []


def test_an_odd_split_in_a_later_turn_costs_more_than_the_usual_one_however_unlikely_it_is(codecs):
    policy, charging, _ = codecs
    ids = policy.vocabulary.tokenizer.convert_tokens_to_ids

    def cost(pieces, logprob):
        episode, _ = play(policy, chain(("Say", ids(["x", "</s>"])), ("More", ids(pieces))))
        spans = charging.sequences(episode)[1]
        own = floats(0, 0, *[logprob] * len(pieces))
        return spans.log_ratios(own, np.zeros(len(spans.reads), np.float32)).sum()

    assert cost(["ab"], logprob=0) == 0
    assert cost(["a", "b"], logprob=-20) == 2


@pytest.mark.parametrize("advantage", ["grpo", "rloo", "reinforce++"])
def test_without_a_reward_an_estimator_adds_only_the_kl_penalty_at_its_own_weight(advantage):
    batch = [trajectory(1, reference=[logprob]) for logprob in (-1, -3)]
    apart = 2 if advantage == "rloo" else 1  # From the other sample, or from the mean.
    for kl_coef in (0, 0.01):
        config = AlgorithmConfig(advantage=advantage, kl_coef=kl_coef)
        found = [each.advantages[0] for each in with_advantages(batch, kl_coef, config)]
        assert found == pytest.approx([apart * kl_coef, -apart * kl_coef])


def test_the_standard_error_of_a_distance_is_over_prompts_by_their_actions():
    def prompt(*parts):
        return [Outcome(trajectory(), None, None, {"teacher_kl": Ratio(*each)}) for each in parts]

    found = estimates([prompt((1, 1), (5, 1)), prompt((2, 6))], None)
    # The mean is 8 / 8. The prompts are 4 above and 4 below it, so sqrt(32 * 2 / 1) / 8.
    assert (found["eval/teacher_kl"], found["eval/stderr/teacher_kl"]) == pytest.approx((1, 1))
