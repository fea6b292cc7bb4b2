import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from actors.errors import InputError, RunError
from actors.rewards.rules.signatures import read_openrlhf
from tests.rewards.samples import problems, python, rewarder, sample, samples, score, values

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def rule(tmp_path):
    def write(code):
        (tmp_path / "mine.py").write_text(textwrap.dedent(code))
        return f"{tmp_path}/mine.py:f"

    return write


def ends(pid):
    for _ in range(600):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_a_rule_gets_prompt_and_response_apart(rule):
    shown = sample("no idea", prompt="For example: #### 42. What is 6 x 7?", label="42")
    function = rule(
        "def f(prompt, response, label): return (label in response) + len(prompt) / 100"
    )
    assert values(score("rule", [shown], function=function)) == [0.36]
    assert values(score("rule", [shown], function="regex", args={"pattern": "#### 42"})) == [0]


def test_a_parley_rule_gets_columns_and_args_but_no_clashing_column(rule):
    function = rule("def f(p, r, scale, **columns): return scale * columns['n'] + len(columns)")
    scores = score("rule", [sample("a", n=2, r="x")], function=function, args={"scale": 10})
    assert values(scores) == [21]


def test_an_openrlhf_function_works_unchanged(rule):
    function = rule("""
        import numpy as np
        def f(queries, prompts, labels, **kwargs):
            assert (queries, prompts, labels) == (
                ["Q: a", "user: Hi\\nassistant: b"], ["Q: ", "user: Hi\\nassistant: "], ["007", ""]
            )
            logs = {"each": np.array([5, 6]), "whole": np.float32(9), "text": "no"}
            return {"rewards": np.array([[1.5], [2]]), "scores": [0, 1], "extra_logs": logs}
    """)
    batch = [sample("a", label="007"), sample("b", prompt=CHAT)]
    scores = score("rule", batch, function=function, signature="openrlhf")
    assert values(scores) == [1.5, 2]
    assert scores[1].counts == {"logs/scores": 1, "logs/each": 6, "logs/whole": 9}


def test_openrlhf_results_may_be_tensors():
    rewards = torch.tensor([0.5, 2], dtype=torch.bfloat16, requires_grad=True)
    scores = read_openrlhf({"rewards": list(rewards), "extra_logs": {"raw": rewards}}, 2)
    assert values(scores) == [each.counts["logs/raw"] for each in scores] == [0.5, 2]


def test_a_verl_function_works_unchanged(rule):
    function = rule("""
        def f(*, data_source, solution_str, ground_truth, extra_info=None):
            right = solution_str == ground_truth
            return {"score": extra_info["points"], "acc": right} if data_source == "a" else right
    """)
    layout = {"reward_model": {"ground_truth": "4"}, "extra_info": {"points": 3}}
    batch = [sample("4", data_source="a", **layout), sample("5", data_source="b", **layout)]
    scores = score("rule", batch, function=function, signature="verl")
    assert values(scores) == [3, 0]
    assert scores[0].counts == {"logs/acc": 1}


def test_an_async_trl_function_gets_messages_and_may_abstain(rule):
    function = rule("""
        async def f(completions, task, **kwargs):
            assert kwargs["prompts"][0][0]["content"] == "Hi"
            return [len(c[0]["content"]) if t else None for c, t in zip(completions, task)]
    """)
    batch = [sample("abc", prompt=CHAT, task="x"), sample("d", prompt=CHAT)]
    assert values(score("rule", batch, function=function, signature="trl")) == [3, None]


def test_async_calls_overlap_and_keep_their_order(rule):
    function = rule("""
        import asyncio
        second = asyncio.Event()
        async def f(prompt, response):
            await second.wait() if response == "1" else second.set()
            return int(response)
    """)
    assert values(score("rule", samples("1", "2"), function=function, deadline=20)) == [1, 2]


def test_a_module_rule_is_found_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "pack").mkdir()
    (tmp_path / "pack/rules.py").write_text("def f(prompt, response): return 4")
    (tmp_path / "pack/__init__.py").touch()
    monkeypatch.chdir(tmp_path)
    assert problems("rule", function="pack.rules:f") == ""
    assert "does not define 'g'" in problems("rule", function="pack.rules:g")
    assert values(score("rule", samples(""), function="pack.rules:f")) == [4]


def test_a_sleeping_rule_is_stopped_and_its_sample_named(rule):
    function = rule("import time\ndef f(p, r): time.sleep(3600 * (r == 'b')); return 1")
    with pytest.raises(RunError, match=r"rewards\.it could not score row 1: .* deadline of 1 s"):
        score("rule", samples("a", "b", "c"), function=function, deadline=1)


@pytest.mark.parametrize(
    ("signature", "code", "reason"),
    [
        ("parley", "def f(p, r): return time.sleep(3600) if r == 'b' else 1", "deadline"),
        ("parley", "def f(p, r): return os._exit(3) if r == 'b' else 1", "status 3"),
        ("parley", "def f(p, r): return sys.exit(3) if r == 'b' else 1", "SystemExit"),
        ("parley", "def f(p, r): return 1 / (r != 'b')", "ZeroDivisionError at mine.py:2"),
        (
            "parley",
            "def g(r): return __import__('yaml').safe_load('[' if r == 'b' else '1')\n"
            "def f(p, r): return g(r)",
            "ParserError at mine.py:2 in g, called from mine.py:3 in f: ",
        ),
        ("parley", "def f(p, r): return None if r == 'b' else 1", "None, not a finite"),
        ("parley", "def f(p, r): return '1' if r == 'b' else 1", "'1', not a finite"),
        (
            "parley",
            "async def f(p, r):\n await asyncio.sleep(0)\n return os._exit(4) if r == 'b' else 1",
            "status 4",
        ),
        ("trl", "def f(completions): return [1 / (c != 'b') for c in completions]", "ZeroDiv"),
        ("trl", "def f(completions): return [1 for c in completions if c != 'b']", "0 scores"),
        (
            "trl",
            "def f(completions): return [c != 'b' or os.kill(os.getpid(), 9) for c in completions]",
            "signal 9",
        ),
    ],
)
def test_one_bad_sample_fails_alone(rule, signature, code, reason):
    function = rule(f"import asyncio, os, sys, time\n{code}")
    settings = {"signature": signature, "deadline": 2, "on_error": "drop"}
    scores = score("rule", samples("a", "b", "c"), function=function, **settings)
    assert [each.value for each in scores] == [1, None, 1]
    assert reason in scores[1].error


def test_a_rule_may_use_signals_and_print_when_called_from_threads_that_end(rule, capfd):
    function = rule("""
        import os, signal
        def f(prompt, response):
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.raise_signal(signal.SIGALRM)
            print("chatter")
            return os.getpid()
    """)
    with ThreadPoolExecutor(1) as thread:
        opened = thread.submit(rewarder, "rule", function=function).result()
    with opened as it, ThreadPoolExecutor(1) as thread:
        (first,) = values(thread.submit(it.score, samples("a")).result())
        assert values(it.score(samples("b"))) == [first]
    assert not psutil.pid_exists(int(first))
    assert capfd.readouterr() == ("", "chatter\nchatter\n")


def test_a_child_that_dies_between_calls_costs_no_sample(rule):
    with rewarder("rule", function=rule("import os\ndef f(p, r): return os.getpid()")) as it:
        (pid,) = values(it.score(samples("a")))
        psutil.Process(int(pid)).kill()
        assert ends(int(pid))
        scores = it.score(samples("a", "b"))
    assert pid not in values(scores)
    assert scores[0].counts == {"restarts": 1}


def test_nothing_of_a_rule_outlives_a_killed_parent(rule, tmp_path):
    function = rule("""
        import os, pathlib, re, subprocess
        def f(prompt, response):
            grandchild = subprocess.Popen(["sleep", "120"])
            pathlib.Path(response).write_text(f"{os.getpid()} {grandchild.pid}")
            re.match("(a+)+$", "a" * 34 + "b")  # Holds the GIL for minutes.
    """)
    pids = tmp_path / "pids"
    code = "import sys; from tests.rewards.samples import *\n"
    code += "score('rule', samples(sys.argv[2]), function=sys.argv[1])"
    with python(code, function, str(pids)) as parent:
        while not (pids.exists() and pids.read_text()):
            assert parent.poll() is None
            time.sleep(0.05)
    assert [ends(int(pid)) for pid in pids.read_text().split()] == [True, True]


def test_a_rule_that_fails_to_import_is_explained(rule):
    with pytest.raises(InputError, match=r"rewards\.it\.function: .* at mine\.py:1: No module"):
        rewarder("rule", function=rule("import not_installed\ndef f(p, r): return 1"))


def test_the_check_reads_a_rule_without_running_it(rule):
    assert problems("rule", function=rule("raise SystemExit\nfrom math import fsum as f")) == ""
    assert "does not define 'f'. It defines ['g']" in problems("rule", function=rule("def g(): 1"))
    assert "line 2 is not valid Python" in problems("rule", function=rule("\ndef f(:"))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"function": "absent.py:f"}, "there is no file absent.py"),
        ({"function": "absent.module:f"}, "there is no module"),
        ({"function": "exact"}, "exact_match, regex"),
        ({"function": "regex"}, "needs 'pattern'"),
        ({"function": "regex", "args": {"pattern": "("}}, "not a regular expression"),
        ({"function": "length", "args": {"size": 3}}, "does not take ['size']"),
        ({"function": "length", "args": {"target": "3"}}, "must be of type int"),
        ({"function": "length", "signature": "trl"}, "signature"),
        ({"function": "length", "where": {"task": 1}}, "rewards.it.where: the data has no column"),
        ({"function": "math"}, "no column 'label'. Beside the prompt it has ['answer']"),
    ],
)
def test_the_check_names_what_is_wrong(settings, expected):
    assert expected in problems("rule", ["answer"], **settings)


def test_the_check_accepts_a_label_in_the_layout_of_verl():
    assert problems("rule", ["reward_model"], function="math") == ""


def test_an_argument_that_no_column_fills_is_named_beside_those_on_offer(tmp_path):
    (tmp_path / "mine.py").write_text("def f(prompt, response, answer, unit=1, **rest): return 1")
    rule = {"function": f"{tmp_path}/mine.py:f", "on_error": "drop"}
    [found] = score("rule", [sample("a", word="4")], **rule)
    assert found.error.endswith(
        "'answer' is neither a column nor in `args`. It is offered ['word']"
    )
