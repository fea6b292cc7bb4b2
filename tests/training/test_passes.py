"""The critic's pass for its values also serves for its update, where that is safe."""

import pytest

from tests.tiny import tiny_model
from tests.training import roles


def counted(critic):
    passes = []
    critic.model.register_forward_hook(lambda *_: passes.append(1))
    return passes


def transcripts(critic):
    return [item.example.transcript for item in roles.batch_for(critic)]


@pytest.mark.parametrize("zero_stage", [0, 2])
def test_one_pass_gives_the_values_and_the_plain_gradient(zero_stage):
    plain, reusing = (roles.build("critic", tiny_model(), zero_stage=zero_stage) for _ in "ab")
    roles.update(plain)
    passes = counted(reusing)
    reusing.values(transcripts(reusing))
    roles.update(reusing)
    assert len(passes) == 1
    roles.close(roles.gradients(reusing), roles.gradients(plain))

    roles.update(reusing)
    assert len(passes) == 2, "the weights have changed"


def test_a_pass_over_other_samples_or_older_weights_is_not_used(tmp_path):
    critic = roles.build("critic", tiny_model())
    counters = roles.save(critic, tmp_path)
    passes = counted(critic)
    critic.values(transcripts(critic)[1:])
    first = roles.update(critic)
    assert len(passes) == 2

    critic.values(transcripts(critic))
    critic.load(tmp_path, counters)
    assert roles.update(critic).sums == pytest.approx(first.sums)
