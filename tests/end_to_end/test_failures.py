"""Runs that must end, and end cleanly."""

import json
import shutil

import pytest

from tests.runs import Run, survivors, tiny_settings
from tests.tiny import tiny_model

LEAN = {"data": {"samples_per_prompt": 4}, "algorithm": {"advantage": "grpo", "kl_coef": 0}}


def test_a_worker_that_cannot_load_ends_the_run_and_leaves_no_process(tmp_path):
    broken = shutil.copytree(tiny_model("llama", "bpe"), tmp_path / "broken")
    config = json.loads((broken / "config.json").read_text())
    run = Run(tiny_settings(tmp_path, reference={"model": str(broken)}, **LEAN))
    run.start("algorithm.kl_coef=0.1")
    run.until((run.dir / "config.yaml").exists)  # The check has passed, and Ray is yet to start.
    (broken / "config.json").write_text(json.dumps(config | {"hidden_act": "unheard-of"}))
    run.until(lambda: (run.dir / "logs/reference-0.log").exists())
    processes = run.descendants()
    assert run.process.wait(600) in (1, 2)
    (message,) = [line for line in run.output.splitlines() if line.startswith("error: ")]
    assert "reference" in message
    assert "unheard-of" in message
    assert "Traceback" not in run.output
    assert not survivors(processes, seconds=0)


@pytest.mark.parametrize("while_stepping", [False, True])
def test_ctrl_c_while_starting_or_twice_exits_at_once(tmp_path, while_stepping):
    settings = tiny_settings(tmp_path, **LEAN)
    (tmp_path / "rules.py").write_text(
        "import pathlib, time\n"
        "def letters(prompt, response, **columns):\n"
        "    pathlib.Path(__file__).with_name('scoring').touch()\n"
        "    time.sleep(3600)\n"
    )
    run = Run(settings).start()
    run.until(((tmp_path / "scoring") if while_stepping else run.dir / "logs/policy-0.log").exists)
    processes = run.descendants()
    run.interrupt()
    if while_stepping:
        run.until(lambda: "Signal again" in run.output)
        run.interrupt()
    run.wait(130)
    assert "Traceback" not in run.output
    assert not survivors(processes, seconds=0)
