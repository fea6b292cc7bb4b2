import math

from orchestrator.checkpoint.best import Best


def test_only_a_higher_merit_after_a_step_is_a_new_best():
    best = Best("basis")
    merits = [0.2, -math.inf, 0.1, 0.5, 0.5, 0.4]
    assert [step for step, merit in enumerate(merits) if best.offer(step, merit)] == [2, 3]
    assert (best.step, best.merit, best.caveat) == (3, 0.5, None)


def test_a_best_that_is_worse_than_the_initial_model_says_so():
    best = Best("basis")
    best.offer(0, 0.5)
    best.offer(10, 0.4)
    assert "after step 10, did not beat the initial model" in best.caveat
