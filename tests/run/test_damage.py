"""A run's files after a crash, a bad copy or a full disk: a command works, or gives one message."""

import json
import shutil
from contextlib import suppress
from io import StringIO

import pytest
from rich.console import Console

from actors.errors import ParleyError
from orchestrator.checkpoint.best import Best
from orchestrator.checkpoint.export import choose_checkpoint, describe_export
from orchestrator.checkpoint.store import Checkpoints
from orchestrator.config.schema import SftConfig
from orchestrator.run import sizes
from orchestrator.telemetry.folder import RunFolder
from orchestrator.telemetry.inspection.view import show_sample
from orchestrator.telemetry.report import write_report
from tests.damage import mistyped, seeds, torn
from tests.runs import InProcess, tiny_settings

MANIFEST = "checkpoints/step-000002/manifest.json"


def settings(folder):
    changes = {"run": {"steps": 2}, "eval": {"every": 1, "rows": 2}, "checkpoint": {"every": 1}}
    return tiny_settings(folder, data={"eval": str(folder / "prompts.jsonl")}, **changes)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = InProcess(settings(tmp_path_factory.mktemp("whole"))).finish()
    folder = RunFolder(run.dir, "")
    folder.append("events.jsonl", [{"step": 1, "kind": "resume", "message": "a", "seconds": 1}])
    folder.append("warnings.jsonl", [{"step": 1, "message": "b"}])
    sizes.remember(folder, SftConfig(), {"model": 2})
    return run


@pytest.fixture
def run(finished, tmp_path):
    copy = InProcess(settings(tmp_path))
    shutil.copytree(finished.dir, copy.dir)
    return copy


def test_damaged_lines_are_named_and_cost_no_others_in_a_resume_and_in_the_report(run, capsys):
    for path in run.dir.glob("*.jsonl"):
        first, *others = path.read_bytes().splitlines(keepends=True)
        path.write_bytes(b"".join([first[:20] + b"\0" * 9 + b"\n", *others, b'{"step": 3, "a']))
    run.finish("run.steps=3")
    assert "metrics.jsonl: lines 1, 3 are damaged" in run.output
    folder = RunFolder(run.dir, "")
    assert [line["step"] for line in folder.records("metrics.jsonl")] == [2, 3]
    assert [line["kind"] for line in folder.records("events.jsonl")] == ["change", "resume"]
    page = write_report([run.dir]).read_text()
    for told in (page, capsys.readouterr().err):
        assert "events.jsonl: lines 1, 2 are damaged" in told


def test_a_damaged_file_that_cannot_be_passed_over_is_one_message(run):
    (run.dir / ".exported").write_bytes(b"\0")
    assert run.finish(status=2).output.startswith(f"error: {run.dir}/.exported is damaged.")


def test_a_full_disk_is_one_message_and_the_run_resumes_once_there_is_room(run):
    (run.dir / "config.yaml.partial").symlink_to("/dev/full")
    output = run.finish("run.steps=3", status=1).output
    assert output.splitlines()[-1].startswith("error: ")
    assert "No space left on device. Make room" in output
    (run.dir / "config.yaml.partial").unlink(missing_ok=True)
    assert run.finish("run.steps=3").column("step") == [1, 2, 3]


def read_as_a_resume_does(folder):
    checkpoint = choose_checkpoint(Checkpoints(folder), None, best=False)
    describe_export(checkpoint)
    if best := checkpoint.manifest["best"]:
        Best.from_json(best).caveat  # noqa: B018
    sizes.recall(RunFolder(folder, ""), SftConfig())


def test_no_damage_to_any_file_gives_a_traceback(run):
    def inspect(folder):
        show_sample(Console(file=StringIO()), folder, None, 1)

    def report(folder):
        write_report([folder])

    def rewind(folder):
        RunFolder(folder, "").rewind(2)

    readers = {path.name: [report, rewind] for path in sorted(run.dir.glob("*.jsonl"))} | {
        "inspect.jsonl": [inspect, report, rewind],
        "config.yaml": [report],
        "scale.json": [read_as_a_resume_does],
        MANIFEST: [read_as_a_resume_does],
    }
    for rng in seeds(40):
        name = rng.choice([*readers, MANIFEST, "inspect.jsonl"])
        whole = (run.dir / name).read_bytes()
        if name.endswith(".yaml") or rng.random() < 0.3:
            damaged = torn(whole, rng)
        else:
            *before, last = whole.splitlines() if name.endswith(".jsonl") else [whole]
            damaged = b"\n".join(
                [*before, json.dumps(mistyped(json.loads(last), rng)).encode(), b""]
            )
        (run.dir / name).write_bytes(damaged)
        for read in readers[name]:
            with suppress(ParleyError):
                read(run.dir)
        (run.dir / name).write_bytes(whole)
