import contextlib
import gc
import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor, as_completed
from unittest import mock

import psutil
import pytest

from actors.rendezvous import World, serve_store


@pytest.fixture(autouse=True)
def quick_collections():
    """DeepSpeed collects garbage many times as it starts, and each time would scan every module."""
    gc.freeze()
    yield
    gc.unfreeze()


def _run(function, *args, **kwargs):
    gc.freeze()
    return pickle.dumps(function(*args, **kwargs))  # By value, and not through shared memory.


@pytest.fixture(scope="session")
def two_ranks():
    """Calls `function(world, ...)` in one lasting pair of processes, and gives both results."""
    store, address = serve_store("127.0.0.1", 120)
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(2)]
    # NCCL refuses two ranks on one GPU, so the pair always runs on the CPU.
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, on_cpu):
        starting = [pool.submit(os.getpid) for pool in pools]
    processes = [psutil.Process(future.result()) for future in starting]

    def stop():
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def call(function, *args, **kwargs):
        futures = [
            pool.submit(_run, function, World(rank, 2, address), *args, **kwargs)
            for rank, pool in enumerate(pools)
        ]
        try:
            for future in as_completed(futures, timeout=180):
                future.result()
        except BaseException:
            stop()  # The other rank would wait for ever, and the two are out of step from here on.
            raise
        return [pickle.loads(future.result()) for future in futures]

    yield call
    stop()
    for pool in pools:
        pool.shutdown()
    del store
