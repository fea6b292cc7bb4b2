import math

from orchestrator.checkpoint.best import Best, Evaluation


def of(*rewards):
    """None is a row that was dropped."""
    kept = [reward for reward in rewards if reward is not None]
    return Evaluation({}, sum(kept) / len(kept), "basis", None, len(kept) / len(rewards), min(kept))


def test_only_a_higher_score_after_a_step_is_a_new_best():
    best = Best("basis")
    scores = [0.2, -math.inf, 0.1, 0.5, 0.5, 0.4]
    assert [step for step, score in enumerate(scores) if best.offer(step, of(score))] == [2, 3]
    assert (best.step, best.score, best.caveat) == (3, 0.5, None)


def test_a_best_that_is_worse_than_the_initial_model_says_so():
    best = Best("basis")
    best.offer(0, of(0.5))
    best.offer(10, of(0.4))
    assert "after step 10, did not beat the initial model" in best.caveat


def test_dropping_the_hard_rows_does_not_win():
    best = Best("basis")
    assert best.offer(1, of(1, 1, 0.5, 0))
    assert not best.offer(2, of(1, 1, None, None))
    assert best.offer(3, of(1, 1, 1, None)), "it is ahead even if the dropped row is the worst"
    assert best.offer(4, of(1, 1, 1, 0)), "of equals, the one that drops less"


def test_a_best_that_records_no_settings_still_counts():
    best = Best.from_json({"basis": "basis", "step": 4, "merit": 0.5, "initial": 0.1})
    evaluation = Evaluation({}, 0.4, "basis", "settings")
    assert best.compares_with(evaluation)
    assert not best.offer(5, evaluation)
    assert not best.compares_with(Evaluation({}, 0.6, "basis", "other settings"))
