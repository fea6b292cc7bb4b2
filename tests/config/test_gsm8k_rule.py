import pytest

from configs.gsm8k import correct

SOLUTION = "A crate costs $40, so 30 cost 30 * 40 = $<<30*40=1200>>1200.\n#### 1,200"


@pytest.mark.parametrize(
    ("response", "score"),
    [("They cost $1,200.", 1), (r"So \boxed{1200}", 1), ("It is 40.", 0), ("no idea", 0)],
)
def test_only_the_number_after_the_solution_counts(response, score):
    assert correct("How much?", response, answer=SOLUTION) == score
