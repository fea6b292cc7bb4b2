"""The real commands against an S3 server. benchmarks/storage kills them, and adds Ray's nodes."""

import json
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load, load_file

from actors import storage
from actors.checksums import file_checksum
from actors.hub.publishing import copy_tree
from orchestrator.checkpoint.store import Checkpoint, Checkpoints
from tests.operating import Operator, at_steps
from tests.runs import RULES, InProcess, assert_same, command, largest_difference, tiny_settings
from tests.s3 import SECRET, STALL
from tests.tiny import tiny_model


def grpo(folder, uri=None, **changes):
    settings = tiny_settings(
        folder,
        data={"samples_per_prompt": 2},
        algorithm={"advantage": "grpo", "kl_coef": 0.0},
        checkpoint={"every": 1, "keep": 1, "uri": uri},
        **changes,
    )
    del settings["critic"]
    return InProcess(settings)


def saved(s3):
    return Checkpoints(storage.Uri(f"{s3.uri}/run")).steps()


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return InProcess(tiny_settings(tmp_path_factory.mktemp("baseline"))).finish()


def test_a_run_outlives_its_folder(baseline, s3, tmp_path, monkeypatch, capsys):
    uri = f"{s3.uri}/run"
    run = InProcess(tiny_settings(tmp_path, checkpoint={"uri": uri, "every": 1, "timeout": 12}))
    (sent := tmp_path / "sent.py").write_text(RULES)
    rule = f"rewards.letters.function={sent}:letters"
    with Operator(run) as operator, at_steps(after_1=operator.sets(rule)):
        run.finish("run.steps=2")
    for path in (sent, tmp_path / "rules.py"):
        path.unlink()
    assert not (run.dir / "checkpoints").exists()
    assert "keeps its checkpoints in" in run.finish("checkpoint.uri=null", status=2).output
    shutil.rmtree(run.dir)
    s3.changed = lambda request: "/critic/" in request.path and s3.renew_key()
    assert_same(run.finish(), baseline)
    assert [event["kind"] for event in run.lines("events")] == ["change", "change", "resume"]
    stored = s3.objects("run/")
    assert not largest_difference(load(stored["policy/model.safetensors"]), baseline.weights())
    for name in ("config.yaml", "metrics.jsonl", "events.jsonl"):
        assert stored[name] == (run.dir / name).read_bytes()
    local = [path.read_bytes() for path in run.dir.rglob("*") if path.is_file()]
    for content in (*stored.values(), *local, run.log.read_bytes()):
        assert SECRET.encode() not in content
        assert s3.key.encode() not in content

    shutil.rmtree(run.dir)
    assert "finished at step 3" in run.finish().output
    assert_same(run, baseline)

    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    command("export", uri, "--to", ".")
    assert not largest_difference(load_file(here / "model.safetensors"), baseline.weights())
    command("export", run.dir, "--step", 2, "--to", f"{s3.uri}/second")
    assert largest_difference(load(s3.objects("second/")["model.safetensors"]), baseline.weights())
    command("report", uri, baseline.dir)
    assert "going on after step 2" in (here / "report.html").read_text()
    capsys.readouterr()
    command("inspect", baseline.dir)
    expected = capsys.readouterr().out
    command("inspect", uri)
    assert capsys.readouterr().out == expected
    command("inspect", f"{s3.uri}/other", status=2)
    assert f"{s3.uri}/other has no config.yaml" in capsys.readouterr().err


def test_after_every_single_request_the_bucket_could_be_resumed(s3, tmp_path):
    """Whenever the run is killed, the bucket stays as one of its requests left it."""
    states, newest = [], []
    s3.changed = lambda request: states.append(s3.objects("run/"))
    grpo(tmp_path, f"{s3.uri}/run").finish()
    for number, state in enumerate(states):
        copy = tmp_path / f"state-{number}"
        for key, content in state.items():
            (copy / key).parent.mkdir(parents=True, exist_ok=True)
            (copy / key).write_bytes(content)
        checkpoints = Checkpoints(copy)
        for step in checkpoints.steps():
            checkpoint = Checkpoint.open(checkpoints.folder(step))
            for name in checkpoint.manifest["files"]:
                key = str((checkpoint.path / name).relative_to(copy))
                assert state[key] == next(each[key] for each in states if key in each)
            assert state["metrics.jsonl"].count(b"\n") >= step
        newest.append(max(checkpoints.steps(), default=0))
        assert "policy/config.json" not in state or "policy/model.safetensors" in state
    assert newest == sorted(newest)
    assert set(newest) == {0, 1, 2, 3}
    assert {key.split("/")[0][:11] for key in s3.objects("run/checkpoints/")} == {"step-000003"}


@pytest.mark.parametrize("fault", [(403, "AccessDenied"), STALL])
def test_an_upload_that_cannot_succeed_ends_the_run_and_spares_the_last_checkpoint(
    s3, tmp_path, fault, monkeypatch
):
    monkeypatch.setattr(storage.objects, "ATTEMPTS", 1)
    run = grpo(tmp_path, f"{s3.uri}/run", run={"steps": 2})
    s3.fault = lambda r: fault if "step-000002" in r.path and "exp_avg_sq" in r.path else None
    run.finish("checkpoint.timeout=3", status=1)
    assert "the checkpoint of step 2 was not saved" in run.output
    assert saved(s3) == [1]
    assert s3.objects("run/checkpoints/step-000002")
    s3.fault = lambda request: None
    assert run.finish().column("step") == [1, 2]
    assert len({key.split("/")[0] for key in s3.objects("run/checkpoints/")}) == 1


def test_damage_that_only_a_rank_sees_leads_to_the_checkpoint_before(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(storage.objects, "ATTEMPTS", 1)
    ahead = ("algorithm.max_staleness=1", "checkpoint.keep=2")
    undisturbed = grpo(tmp_path / "undisturbed").finish(*ahead)
    run = grpo(tmp_path, f"{s3.uri}/run")
    s3.fault = lambda request: (403, "AccessDenied") if "/run/policy/" in request.path else None
    run.finish(*ahead, status=1)
    s3.fault = lambda request: None
    ((key, content),) = (x for x in s3.objects().items() if re.search("step-000003.*weights", x[0]))
    flipped = content[:-999] + bytes([content[-999] ^ 1]) + content[-998:]
    storage.write(storage.Uri(s3.uri) / key, lambda: [flipped])
    shutil.rmtree(run.dir)

    assert f"{key} is damaged" in run.finish(*ahead).output
    assert run.responses() == undisturbed.responses()
    assert not largest_difference(run.weights(), undisturbed.weights())
    assert saved(s3) == [2, 3]
    assert s3.objects()[key] == flipped, "it is set aside, and not removed"
    command("eval", run.config, "run.in_process=true", f"data.eval={tmp_path / 'prompts.jsonl'}")
    assert [path.name for path in run.dir.glob("evaluations/*")] == ["step-000003-1"]


def test_a_folder_that_the_run_has_left_behind_catches_up(s3, tmp_path):
    first = grpo(tmp_path / "first", f"{s3.uri}/run").finish("run.steps=1")
    second = grpo(tmp_path / "second", f"{s3.uri}/run").finish("run.steps=2")
    assert "finished at step 2" in first.finish("run.steps=2").output
    assert first.lines("metrics") == second.lines("metrics")
    assert not largest_difference(first.weights(), second.weights())
    assert "Copy all of that" in first.finish(f"checkpoint.uri={s3.uri}/other", status=2).output


def test_a_driver_stops_once_another_has_taken_over_its_uri(s3, tmp_path):
    def take_over(request):
        if "step-000002" in request.path and request.method == "PUT":
            s3.fault = lambda request: None
            storage.write_text(storage.Uri(f"{s3.uri}/run/.driver"), "another")

    s3.fault = take_over
    assert "another run has taken over" in grpo(tmp_path, f"{s3.uri}/run").finish(status=1).output
    assert saved(s3) == [1]


def test_a_bad_place_is_refused_at_the_start(s3, tmp_path, monkeypatch):
    def refusal(*overrides):
        return " ".join(run.finish(*overrides, status=2).output.split())

    monkeypatch.chdir(tmp_path)
    run = grpo(tmp_path, f"{s3.uri}/run")
    assert "Give the bucket as checkpoint.uri" in refusal(f"run.dir={s3.uri}/run")
    assert not Path("s3:").exists()
    for key in ("checkpoint.uri", "policy.model"):
        said = refusal(f"{key}=s3://key:hunter2@bucket/run")
        assert f"{key}: the URI seems to hold credentials" in said
        assert "hunter2" not in said
    assert "bucket does not exist" in refusal("checkpoint.uri=s3://no-such-bucket/run")
    command("check", run.config, "checkpoint.uri=s3://no-such-bucket/run", status=2)
    storage.write_text(storage.Uri(f"{s3.uri}/app/config.yaml"), "")
    assert "would overwrite its config.yaml" in refusal(f"checkpoint.uri={s3.uri}/app")
    s3.fault = lambda request: (403, "AccessDenied") if request.method == "PUT" else None
    assert f"checkpoint.uri: cannot write {s3.uri}/run: AccessDenied" in refusal()
    assert not run.lines("metrics")


def test_a_format_1_run_moves_to_a_bucket_by_a_copy(s3, tmp_path, monkeypatch):
    stored = shutil.copytree(Path(__file__).parents[1] / "end_to_end/format_1", tmp_path / "old")
    monkeypatch.chdir(stored)
    train = ["train", "config.yaml", "run.in_process=true", f"checkpoint.uri={s3.uri}/run"]
    command(*train, status=2)
    assert not s3.objects()
    copy_tree(stored / "run", storage.Uri(f"{s3.uri}/run"))
    command(*train, "run.steps=3")
    assert saved(s3) == [2, 3]
    assert s3.objects("run/")["metrics.jsonl"].count(b"\n") == 3


def test_a_model_in_a_bucket_is_checked_by_its_headers_and_trains_as_its_folder_does(s3, tmp_path):
    model, uri = Path(tiny_model("llama", "bpe")), f"{s3.uri}/model"
    copy_tree(model, storage.Uri(uri))
    run = grpo(tmp_path, policy={"lora": {"rank": 2}}).finish("run.steps=1")
    command("check", run.config, f"policy.model={uri}")
    assert not list((tmp_path / "cache").rglob("*.safetensors"))

    run.finish("run.steps=2", f"policy.model={uri}")
    assert "going on after step 1" in run.output
    (copy,) = (tmp_path / "cache").rglob("model.safetensors")
    assert file_checksum(copy) == file_checksum(model / "model.safetensors")
    command("export", run.dir, "--adapter", "--to", f"{s3.uri}/adapter")
    described = json.loads(s3.objects("adapter/")["adapter_config.json"])
    assert described["base_model_name_or_path"] == uri
    command("check", run.config, f"policy.model={s3.uri}/adapter")

    storage.write(storage.Uri(uri) / "model.safetensors", lambda: [copy.read_bytes()[:-1]])
    assert "model.safetensors is damaged" in run.finish(f"policy.model={uri}", status=2).output
    assert "has no config.json" in run.finish(f"policy.model={uri}s", status=2).output
