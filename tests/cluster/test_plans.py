from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from actors.config import PolicyConfig, RolloutConfig
from actors.rewards import RewarderConfig
from orchestrator.plan.placement import Node, assign, colocations
from orchestrator.plan.shares import divide
from orchestrator.plan.wiring import Line, wire


def node(name, gpus, **labels):
    return Node(name, labels, Counter(GPU=gpus, CPU=8))


def test_a_tensor_parallel_engine_stays_on_one_node():
    engine = colocations({"rollout": RolloutConfig(tensor_parallel=4)}, cluster_has_gpus=True)
    assert assign(engine, [node("a", 2), node("b", 2)]) is None
    assert assign(engine, [node("a", 2), node("b", 4)]) == ["b"]


def test_the_picky_role_gets_the_node_that_it_needs():
    roles = {"policy": PolicyConfig(), "critic": PolicyConfig(labels={"zone": "x"})}
    assert assign(colocations(roles, True), [node("a", 1, zone="x"), node("b", 1)]) == ["b", "a"]


def test_only_models_get_a_gpu_unasked_and_only_where_there_are_any():
    roles = {"policy": PolicyConfig(), "rule": RewarderConfig()}
    assert [colocation.gpus for colocation in colocations(roles, True)] == [1, 0]
    assert [colocation.gpus for colocation in colocations(roles, False)] == [0, 0]


def test_a_receiver_takes_from_the_rank_on_its_gpu_or_else_from_rank_zero():
    trainers = [("a", "0"), ("a", "1")]
    assert wire(trainers, [("a", "1"), ("b", "1"), ("a", "0")]) == [Line([2], [1]), Line([0], [])]
    assert wire([None], [None, None]) == [Line([], [0, 1])]


@given(st.lists(st.integers(1, 500), max_size=40), st.integers(1, 5))
def test_shares_use_each_item_once_and_differ_by_at_most_one_item(costs, workers):
    shares = divide(costs, workers)
    assert sorted(index for share in shares for index in share) == list(range(len(costs)))
    loads = [sum(costs[index] for index in share) for share in shares]
    assert max(loads) - min(loads) <= max(costs, default=0)


def test_samples_of_a_prompt_stay_together_unless_a_worker_would_idle():
    assert divide([5, 5, 5, 5], 2, prompts="aabb") == [[0, 1], [2, 3]]
    assert divide([5, 5, 5, 5], 2, prompts="aaaa") == [[0, 2], [1, 3]]
