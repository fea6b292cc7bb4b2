"""What a weight sync sends, and how it fails."""

import os
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest
import torch

from actors.rollout.transformers_engine import TransformersEngine
from actors.weight_sync.channel import ChannelReceiver, ChannelSender
from actors.weight_sync.channel_info import SyncFailed
from actors.weight_sync.sender import WeightSender
from tests.runs import InProcess, tiny_settings

GRPO = {"data": {"samples_per_prompt": 2}, "algorithm": {"advantage": "grpo", "kl_coef": 0}}


@pytest.mark.parametrize("merges", [None, "it must"])
def test_a_run_sends_the_base_once_unless_an_engine_merges(tmp_path, monkeypatch, merges):
    send, sizes = WeightSender.send, []
    monkeypatch.setattr(WeightSender, "send", lambda *args: sizes.append(send(*args)))
    monkeypatch.setattr(TransformersEngine, "merges", merges)
    settings = tiny_settings(tmp_path, policy={"lora": {"rank": 2}}, run={"max_retries": 0}, **GRPO)
    run = InProcess(settings).finish()
    assert [size > sizes[0] / 5 for size in sizes] == [True, bool(merges), bool(merges)]
    assert run.output.count("merges the adapters") == bool(merges)


def test_a_failed_sync_gives_the_reasons_of_engine_and_sender(tmp_path, monkeypatch):
    def refuse(engine, version, needs_base):
        engine._receiver.close()
        raise SyncFailed("no room for lm_head")

    monkeypatch.setattr(TransformersEngine, "receive", refuse)
    run = InProcess(tiny_settings(tmp_path, **GRPO)).finish(status=1)
    assert "did not reach the engines: no room for lm_head; sending failed" in run.output


def send_until_it_fails(sender):
    """The seconds that it took to notice."""
    sender.tell("two buckets")
    data = torch.ones(8, dtype=torch.uint8, device="cuda" if torch.cuda.is_available() else "cpu")
    sender.carry(data)
    began = time.monotonic()
    with pytest.raises(ConnectionError, match="the other side has gone"):
        sender.carry(data)
    return time.monotonic() - began


def hang_up_in_the_second_bucket(info):
    """Its group stays open, as NCCL's seems to when a member has died."""
    receiver = ChannelReceiver(info, 1)
    receiver.hear()
    assert receiver.fetch(8).tolist() == [1] * 8
    receiver._line.say("ready")
    receiver._line.close()
    return receiver


@pytest.mark.skipif(torch.cuda.is_available(), reason="NCCL refuses two members on one GPU")
def test_a_broadcast_does_not_wait_for_a_member_that_has_hung_up(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    sender = ChannelSender("127.0.0.1", 1, timeout=60)
    with ThreadPoolExecutor(1) as thread:
        receiving = thread.submit(hang_up_in_the_second_bucket, sender.info)
        assert send_until_it_fails(sender) < 30
    receiving.result().close()
    sender.close()


def die_on_the_second_gpu(info):
    torch.cuda.set_device(1)
    hang_up_in_the_second_bucket(info)
    os._exit(1)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")
def test_a_sender_leaves_an_nccl_broadcast_whose_member_has_died():
    sender = ChannelSender("127.0.0.1", 1, timeout=120)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        process.submit(die_on_the_second_gpu, sender.info)
        assert send_until_it_fails(sender) < 30
    sender.close()
    assert torch.ones(2, device="cuda").sum() == 2
