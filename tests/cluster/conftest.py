"""One embedded Ray with four logical GPUs. Ray takes its settings at import, so it has a process
of its own, and each `async def` test here runs there.
"""

import asyncio
import contextlib
import inspect
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from orchestrator.cluster.connect import connect

_open = contextlib.ExitStack()


def _connect():
    _open.enter_context(connect(None, num_cpus=2, num_gpus=4))


def _disconnect():
    _open.close()


def _run(test, arguments):
    try:
        asyncio.run(test(**arguments))
    except pytest.fail.Exception as failure:  # It cannot be pickled.
        raise AssertionError(str(failure)) from None


@pytest.fixture(scope="module")
def cluster():
    with ProcessPoolExecutor(1, get_context("spawn"), _connect) as executor:
        yield executor
        executor.submit(_disconnect).result()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    pyfuncitem.funcargs["cluster"].submit(_run, test, arguments).result(300)
    return True
