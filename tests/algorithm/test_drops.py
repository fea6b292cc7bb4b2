"""When dropped samples end a run. Every step here has two samples."""

import pytest

from actors.errors import RunError
from actors.types.score import Score
from actors.types.trajectory import Dropped
from orchestrator.algorithm.drops import count_drops
from tests import trajectories

SCORED, FAILED, NOT_ASKED = Score(1.0), Score(None, "It timed out."), Score(None)


def sample(step, judge=SCORED, overflows=False):
    dropped = [Dropped("critic", "too long")] if overflows else []
    dropped += [Dropped("rewards.judge", judge.error)] if judge.error else []
    scores = {"rule": SCORED, "judge": judge}
    return trajectories.sample(step=step, scores=scores, dropped=tuple(dropped))


def counted(*judged, steps=100):
    """After one step for each pair of the judge's scores."""
    counts = {}
    for step, scores in enumerate(judged, 1):
        counts = count_drops(counts, [sample(step, score) for score in scores], steps)
    return counts


def test_drops_add_up_over_steps_for_the_rewarder_that_made_them():
    assert counted([FAILED] * 2, [FAILED] * 2) == {"*": 4, "rewards.rule": 0, "rewards.judge": 4}


def test_one_kept_sample_starts_the_count_afresh():
    found = counted([FAILED] * 2, [FAILED] * 2, [FAILED, SCORED], [FAILED] * 2)
    assert found == {"*": 2, "rewards.rule": 0, "rewards.judge": 2}


def test_three_steps_of_drops_end_the_run_with_the_role_the_row_and_the_reason():
    message = r"^rewards\.judge: 6 samples in a row .* For a sample: It timed out\. Mend that"
    with pytest.raises(RunError, match=message):
        counted(*[[FAILED] * 2] * 3)


def test_rows_that_a_rewarder_is_not_asked_about_do_not_hide_its_failure():
    judged = [[FAILED, NOT_ASKED]] * 5 + [[NOT_ASKED] * 2]
    assert counted(*judged) == {"*": 0, "rewards.rule": 0, "rewards.judge": 5}
    with pytest.raises(RunError, match=r"rewards\.judge: 6 samples"):
        counted(*judged, [NOT_ASKED, FAILED])


def test_roles_that_drop_everything_between_them_end_the_run():
    batch = [sample(3, overflows=True), sample(3, FAILED)]
    assert count_drops({"*": 3}, batch, 100) == {"*": 5, "rewards.rule": 0, "rewards.judge": 0}
    with pytest.raises(RunError, match=r"^critic: 6 samples .* too long"):
        count_drops({"*": 4}, batch, 100)


def test_a_failure_that_a_number_stands_in_for_is_no_drop():
    batch = [trajectories.sample(scores={"judge": FAILED})] * 2
    assert count_drops({"*": 4, "rewards.judge": 4}, batch, 100) == {"*": 0, "rewards.judge": 0}


@pytest.mark.parametrize(("good", "bad"), [(0, 1), (0, 2), (3, 2)])
def test_a_run_does_not_end_well_on_two_steps_of_drops_or_on_nothing_else(good, bad):
    with pytest.raises(RunError, match=f"{2 * bad} samples in a row"):
        counted(*[[SCORED] * 2] * good, *[[FAILED] * 2] * bad, steps=good + bad)


def test_a_run_may_end_on_one_step_of_drops():
    assert counted([SCORED] * 2, [FAILED] * 2, steps=2)["*"] == 2


def test_the_earlier_counts_stay_as_they_were_for_a_step_that_runs_again():
    before = {"*": 2}
    count_drops(before, [sample(2, FAILED)] * 2, 100)
    assert before == {"*": 2}
