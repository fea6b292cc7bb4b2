"""Runs that must end, and end cleanly."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.runs import PARLEY, Run, survivors, tiny_settings
from tests.tiny import tiny_model

LEAN = {"data": {"samples_per_prompt": 4}, "algorithm": {"advantage": "grpo", "kl_coef": 0}}
ON_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
CLUSTER = """
import subprocess, tempfile, time
from orchestrator.cluster.connect import connect

def litter():
    tempfile.mkdtemp()
    return int(subprocess.getoutput("setsid sleep 600 >/dev/null 2>&1 & echo $!"))

with connect(None, num_cpus=1):
    import ray
    print(ray.get(ray.remote(litter).remote()), flush=True)
    time.sleep(600)
"""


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
    assert "nanobind: leaked" not in run.output
    assert not survivors(processes, seconds=0)


@pytest.mark.parametrize("while_stepping", [False, pytest.param(True, marks=pytest.mark.slow)])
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


def ray_folder(processes):
    (raylet,) = [process for process in processes if process.name() == "raylet"]
    folder = Path(raylet.environ()["HOME"])
    assert folder.match("/tmp/parley-*")
    return folder


@pytest.mark.slow
def test_a_run_saves_though_its_terminal_closes_and_all_its_processes_are_signalled(tmp_path):
    run = Run(tiny_settings(tmp_path, run={"steps": 99}, checkpoint={"every": 99}, **LEAN))
    (tmp_path / "rules.py").write_text(
        "import pathlib, time\n"
        "def letters(prompt, response, **columns):\n"
        "    pathlib.Path(__file__).with_name('scoring').touch()\n"
        "    while not pathlib.Path(__file__).with_name('go').exists():\n"
        "        time.sleep(0.01)\n"
        "    return len(response)\n"
    )
    run.log.touch()
    screen, terminal = os.openpty()
    command = [sys.executable, "-c", ON_TERMINAL, *PARLEY, "train", run.config]
    run.process = subprocess.Popen(command, stdin=terminal, env=os.environ | run.devices)
    os.close(terminal)

    def scoring():
        if select.select([screen], [], [], 0)[0]:  # A full terminal would hold the run up.
            with suppress(OSError), run.log.open("ab") as log:
                log.write(os.read(screen, 4096))
        return (tmp_path / "scoring").exists()

    run.until(scoring)
    processes = run.descendants()
    folder = ray_folder(processes)

    os.close(screen)
    run.until(lambda: Path(f"/proc/{run.process.pid}/fd/2").readlink() == Path(os.devnull))
    os.killpg(run.process.pid, signal.SIGHUP)  # As the shell does.
    for process in processes:  # As Slurm and systemd do. A rule's process is left unprotected.
        with suppress(psutil.NoSuchProcess):
            if "actors.rewards.rules.child" not in " ".join(process.cmdline()):
                process.terminate()
    (tmp_path / "go").touch()

    run.wait(129)
    assert [path.name for path in (run.dir / "checkpoints").iterdir()] == ["step-000001"]
    assert not run.lines("events"), "no worker had to be replaced"
    assert not survivors(processes, seconds=0)
    assert not folder.exists()


@pytest.mark.parametrize("victim", ["process group", "raylet", "gcs_server"])
def test_a_killed_cluster_leaves_nothing_behind_and_spares_other_processes(tmp_path, victim):
    with subprocess.Popen(
        [sys.executable, "-c", CLUSTER],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        start_new_session=True,
    ) as driver:
        bystander = subprocess.Popen(["sleep", "600"], env={"PARLEY_CLUSTER": "/tmp/parley-other"})
        try:
            orphan = psutil.Process(int(driver.stdout.readline()))
            processes = [orphan, *psutil.Process(driver.pid).children(recursive=True)]
            folder = ray_folder(processes)
            if victim == "process group":
                os.killpg(driver.pid, signal.SIGKILL)
                assert not survivors(processes)
            else:
                next(process for process in processes if process.name() == victim).kill()
                assert driver.wait(120) == 1
                assert not survivors(processes, seconds=0)
                assert driver.stdout.read() == (
                    f"error: Ray's {victim} died of signal 9. The same command resumes the run.\n"
                )
            assert not folder.exists()
            assert not list(tmp_path.iterdir())
            assert bystander.poll() is None
        finally:
            driver.kill()
            bystander.kill()
            bystander.wait()
