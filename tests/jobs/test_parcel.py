"""What a job receives, read back as its driver would."""

import io
import zipfile
from pathlib import Path

import pytest

from actors.rewards.rules import source
from orchestrator.config.loader import load
from orchestrator.config.schema import TrainConfig
from orchestrator.jobs.parcel import CONFIG, pack

BASE = """
run: {dir: /shared/run}
data: {train: prompts.txt}
policy: {model: some-org/some-model}
rewards: {mine: {kind: rule, function: length}}
"""


@pytest.fixture
def ship(tmp_path, monkeypatch):
    here, there = tmp_path / "here", tmp_path / "there"

    def write(files):
        for name, text in files.items():
            (here / name).parent.mkdir(parents=True, exist_ok=True)
            (here / name).write_text(text)

    def shipped(*overrides, files=None):
        write(files or {})
        parcel = pack(load(TrainConfig, "c.yaml", overrides))
        zipfile.ZipFile(io.BytesIO(parcel.archive)).extractall(there)
        monkeypatch.chdir(there)
        return load(TrainConfig, CONFIG), "\n".join(parcel.notes)

    write({"c.yaml": BASE, "prompts.txt": "hello\n"})
    monkeypatch.chdir(here)
    return shipped


def arrived(pattern="*"):
    return sorted(path.name for path in Path().rglob(pattern) if path.is_file())


def test_files_of_one_name_from_two_folders_both_arrive(ship, tmp_path):
    files = {"a/p.txt": "first", "b/p.txt": "second", "chat.jinja": "{{ messages }}"}
    overrides = ["data.train=[a/p.txt, {path: b/p.txt, weight: 2}]", "policy.template=chat.jinja"]
    config, notes = ship(*overrides, files=files)
    paths = [config.data.train[0], config.data.train[1]["path"], config.policy.template]
    assert [Path(path).read_text() for path in paths] == list(files.values())
    assert all(Path(path).is_relative_to(tmp_path / "there") for path in paths)
    assert (config.policy.model, notes) == ("some-org/some-model", "")


def test_a_rule_brings_what_it_imports_and_no_other_neighbour(ship):
    files = {
        "r/rule.py": "import os, near\ndef f(prompt, response): ...",
        "r/near.py": "from deep.inner import x",
        "r/deep/inner.py": "import near\nx = 1",
        "r/passwords.py": "",
    }
    config, _ = ship("rewards.mine.function=r/rule.py:f", files=files)
    assert source.problem(config.rewards["mine"].function) is None
    assert arrived("*.py") == ["inner.py", "near.py", "rule.py"]


def test_a_rule_named_as_a_local_module_is_found_by_the_job(ship):
    config, _ = ship("rewards.mine.function=own.rules:f", files={"own/rules.py": "def f(): ..."})
    assert source.problem(config.rewards["mine"].function) is None


def test_a_file_over_the_limit_stays_a_path_and_submit_says_so(ship, tmp_path):
    large = tmp_path / "here" / "large.txt"
    with large.open("wb") as file:
        file.truncate(64 * 2**20 + 1)
    config, notes = ship("data.train=large.txt", "data.eval=prompts.txt")
    assert config.data.train == str(large)
    assert f"{large} stays here, as a job carries only 64 MiB" in notes
    assert arrived() == [CONFIG, "prompts.txt"]


def test_relative_folders_become_absolute_for_every_role_that_uses_them(ship, tmp_path):
    overrides = ["run.dir=out", "policy.model=base", "policy.lora.rank=2", "run.address=elsewhere"]
    config, notes = ship(*overrides, "reference.share_policy=true", files={"base/config.json": ""})
    assert config.run.dir == str(tmp_path / "here" / "out")
    assert config.policy.model == config.critic.model == str(tmp_path / "here" / "base")
    assert config.run.address is None
    assert config.run.dir in notes
    assert notes.count(config.policy.model) == 1


def test_a_value_from_the_environment_travels_as_its_name(ship, monkeypatch):
    monkeypatch.setenv("HOOK", "s3cret")
    _, notes = ship("rewards.far={kind: http, url: 'http://127.0.0.1/${oc.env:HOOK}'}")
    assert "s3cret" not in Path(CONFIG).read_text() + notes
    assert "The nodes need HOOK" in notes
