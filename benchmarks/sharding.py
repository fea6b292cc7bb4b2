"""Each ZeRO-3 rank's peak memory beside its own share: `python -m benchmarks.sharding`.

Real policies in bf16, one process each, with random weights. The peak is the kernel's: the most
resident memory during a phase, mapped files included. From it goes what the process held after it
had done the same with a tiny model, which is Python and its libraries.
"""

import argparse
import math
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from actors.rendezvous import World, serve_store
from orchestrator.cluster import heap
from orchestrator.cluster.host import Host

SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 32000}
TINY = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 300}
# The weight in bf16, and in fp32 its master, its gradient and Adam's two moments.
BYTES_PER_PARAMETER = 2 + 4 + 4 + 8
REDUCE_BUCKET = 2 * 2**25  # The bytes that DeepSpeed keeps on each rank for reducing gradients.


def save_model(folder, layers, sizes):
    """Returns the number of its parameters, and those of the largest tensor."""
    import torch
    import transformers

    from tests.tiny import tiny_tokenizer

    config = transformers.LlamaConfig(num_hidden_layers=layers, num_attention_heads=8, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    tiny_tokenizer("bytes").save_pretrained(folder)
    return model.num_parameters(), max(parameter.numel() for parameter in model.parameters())


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def phase(name, found):
    """As one call to a worker, which gives back its free memory when the call ends."""
    heap.release_memory()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, began = resident("VmRSS"), time.process_time()
    yield
    found[name] = before, resident("VmHWM"), time.process_time() - began


def live_through(world, folder, once_loaded=lambda: None):
    """For each phase: the memory before it, its peak, and its CPU seconds."""
    import numpy as np
    import torch.distributed as dist

    from actors.bridge import Tokens
    from actors.config import LossConfig, PolicyConfig, RolloutConfig
    from actors.roles.policy import Policy
    from actors.training.export import Export, export_checkpoint

    config = PolicyConfig(model=str(folder / "initial"), dtype="bf16", zero_stage=3)
    example = [Tokens(np.arange(3, dtype=np.int32), 1, np.arange(2, dtype=np.int32))]
    found, host = {}, Host()
    with phase("load", found):
        host.start(lambda: Policy(config, RolloutConfig(), LossConfig(), 0, world))
    once_loaded()
    policy = host.role
    policy.optimize([example], lambda _, output: {"loss": output[0].sum()}, lr_scale=1.0)
    with phase("save", found):
        counters = policy.save(folder / "saved")
        policy.flush()
    assert policy.saved()
    dist.barrier()
    with phase("resume", found):
        policy.load(folder / "saved", counters)
    if world.rank == 0:  # As at the end of a run, beside its share.
        with phase("export", found):
            export = Export("policy", folder / "saved", config, [], False, None)
            export_checkpoint(export, folder / "exported")
    dist.barrier()
    return found


def measure(world, root):
    heap.use_huge_pages()
    live_through(world, root / "tiny")
    heap.release_memory()
    idle = resident("VmRSS")
    found = live_through(world, root / "large", heap.reuse_memory)
    return {name: (before - idle, peak - idle, cpu) for name, (before, peak, cpu) in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=20)
    arguments = parser.parse_args()
    ranks = arguments.ranks
    os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")
    _store, address = serve_store("127.0.0.1", 600)
    with tempfile.TemporaryDirectory() as root:
        save_model(Path(root, "tiny/initial"), 1, TINY)
        parameters, largest = save_model(Path(root, "large/initial"), arguments.layers, SIZES)
        with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
            worlds = [World(rank, ranks, address) for rank in range(ranks)]
            results = list(pool.map(measure, worlds, [Path(root)] * ranks))

    share = math.ceil(parameters / ranks) * BYTES_PER_PARAMETER + REDUCE_BUCKET
    print(
        f"{parameters / 1e6:.0f}M parameters on {ranks} ranks. A share is {megabytes([share])} MB."
    )
    print(
        f"Two of the largest tensors, in bf16 and fp32: {megabytes([4 * largest, 8 * largest])} MB"
    )
    print("\n| Phase | Peak above the share | Peak above the phase's start | CPU seconds |")
    print("|---|---|---|---|")
    for name in results[0]:
        rows = [found[name] for found in results if name in found]
        above = megabytes(peak - share for _, peak, _ in rows)
        added = megabytes(peak - before for before, peak, _ in rows)
        print(f"| {name} | {above} | {added} | {sum(cpu for *_, cpu in rows):.1f} |")


def megabytes(sizes):
    return ", ".join(f"{size / 1e6:.0f}" for size in sizes)


if __name__ == "__main__":
    main()
