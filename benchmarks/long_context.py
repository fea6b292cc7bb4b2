"""A long sequence on one rank, and split over several: `python -m benchmarks.long_context`.

The real trainer makes one update on the CPU, in fp32. Its activations are all that the update adds
to the process's resident memory, at the peak. So they include what the ranks' exchanges take.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from actors.bridge import Tokens
from actors.config import TrainerConfig
from actors.dry_load import shape_of
from actors.models.loading import load_language_model
from actors.rendezvous import World, serve_store
from actors.training.trainer import Trainer
from benchmarks.memory import save_model
from orchestrator.plan.memory import Workload, footprint

_VOCABULARY, _PROMPT = 1024, 16
_SIZES = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 4}
_SIZES |= {"num_attention_heads": 8, "head_dim": 16, "vocab_size": _VOCABULARY}
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
_ENVIRONMENT["MALLOC_MMAP_THRESHOLD_"] = "65536"  # A tensor that is released leaves at once.


def _bytes(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(world, folder, tokens, checkpointing):
    """The measured and the estimated bytes, and the norm of the gradient."""
    config = TrainerConfig(
        model=folder,
        dtype="fp32",
        workers=world.size,
        sequence_parallel=world.size,
        gradient_checkpointing=checkpointing,
        deepspeed={"zero_optimization": {"reduce_bucket_size": 2**16}},
    )
    model = load_language_model("model", config, vocab_size=_VOCABULARY)
    workload = Workload(config, shape_of(model), config.dtype, longest=tokens, step=tokens)
    trainer = Trainer("model", model, config, world)
    ids = np.random.default_rng(0).integers(_VOCABULARY, size=tokens, dtype=np.int32)

    def update(length):
        sequence = Tokens(ids[:length], _PROMPT, np.arange(_PROMPT - 1, length - 1, dtype=np.int32))
        examples = [[sequence]] if world.rank == 0 else []
        return trainer.optimize(examples, lambda _, output: {"loss": -output[0].mean()}, 0.0)

    update(4 * _PROMPT)  # So that Adam's moments exist, and the libraries have loaded.
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before, norm = _bytes("VmRSS"), update(tokens).grad_norm
    estimate = footprint(workload, gpu=None).phases["train"]["activations"]
    return _bytes("VmHWM") - before, estimate, norm


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16_000)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_args()
    os.environ |= _ENVIRONMENT
    first = {}
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, "qwen3", _SIZES)
        for ranks in arguments.ranks:
            _store, address = serve_store("127.0.0.1", 600)
            spawn = multiprocessing.get_context("spawn")
            pools = [ProcessPoolExecutor(1, spawn) for _ in range(ranks)]
            for checkpointing in (False, True):
                run = (folder, arguments.tokens, checkpointing)
                calls = [
                    pool.submit(measure, World(rank, ranks, address), *run)
                    for rank, pool in enumerate(pools)
                ]
                peak, estimate, norm = max(call.result() for call in calls)
                print(
                    f"{ranks} ranks, checkpointing {checkpointing!s:5}: {peak / 2**20:4.0f} MiB "
                    f"({peak / first.setdefault(checkpointing, peak):.0%}), "
                    f"estimate {estimate / 2**20:4.0f} MiB, gradient norm {norm:.7f}",
                    flush=True,
                )
            for pool in pools:
                pool.shutdown()


if __name__ == "__main__":
    main()
