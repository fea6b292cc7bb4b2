"""The plan for an 8B model, against figures that can be worked out by hand."""

import functools
from dataclasses import replace

import pytest

from actors.config import ModelConfig, PolicyConfig, ReferenceConfig, RolloutConfig
from actors.dry_load import dry_load, shape_of
from benchmarks.families.tiny import tiny_family
from orchestrator.plan.fitting import MemoryPlan
from orchestrator.plan.hardware import parse_cluster
from orchestrator.plan.host import HostUse
from orchestrator.plan.memory import GIB, PHASES, Workload, footprint
from orchestrator.plan.sizing import choose
from tests.plan.published import LARGE, published

WEIGHTS = 2 * 8.19e9
CACHE = 2 * 36 * 2 * 8 * 128  # Bytes for each token.


@functools.cache
def shape():
    return shape_of(dry_load("policy", ModelConfig(model=published(LARGE))))


def plan(cluster, longest=2048, host=None, use=None, **roles):
    workloads = {
        role: Workload(
            config,
            shape(),
            "auto",
            longest,
            2**21,
            typical=1024,
            bucket=2**26 * (role != "reference"),
        )
        for role, config in roles.items()
    }
    return MemoryPlan.of(roles, workloads, parse_cluster(cluster, host), use or HostUse())


def peaks(found, gpu=0):
    return {phase: sum(found.peak(found.devices[gpu], phase)[1].values()) for phase in PHASES}


def budget(cluster, **settings):
    found = plan(cluster, policy=PolicyConfig(workers=8, **settings))
    assert not found.overflows
    return found.sizes["policy"]["micro_batch_tokens"]


def test_the_budget_grows_with_the_gpu_and_with_checkpointing():
    assert budget("8xH100") < budget("8xB200")
    assert budget("8xH100") < budget("8xH100", gradient_checkpointing=True)


def test_the_chosen_budget_leaves_a_tenth_free_and_twice_that_budget_does_not():
    def used(tokens):
        found = plan("8x80GiB", policy=PolicyConfig(workers=8, micro_batch_tokens=tokens))
        return peaks(found)["train"] / GIB

    assert used(budget("8x80GiB")) <= 72 < used(2 * budget("8x80GiB"))


def test_workers_that_split_a_long_sequence_divide_its_activations_and_nothing_else():
    def held(shards):
        policy = PolicyConfig(workers=8, sequence_parallel=shards, micro_batch_tokens=1024)
        found = plan("8xH100", 131_072, policy=policy)
        return found.peak(found.devices[0], "train")[1]

    whole, quarter = held(1), held(4)
    assert quarter.pop("activations") == pytest.approx(whole.pop("activations") / 4, rel=0.02)
    assert quarter == whole


def test_a_frozen_role_whose_attention_is_eager_needs_room_for_every_pair_of_tokens():
    def activations(model, tokens):
        found = shape_of(dry_load("reference", ReferenceConfig(model=tiny_family(model))))
        workload = Workload(ReferenceConfig(), found, "auto", tokens, tokens, read=0)
        return footprint(workload, 80 * GIB).phases["score"]["activations"]

    for model, growth in (("llama", 2), ("gpt_oss", 4)):
        assert activations(model, 32_768) / activations(model, 16_384) == pytest.approx(
            growth, 0.01
        )


def sizes_for(config, **changes):
    workload = Workload(config, replace(shape(), **changes), "auto", 512, 2**21, typical=256)
    return choose(workload, 72 * GIB, 80 * GIB)[1]


def test_a_model_that_pads_keeps_the_usual_budget():
    assert shape().packs
    assert sizes_for(ReferenceConfig())["micro_batch_tokens"] == 32768
    assert sizes_for(ReferenceConfig(), packs=False)["micro_batch_tokens"] == 4096


def test_each_sequence_of_an_engine_has_room_for_its_recurrent_state():
    hybrid = shape_of(dry_load("policy", ModelConfig(model=tiny_family("qwen3_next"))))
    assert (bool(hybrid.recurrent), hybrid.packs, shape().recurrent) == (True, False, 0)
    assert sizes_for(RolloutConfig())["max_sequences"] == 1024
    assert sizes_for(RolloutConfig(), recurrent=GIB // 4)["max_sequences"] == 48


def test_sizes_that_the_user_sets_are_left_alone():
    engine = RolloutConfig(micro_batch_tokens=999, max_sequences=7, memory_share=0.5)
    assert plan("2xH200", rollout=engine, policy=PolicyConfig(micro_batch_tokens=5)).sizes == {}
    passed = RolloutConfig(engine_args={"gpu_memory_utilization": 0.5, "max_num_seqs": 3})
    found = plan("80GiB", rollout=passed)
    assert list(found.sizes["rollout"]) == ["micro_batch_tokens"]
    assert peaks(found)["generate"] / GIB == pytest.approx(40, abs=1)


@pytest.mark.parametrize("kind", ["24GB", "L40S", "H100", "B200"])
def test_an_engines_share_holds_its_weights_and_the_cache_of_its_sequences(kind):
    found = plan(kind, rollout=RolloutConfig())
    sizes, gpu = found.sizes["rollout"], found.nodes[0].gpu_memory
    cache = sizes["memory_share"] * gpu - WEIGHTS
    assert sizes["memory_share"] <= 0.9
    assert cache / 8 < sizes["max_sequences"] * 1024 * CACHE < cache


def test_an_engine_on_a_part_of_a_gpu_stays_within_that_part():
    assert plan("B200", rollout=RolloutConfig(gpus=0.5)).sizes["rollout"]["memory_share"] <= 0.45


def test_a_share_that_cannot_hold_the_weights_does_not_fit():
    (overflow,) = plan("H100", rollout=RolloutConfig(memory_share=0.15)).overflows
    assert "its share of 0.15 has 11.9" in str(overflow)


def test_roles_that_take_turns_meet_only_in_the_sync_and_wait_on_the_host():
    found = plan(
        "8xH100",
        rollout=RolloutConfig(workers=4, tensor_parallel=2, group="all"),
        policy=PolicyConfig(workers=8, zero_stage=3, group="all"),
        reference=ReferenceConfig(workers=8, group="all"),
    )
    assert [dict(gpu.tenants) for gpu in found.devices] == [dict.fromkeys(found.workloads, 1)] * 8
    trainer = (2 + 4 + 12) * 8.19e9 / 8
    roles, held = found.peak(found.devices[0], "sync")
    assert roles == ("rollout", "policy")
    lasting = held["weights"] + held["gradients"] + held["optimizer"]
    assert lasting == pytest.approx(trainer + WEIGHTS / 2, rel=0.01)
    waiting = {"rollout": 4 * WEIGHTS, "policy": 8 * trainer, "reference": 8 * WEIGHTS}
    assert found.host_peak(found.nodes[0], "train") == pytest.approx(waiting, rel=0.01)


def test_an_offloaded_optimizer_moves_from_the_gpu_to_the_host():
    plain, offloaded = (plan("B200", policy=PolicyConfig(offload=o)) for o in ("none", "optimizer"))
    assert peaks(plain)["load"] - peaks(offloaded)["load"] == pytest.approx(6 * WEIGHTS, rel=0.01)
    assert offloaded.host_peak(offloaded.nodes[0], "train")["policy"] > 6 * WEIGHTS


@pytest.mark.parametrize(
    ("use", "host", "stage", "expected"),
    [
        (HostUse("always"), "100GB", 3, {"in-memory checkpoints": 24 * 8.19e9 / 2}),
        (HostUse("always"), None, 0, {"in-memory checkpoints": 24 * 8.19e9 * 8}),
        (HostUse("auto"), "400GB", 3, {"in-memory checkpoints": 24 * 8.19e9 / 2}),
        (HostUse("auto"), "390GB", 3, {}),
        (
            HostUse(warm_spares=True, uploads=True),
            None,
            3,
            {"warm spares": 2**32, "uploads": 8 * 96 * 2**20},
        ),
    ],
)
def test_recovery_and_uploads_take_host_memory_on_each_of_two_nodes(use, host, stage, expected):
    found = plan("2x8xH100", host=host, use=use, policy=PolicyConfig(workers=16, zero_stage=stage))
    held = found.host_peak(found.nodes[1], "save")
    del held["policy"]
    assert held == pytest.approx(expected, rel=0.01)


def test_no_rank_holds_the_whole_model_on_the_host_as_it_loads():
    found = plan("8xH100", policy=PolicyConfig(workers=8, zero_stage=3))
    embedding = 2 * 151936 * 4096
    held = found.host_peak(found.nodes[0], "load")
    assert held == {"policy": pytest.approx(WEIGHTS + 8 * 3 * embedding, rel=0.01)}
