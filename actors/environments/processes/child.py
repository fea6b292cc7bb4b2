"""A process that calls a user's code, on its main thread, for one episode at a time."""

import ctypes
import os
import signal
import socket
import traceback
from contextlib import suppress
from typing import NoReturn

from actors.environments.processes import frames
from actors.environments.users.code import Code, Interrupted
from actors.rewards.rules.calls import describe

INTERRUPT = signal.SIGUSR1
"""Ends the call under way. The process then closes its environment, and exits."""
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def serve(connection: socket.socket, code: Code) -> NoReturn:
    """It begins with `INTERRUPT` blocked."""
    try:
        with suppress(Interrupted, EOFError, ConnectionError):
            _answer_calls(connection, code)
        code.cancel_tasks()
        code.close()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # The handlers that would run at an exit are the parent's.


def _answer_calls(connection: socket.socket, code: Code) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(INTERRUPT, _interrupt)
    try:
        while True:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [INTERRUPT])
            code.wait_for(connection)
            _answer(connection, code)
    finally:
        signal.signal(INTERRUPT, signal.SIG_IGN)


def _answer(connection: socket.socket, code: Code) -> None:
    method, arguments = frames.receive(connection)
    if method is Code.close:  # An interruption is a request for just that.
        signal.pthread_sigmask(signal.SIG_BLOCK, [INTERRUPT])
    try:
        result = method(code, *arguments)
    except Interrupted:
        raise
    except BaseException as error:  # sys.exit() is this call's failure too.
        frames.report(connection, "raised", describe(error))
    else:
        frames.report(connection, "returned", result)


def _interrupt(*_: object) -> None:
    signal.signal(INTERRUPT, signal.SIG_IGN)
    raise Interrupted
