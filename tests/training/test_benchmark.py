"""The training benchmark compares like with like."""

import numpy as np
import pytest

from actors.config import PolicyConfig
from benchmarks.train import loops
from tests.models.plain import PROMPT, tokens
from tests.tiny import tiny_model


def test_the_plain_loop_and_parleys_find_the_same_gradient():
    batch = [tokens(PROMPT, [40 + number, 50, 60]) for number in range(4)]
    advantages = list(np.random.default_rng(0).standard_normal((4, 3), np.float32))
    work = PolicyConfig(model=tiny_model(), dtype="fp32"), batch, advantages
    assert loops.parley(*work)() == pytest.approx(loops.plain(*work, rows=2)(), rel=1e-4)
