"""Both engines, against plain transformers on the weights that were sent."""

import copy
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import pytest
import torch

from actors.config import LoraConfig, RopeScalingConfig
from actors.errors import RunError
from actors.models.lora import plain_tensors
from actors.types.trajectory import Key, Request, Sampling
from actors.types.transcript import Row
from actors.weight_sync import bucket
from actors.weight_sync.channel_info import SyncFailed
from tests.rollout import remote
from tests.tiny import tiny_model

PROMPTS = ["the cat", "a", "the same long prompt, " * 4]
EXACT = 1e-2 if torch.cuda.is_available() else 1e-3  # Some GPU kernels multiply in TF32.


@pytest.fixture(
    scope="module", params=["transformers", pytest.param("vllm", marks=pytest.mark.vllm)]
)
def pair(request):
    with remote.process() as executor:
        yield lambda *args, **settings: remote.Pair(executor, request.param, *args, **settings)


def ids(samples):
    return [sample.transcript.action_ids.tolist() for sample in samples]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"tie_word_embeddings": False}),
        ("gpt2", {}),
        ("gpt_neox", {"num_attention_heads": 1}),
        ("qwen2", {"num_attention_heads": 1}),
        ("opt", {"num_attention_heads": 1}),
        ("bloom", {"n_head": 1}),
    ],
)
def test_the_engine_follows_large_updates(pair, family, settings):
    both = pair(tiny_model(family, **settings), engine_args={"block_size": 32})
    both.sync()
    before = both.sample(PROMPTS)
    assert both.gap(before) < EXACT
    both.perturb()
    assert both.gap(before) > 0.1
    both.call("sleep").result()
    both.sync()
    both.call("wake").result()
    after = both.sample(PROMPTS)
    assert both.gap(after) < EXACT
    assert {sample.versions.min() for sample in after} == {1}


@pytest.mark.parametrize(
    "longer",
    [
        {"rope_scaling": RopeScalingConfig(rope_type="yarn", factor=8)},
        {"rope_scaling": RopeScalingConfig(rope_type="linear", factor=8)},
        {"max_length": 128},
    ],
    ids=["yarn", "linear", "unscaled"],
)
def test_beyond_the_models_own_context_the_engine_rotates_as_the_trainer_does(pair, longer):
    both = pair(tiny_model(max_position_embeddings=16), longer)
    both.sync()
    assert both.gap(both.sample(PROMPTS)) < EXACT


def test_spare_rows_are_never_sampled(pair):
    both = pair(tiny_model("llama", vocab_size=264), ignore_eos=True)
    with torch.no_grad():
        head = plain_tensors(both.model)["lm_head.weight"]
        head[262], head[263] = 100 * head[7], -100 * head[7]  # One of the two always dominates.
    both.sync()
    samples = both.sample(PROMPTS)
    assert max(map(max, ids(samples))) < 259
    assert both.gap(samples) < EXACT


def test_logprobs_are_after_temperature_and_before_top_p(pair):
    both = pair(tiny_model("llama"), temperature=2)
    both.sync()
    assert both.gap(both.sample(PROMPTS[:1])) < EXACT
    both.call("set_sampling", Sampling(0.5, 0.8)).result()
    both.config = replace(both.config, temperature=0.5)
    samples = both.sample(PROMPTS)
    assert both.gap(samples) < EXACT
    for sample in samples:
        chances = np.exp(both.distribution(sample))
        for row, action in zip(chances, sample.transcript.action_ids, strict=True):
            assert row[row > row[action]].sum() < 0.8 + 1e-3


def test_endings_are_told_apart_and_ids_stay_as_sampled(pair):
    both = pair(tiny_model("llama"), stop=["e", "t", "a", "o"], max_new_tokens=40)
    both.sync()
    samples = both.sample(["the"], seeds=range(64))
    stops = both.vocabulary.tokenizer.convert_tokens_to_ids(["e", "t", "a", "o", "<pad>"])
    for sample in samples:
        *body, last = sample.transcript.action_ids
        expected = "eos" if last == 2 else "stop" if last in stops else "length"
        assert sample.transcript.finish == expected
        assert not {2, *stops} & set(body)
        assert expected != "length" or len(body) == 39
    assert {sample.transcript.finish for sample in samples} == {"eos", "stop", "length"}

    alone = both.sample(["the"], seeds=[5])
    assert ids(alone) == ids(samples[5:6]), "a seed, and not its neighbours, decides a sample"


def asking(number, limit=None, prompt="the cat"):
    return Request(Key(1, number, 0), Row(prompt), seed=number, limit=limit)


@pytest.fixture
def endless(pair):
    """Only its limit ends a response, and transformers has room for two at a time."""
    both = pair(tiny_model("llama"), ignore_eos=True, max_new_tokens=20, micro_batch_tokens=64)
    both.sync()
    return both


def stepped(both, requests=(), steps=50):
    """What each step of the engine ended, for those that ended any."""
    ended = [both.step(requests), *(both.step() for _ in range(steps - 1))]
    return [each for each in ended if each]


def test_each_request_has_its_own_limit_and_comes_back_as_soon_as_the_engine_can(endless):
    calls = stepped(endless, [asking(0), asking(1, limit=3)])
    lengths = [{each.key.group: len(each.logprobs) for each in call} for call in calls]
    assert lengths == ([{1: 3}, {0: 20}] if endless.config.engine == "vllm" else [{0: 20, 1: 3}])

    short, whole, beyond = (endless.generate([asking(1, limit)]) for limit in (3, None, 99))
    assert ids(short) == [ids(whole)[0][:3]]
    assert ids(beyond) == ids(whole), "no limit outruns max_new_tokens"


def test_a_request_that_joins_others_under_way_is_sampled_as_it_is_alone(endless):
    requests = [*map(asking, range(3)), asking(3, prompt="a")]
    alone = [endless.generate([each])[0] for each in requests]
    calls = stepped(endless, requests[:3], steps=1)
    assert sum(map(len, calls)) < 3
    calls += stepped(endless, requests[3:])
    together = sorted((each for call in calls for each in call), key=lambda each: each.key)
    assert ids(together) == ids(alone)
    assert endless.gap(together) < EXACT


def test_a_response_goes_on_with_new_weights_and_each_action_is_its_own_versions(pair):
    settings = {"ignore_eos": True, "max_new_tokens": 20, "engine_args": {"block_size": 32}}
    both, distributions = pair(tiny_model("llama"), interruptible=True, **settings), []
    both.sync()
    # The prompt fills blocks of vLLM's prefix cache, which the last request must not find there.
    requests = [asking(number, prompt=PROMPTS[2]) for number in range(3)]
    for request in requests[:2]:
        assert not stepped(both, [request], steps=5)
        distributions.append(copy.deepcopy(both.model))
        both.perturb()
        both.sync(resume=True)
    distributions.append(both.model)
    samples = sorted(chain(*stepped(both, requests[2:])), key=lambda each: each.key)
    assert [sorted(set(each.versions)) for each in samples] == [[0, 1, 2], [1, 2], [2]]
    for sample in samples:
        actions, by_version = sample.transcript.action_ids, []
        for both.model in distributions:
            by_version.append(both.distribution(sample)[np.arange(20), actions])
        own = np.array(by_version)[sample.versions, np.arange(20)]
        assert sample.logprobs == pytest.approx(own, abs=EXACT)
        assert np.abs(sample.logprobs - by_version[0]).max() > 0.1


@pytest.mark.parametrize(
    ("sampling", "ranks"), [(Sampling(0), {0}), (Sampling(1.0, top_k=3), {0, 1, 2})]
)
def test_a_request_has_sampling_of_its_own_and_the_logprobs_of_training(pair, sampling, ranks):
    both = pair(tiny_model("llama"), temperature=0.5, ignore_eos=True)
    both.sync()
    *own, usual = both.generate(
        [*(replace(asking(n), sampling=sampling) for n in range(4)), asking(4)]
    )

    def ranked(sample):
        rows = zip(both.distribution(sample), sample.transcript.action_ids, strict=True)
        return {int((row > row[action] + 1e-5).sum()) for row, action in rows}

    assert set().union(*map(ranked, own)) == ranks
    assert max(ranked(usual)) > 2
    assert both.gap(own) < EXACT


def test_a_rollback_makes_the_engine_forget_the_requests_under_way(endless):
    assert len(endless.step([*map(asking, range(3))])) < 3
    endless.perturb()
    endless.sync()
    ((fresh,),) = stepped(endless, [asking(7)])
    assert (fresh.key.group, fresh.versions.tolist()) == (7, [1] * 20)
    assert endless.gap([fresh]) < EXACT


def test_an_incomplete_or_corrupt_sync_takes_the_engine_out_of_service(pair, monkeypatch):
    both = pair(tiny_model("llama"))
    both.sync()
    with pytest.raises(RunError, match="asked for weights version 1, but it holds version 0"):
        both.call("generate", [], 1).result()

    def refused(reason):
        with pytest.raises(SyncFailed, match=reason):
            both.sync()
        with pytest.raises(RunError, match="no whole set"):
            both.sample(PROMPTS)
        monkeypatch.undo()
        both.connect()

    def rolled(label, data):
        return label, data.roll(8)

    fill, pack = bucket.fill, bucket.pack
    monkeypatch.setattr(bucket, "fill", lambda tensors, limit: fill(list(tensors)[:-1], limit))
    refused("1 tensors never came, such as lm_head")
    monkeypatch.delitem(both.sender._base, "model.norm.weight")  # It is not even announced.
    refused("1 (tensors never came|of .* not wholly overwritten), such as model.norm")
    monkeypatch.setattr(bucket, "pack", lambda *args: rolled(*pack(*args)))
    refused("failed its checksum")

    both.perturb()
    both.sync()
    assert both.gap(both.sample(PROMPTS)) < EXACT


def test_weights_pass_through_a_window_smaller_than_a_tensor(pair):
    both = pair(tiny_model("llama"), bucket_mb=0.01)
    both.connect(window=True)
    both.perturb()
    both.sync()
    assert both.gap(both.sample(PROMPTS)) < EXACT


def test_logits_are_not_rounded_to_bf16(pair):
    both = pair(tiny_model("llama", tie_word_embeddings=False), policy={"dtype": "bf16"})
    tensors = plain_tensors(both.model)
    head = tensors.pop("lm_head.weight").data.add_(1)  # Near 32, bf16 counts in steps of 0.25.
    for name, tensor in tensors.items():
        tensor.data.fill_(".layers." not in name)  # Every last hidden state is then all ones.
    both.sync()
    expected = head.float().sum(1).log_softmax(0).cpu().numpy()
    for sample in both.sample(PROMPTS[:1]):
        assert sample.logprobs == pytest.approx(expected[sample.transcript.action_ids], abs=1e-3)


@pytest.mark.parametrize(
    "lora",
    [LoraConfig(rank=2), LoraConfig(rank=9, alpha=5, targets=["v_proj", "up_proj"])],
    ids=["every layer", "parts of vLLM's fused layers"],
)
def test_the_engine_follows_the_adapters_on_a_base_that_came_once(pair, lora):
    both = pair(tiny_model("llama"), policy={"lora": lora}, engine_args={"block_size": 32})
    with pytest.raises(SyncFailed, match="only the adapters came"):
        both.sync(everything=False)
    both.connect()
    both.perturb()
    both.sync(everything=True)
    for everything in (None, True):  # Beside a new engine, an old one gets the base again.
        before = both.sample(PROMPTS)  # The long prompt is now in vLLM's prefix cache.
        assert both.gap(before) < EXACT
        both.perturb()
        assert both.gap(before) > 0.1
        both.call("sleep").result()
        both.sync(everything)
        both.call("wake").result()
    assert both.gap(both.sample(PROMPTS)) < EXACT


def test_an_update_of_a_ten_thousandth_reaches_a_bf16_engine_exactly_and_alone(pair):
    both = pair(tiny_model("llama"), policy={"lora": LoraConfig(rank=8), "dtype": "bf16"})
    assert both.call("notes").result() == [f"generates with {both.config.engine}"]
    both.sync()
    name = "model.layers.1.mlp.down_proj"
    layer = both.model.pretrained.get_submodule(name)
    weight, a, b = (
        each.weight.data for each in (layer.base_layer, layer.lora_A.default, layer.lora_B.default)
    )
    b.normal_().mul_(1e-4 * weight.norm() / (2 * b @ a).norm())
    change = 2 * b.double() @ a.double()
    assert ((weight + change).bfloat16() == weight).float().mean() > 0.9, "a merge would lose it"

    trained = [each for each in both.model.parameters() if each.requires_grad]
    assert both.sync() == sum(each.nbytes for each in trained)
    assert torch.equal(both.look(partial(remote.change_by_adapter, name)), change.cpu())


def test_adapters_that_vllm_cannot_take_are_merged_and_the_role_says_so(pair):
    both = pair(tiny_model("gpt2"), policy={"lora": LoraConfig(rank=2)})
    whole = both.sync()
    both.perturb()
    sent, notes = both.sync(), both.call("notes").result()
    assert both.gap(both.sample(PROMPTS)) < EXACT
    if both.config.engine == "transformers":
        assert (len(notes), sent < whole / 5) == (1, True)
        return
    assert "merges the adapters into its weights, because vLLM has no LoRA for" in notes[1]
    with pytest.raises(SyncFailed, match="only the adapters came"):
        both.sync(everything=False)


def test_a_bf16_base_is_unchanged_by_a_hundred_syncs(pair):
    both = pair(
        tiny_model("llama"), policy={"lora": LoraConfig(rank=2), "dtype": "bf16"}, bucket_mb=1
    )
    initial = {name: tensor.clone() for name, tensor in both.model.state_dict().items()}
    both.sync()
    before = both.sample(PROMPTS[:1])
    for _ in range(99):
        both.perturb(0.02)
        both.sync()
    assert ids(both.sample(PROMPTS[:1])) != ids(before)
    both.model.load_state_dict(initial)
    both.sync()
    for first, second in zip(before, both.sample(PROMPTS[:1]), strict=True):
        np.testing.assert_array_equal(first.logprobs, second.logprobs)
