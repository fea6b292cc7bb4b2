"""A rule in the calling thread."""

import contextlib
import io
import os
import signal
import sys

import pytest

from actors.errors import InputError, RunError
from actors.rewards.kinds.rule import RuleRewarder
from tests.rewards.samples import config, sample, samples, score, values

IMPORTS = "import asyncio, os, pdb, signal, sys, time\n"
sync_and_async = pytest.mark.parametrize("define", ["def", "async def"])


@pytest.fixture
def rule(tmp_path, monkeypatch):
    def write(code):
        (tmp_path / "mine.py").write_text(IMPORTS + code)
        return f"{tmp_path}/mine.py:f"

    monkeypatch.setattr(sys, "path", sys.path.copy())
    return write


@pytest.fixture
def raises_on_signals():
    """A shell starts a background job with SIGINT ignored."""

    def handle(number, frame):
        signal.signal(number, signal.SIG_IGN)
        raise SystemExit(143)

    before = signal.signal(signal.SIGTERM, handle)
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, before)


def inline(transcripts, **settings):
    made = config("rule", on_error="drop", **settings)
    with contextlib.closing(RuleRewarder("it", made, inline=True)) as rewarder:
        return rewarder.score(transcripts)


def test_the_rule_runs_in_this_process_past_its_deadline(rule):
    function = rule("def f(p, r): time.sleep(0.05); return os.getpid()")
    assert values(inline(samples("a"), function=function, deadline=0.001)) == [os.getpid()]


@pytest.mark.parametrize(
    ("signature", "code"),
    [
        ("parley", "def f(p, r): return {'score': 1 / (r != 'b'), 'size': 3}"),
        ("parley", "def f(p, r): return sys.exit(143) if r == 'b' else 1"),
        ("parley", "async def f(p, r): return sys.exit(3) if r == 'b' else 1"),
        ("parley", "async def f(p, r):\n if r == 'b': raise asyncio.CancelledError\n return 1"),
        ("parley", "def f(p, r): return asyncio.sleep(0, None if r == 'b' else 1)"),
        ("trl", "async def f(completions): return [1 / (c != 'b') for c in completions]"),
    ],
)
def test_scores_and_errors_are_those_of_the_child(rule, signature, code):
    batch, settings = samples("a", "b", "c"), {"function": rule(code), "signature": signature}
    scores = inline(batch, **settings)
    assert [each.value for each in scores] == [1, None, 1]
    assert scores == score("rule", batch, on_error="drop", **settings)


def test_a_rule_that_fails_to_import_is_explained(rule):
    with pytest.raises(InputError, match=r"rewards\.it\.function: .* at mine\.py:2: No module"):
        inline([], function=rule("import not_installed"))


def test_a_rule_cannot_change_the_data(rule):
    given = sample("a", labels=[1, 2])
    inline([given], function=rule("def f(p, r, labels): return labels.pop()"))
    assert given.row.columns == {"labels": [1, 2]}


def test_two_rules_keep_their_own_relative_imports(rule, tmp_path):
    for number in (1, 2):
        (folder := tmp_path / f"task{number}").mkdir()
        (folder / "known.py").write_text(f"N = {number}")
        (folder / "mine.py").write_text("from .known import N\ndef f(p, r): return N")
        assert values(inline(samples("a"), function=f"{folder}/mine.py:f")) == [number]


@sync_and_async
def test_quitting_the_debugger_ends_the_run_at_the_first_stop(rule, define, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("p r\nquit\n"))
    stop = "pdb.Pdb(nosigint=True, readrc=False).set_trace()"
    with pytest.raises(RunError, match=r"rewards\.it: you quit the debugger"):
        inline(samples("a", "b"), function=rule(f"{define} f(p, r):\n {stop}\n return 1"))
    shown = capsys.readouterr().out
    assert "'a'" in shown
    assert shown.count("-> return 1") == 1


@pytest.mark.parametrize(
    "code",
    [
        "def f(p, r): signal.raise_signal({})",
        "async def f(p, r): signal.raise_signal({}) if r == 'b' else 0; await asyncio.sleep(600)",
        "async def f(p, r):\n"
        " if r == 'b': asyncio.get_running_loop().call_soon(signal.raise_signal, {})\n"
        " await asyncio.sleep(600)",
        "signal.raise_signal({})",
    ],
)
@pytest.mark.parametrize(("number", "raised"), [(2, KeyboardInterrupt), (15, SystemExit)])
@pytest.mark.usefixtures("raises_on_signals")
def test_a_signal_is_no_failure_of_a_sample(rule, code, number, raised):
    with pytest.raises(raised):
        inline(samples(*"ab", *"c" * 40), function=rule(code.format(number)))
