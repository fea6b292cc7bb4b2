"""What a weight sync costs the trainer as engines are added, on the real channel over loopback."""

import argparse
import os
import socket
import struct
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

import torch

from actors.weight_sync.channel import ChannelReceiver, ChannelSender
from actors.weight_sync.channel_info import ChannelInfo

BUCKETS, BUCKET_BYTES = 8, 2**23
_BYTES_ACKED = struct.Struct("120xQ")  # In Linux's tcp_info.


def bytes_sent() -> int:
    """By this process, over all its TCP connections, as the kernel counts them."""
    total = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if descriptor.readlink().name.startswith("socket:"):
                with socket.socket(fileno=os.dup(int(descriptor.name))) as own:
                    info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
                total += _BYTES_ACKED.unpack(info)[0]
    return total


def engines(info: ChannelInfo) -> None:
    """Each is a thread."""

    def receive(member: int) -> ChannelReceiver:
        receiver = ChannelReceiver(info, member)
        while size := receiver.hear():
            assert receiver.fetch(size)[-1] == 1
        return receiver

    with ThreadPoolExecutor(info.receivers) as threads:
        for receiver in list(threads.map(receive, range(1, info.receivers + 1))):
            receiver.close()


def sync(count: int, others: ProcessPoolExecutor) -> None:
    sender, data = ChannelSender("127.0.0.1", count, 120), torch.ones(BUCKET_BYTES).byte()
    receiving = others.submit(engines, sender.info)

    def send(buckets: int) -> None:
        for _ in range(buckets):
            sender.tell(len(data))
            sender.carry(data)

    send(1)  # It connects.
    before, began = bytes_sent(), time.perf_counter()
    send(BUCKETS)
    seconds, copies = time.perf_counter() - began, (bytes_sent() - before) / BUCKETS / len(data)
    sender.tell(None)
    receiving.result()
    sender.close()
    print(f"{count:3} engines: the trainer sent {copies:.1f} times the weights, in {seconds:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    counts = parser.parse_args().engines
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        for each in counts:
            sync(each, process)
