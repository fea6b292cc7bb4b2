"""A hub model at a revision. Its main branch is another model, with another tokenizer."""

import shutil

import peft
import pytest
import torch
import yaml

from actors.bridge import Vocabulary
from actors.config import FrozenConfig, LoraConfig, TrainerConfig
from actors.errors import InputError
from actors.models.export import export
from actors.models.loading import load_language_model, load_score_model, load_value_model
from actors.training.export import export_checkpoint
from orchestrator.check import check
from orchestrator.checkpoint.export import describe_export
from orchestrator.checkpoint.store import Checkpoint
from orchestrator.config.loader import load
from orchestrator.config.schema import TrainConfig
from tests.models import plain
from tests.models.plain import BATCH, SCORED, close
from tests.runs import tiny_settings
from tests.tiny import tiny_model
from tests.training import roles

OLD = {"model": "org/model", "revision": "old"}


@pytest.fixture(autouse=True)
def publish(tmp_path, monkeypatch):
    """Puts a folder into the hub's cache, which is all that there is while offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def publish(name, **revisions):
        repository = tmp_path / f"models--org--{name}"
        (repository / "refs").mkdir(parents=True)
        for number, (revision, folder) in enumerate(revisions.items()):
            commit = str(number) * 40
            (repository / "refs" / revision).write_text(commit)
            shutil.copytree(folder, repository / "snapshots" / commit)

    other = tiny_model("gpt2", "pieces", eos_token_id=9)
    publish("model", main=other, old=tiny_model())
    publish("scorer", main=other, old=tiny_model(labels=1))
    return publish


def checked(folder, **changes):
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump(tiny_settings(folder, **changes)))
    return check(load(TrainConfig, str(path)))


def test_every_role_reads_the_weights_and_the_tokenizer_of_its_revision():
    vocabulary = Vocabulary.load("reference", FrozenConfig(**OLD))
    assert (vocabulary.size, vocabulary.end_ids) == (259, (2,))
    reference = load_language_model("reference", FrozenConfig(**OLD), vocab_size=259)
    close(reference(BATCH), plain.logprobs(plain.language_model(tiny_model())))
    scorer = OLD | {"model": "org/scorer"}
    expected = plain.scores(plain.classifier(tiny_model(labels=1)))
    close(load_score_model("rewards.r", FrozenConfig(**scorer))(SCORED), expected)
    close(load_value_model("critic", TrainerConfig(**scorer))(SCORED), expected)


def test_roles_that_default_to_the_policy_take_its_revision_and_others_keep_their_own(tmp_path):
    found = checked(tmp_path, policy=OLD, critic={"model": "org/model"})
    assert found.problems == []
    sizes = {role: each.vocabulary.size for role, each in found.roles.items()}
    assert sizes["policy"] == sizes["reference"] == 259 != sizes["critic"]


def test_a_run_exports_onto_its_revision_and_does_not_resume_on_another(tmp_path):
    lora = {"lora": {"rank": 2}}
    policy = roles.build("policy", **OLD, lora=LoraConfig(rank=2), zero_stage=0)
    roles.update(policy)
    manifest = checked(tmp_path, policy=OLD | lora).provenance()
    manifest |= {"step": 1, "trainers": {"policy": roles.save(policy, tmp_path / "policy")}}
    (tmp_path / "state.json").write_text("{}")

    export_checkpoint(describe_export(Checkpoint(tmp_path, manifest)), tmp_path / "merged")
    with torch.no_grad():
        expected = policy.model(BATCH)
    close(plain.logprobs(plain.language_model(tmp_path / "merged")), expected)

    found = checked(tmp_path, policy={"model": "org/model"} | lora)
    found.compare(manifest)
    assert "began with org/model at old, and now has org/model." in found.problems[0]


def test_an_adapter_at_a_revision_loads_onto_the_revision_of_the_base_that_it_names(
    publish, tmp_path
):
    config = TrainerConfig(**OLD, lora=LoraConfig(rank=2))
    trained = load_language_model("policy", config, vocab_size=259)
    plain.disturb(trained)
    export(trained, Vocabulary.load("policy", config).tokenizer, tmp_path / "adapter", merge=False)
    publish("adapter", main=tiny_model("gpt2"), tuned=tmp_path / "adapter")
    config = FrozenConfig(model="org/adapter", revision="tuned")
    close(load_language_model("reference", config, vocab_size=259)(BATCH), trained(BATCH))
    assert peft.PeftConfig.from_pretrained(tmp_path / "adapter").revision == "old"


def test_a_revision_that_does_not_exist_is_refused_and_so_is_one_of_a_folder():
    with pytest.raises(InputError, match=r"critic: .*'org/model' at the revision 'gone'"):
        Vocabulary.load("critic", FrozenConfig(model="org/model", revision="gone"))
    with pytest.raises(InputError, match=r"critic\.revision: .* is a folder"):
        Vocabulary.load("critic", FrozenConfig(model=tiny_model(), revision="old"))
