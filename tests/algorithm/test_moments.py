import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.algorithm.moments import Moments, pooled


@given(st.lists(st.lists(st.integers(-99, 99), max_size=5)).filter(any), st.sampled_from([0, 1e6]))
def test_pooled_moments_are_those_of_all_the_numbers_however_far_from_zero(parts, offset):
    numbers = [offset + number for part in parts for number in part]
    whole = pooled({"x": Moments.of([np.float32(part) + offset])} for part in parts)["x"]
    expected = len(numbers), statistics.fmean(numbers), statistics.pstdev(numbers)
    assert (whole.count, whole.mean, whole.deviation) == pytest.approx(expected, abs=1e-6)
