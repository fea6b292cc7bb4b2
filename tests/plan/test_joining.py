"""The place of a rewarder that is added to a run."""

import pytest

from actors.config import ReferenceConfig
from actors.errors import InputError
from orchestrator.plan.joining import join
from orchestrator.plan.placement import colocations


def model(**settings):
    return ReferenceConfig(model="m", **settings)


def test_a_newcomer_takes_turns_on_the_gpus_of_its_group_or_gets_its_own():
    among = colocations({"a": model(group="all"), "b": model(group="all")}, True)
    join(among, "turns", model(group="all"), True)
    join(among, "apart", model(), True)
    sizes = {"a": 2, "turns": 2, "apart": 1}  # b has gone.
    assert [(list(c.needs), c.gpus * c.slots(sizes)) for c in among] == [
        (["a", "b", "turns"], 2),
        (["apart"], 1),
    ]


@pytest.mark.parametrize(
    ("roles", "settings"), [("ab", {"gpus": 2}), ("ab", {"accelerator": "H100"}), ("a", {})]
)
def test_a_newcomer_that_would_change_its_groups_slots_or_their_sharing_is_refused(roles, settings):
    among = colocations({role: model(group="all") for role in roles}, True)
    with pytest.raises(InputError, match="new would change what group all has reserved"):
        join(among, "new", model(group="all", **settings), True)
    assert list(among[0].needs) == list(roles)
