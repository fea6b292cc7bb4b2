"""What a job receives, read back as its driver would."""

import io
import shutil
import zipfile
from pathlib import Path

import pytest

from actors.rewards.rules import source
from orchestrator.config.loader import load
from orchestrator.config.schema import TrainConfig
from orchestrator.data import load_prompts
from orchestrator.jobs.parcel import CONFIG, pack
from tests.rewards.samples import sample, score, values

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


def test_a_loss_and_an_estimator_arrive_with_what_they_import(ship, tmp_path):
    files = {
        "a/mine.py": "import shared_by_both\ndef loss(response): ...",
        "a/shared_by_both.py": "",
        "b/mine.py": "def estimate(samples): ...",
    }
    overrides = ["algorithm.loss=a/mine.py:loss", "algorithm.advantage=b/mine.py:estimate"]
    config, _ = ship(*overrides, files=files)
    for reference in (config.algorithm.loss, config.algorithm.advantage):
        assert Path(reference).is_relative_to(tmp_path / "there")
        assert source.problem(reference) is None
    assert arrived("*.py") == ["mine.py", "mine.py", "shared_by_both.py"]


def test_a_built_in_loss_or_estimator_is_no_path_beside_a_folder_of_its_name(ship):
    config, _ = ship(files={"ppo/log.txt": "", "gae/log.txt": ""})
    assert (config.algorithm.loss, config.algorithm.advantage) == ("ppo", "gae")
    assert arrived("log.txt") == []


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


RULE = "def f(prompt, response): return N"
RELATIVE = {
    "beside": {
        "my-rules/rule.py": f"from .near import N\n{RULE}",
        "my-rules/near.py": "from . import far\nN = far.N",
        "my-rules/far.py": "N = 7",
    },
    "above": {
        "r/sums/rule.py": f"from .near import N\n{RULE}",
        "r/sums/near.py": "from ..shared.numbers import N",
        "r/shared/numbers.py": "N = 7",
    },
    "package": {
        "mine/json/rule.py": f"from . import N\n{RULE}",
        "mine/json/__init__.py": "from mine.base import N",
        "mine/__init__.py": "",
        "mine/base.py": "N = 7",
    },
    "taken name": {"json/rule.py": f"from . import N\n{RULE}", "json/__init__.py": "N = 7"},
}


@pytest.mark.parametrize("files", RELATIVE.values(), ids=list(RELATIVE))
def test_a_rule_with_relative_imports_scores_here_and_in_the_job(ship, tmp_path, files):
    rule, here = next(iter(files)), tmp_path / "here"
    config, _ = ship(f"rewards.mine.function={rule}:f", files=files | {"passwords.py": ""})
    assert values(score("rule", [sample("a")], function=f"{here / rule}:f")) == [7]
    shutil.rmtree(here)
    assert values(score("rule", [sample("a")], function=config.rewards["mine"].function)) == [7]
    assert arrived("*.py") == sorted(Path(name).name for name in files)


@pytest.mark.parametrize(
    "source",
    [
        "{path: text, data_files: d/*.txt}",
        "{path: text, data_files: {a: d/1.txt, b: [HERE/d/2.txt]}, split: a+b}",
        "{path: d, data_files: '*.txt'}",
    ],
)
def test_local_data_files_travel(ship, tmp_path, source):
    source = source.replace("HERE", str(tmp_path / "here"))
    config, _ = ship(f"data.train={source}", files={"d/1.txt": "one", "d/2.txt": "two"})
    shutil.rmtree(tmp_path / "here")
    assert [row.prompt for row in load_prompts(config.data.train)] == ["one", "two"]


def test_text_that_looks_like_a_number_arrives_as_typed(ship):
    config, _ = ship("policy.revision=0e12345", "rollout.stop=[007, 12:30, no, 2024_01_05]")
    assert config.policy.revision == "0e12345"
    assert config.rollout.stop == ["007", "12:30", "no", "2024_01_05"]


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
