"""A run folder of checkpoint format 2, which every later release must open. Never rewrite it.

Two ranks wrote each trainer: the policy's at ZeRO stage 3, and the critic's at stage 2.
`expected.json` is from a run on one rank that was never interrupted.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from orchestrator.checkpoint.export import export_run
from tests.runs import InProcess


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).with_name("format_2"), tmp_path / "stored")
    monkeypatch.chdir(folder)
    return folder


def test_it_exports_the_weights_that_its_slices_make_up(stored):
    export_run("run", "exported", step=None, best=False, adapter=False, base="model")
    model = transformers.AutoModelForCausalLM.from_pretrained(stored / "exported")
    files = sorted(stored.glob("run/checkpoints/step-000002/policy/weights-*"))
    first, second = map(load_file, files)
    for name, parameter in model.named_parameters():
        slices = [first[f"pretrained.{name}"], second[f"pretrained.{name}"]]
        assert torch.equal(parameter.flatten(), torch.cat(slices))


def test_it_resumes_on_one_rank_as_if_it_had_never_stopped(stored):
    """Step 3 trains on the stored samples in flight, and step 4 shows the optimizer's state."""
    run = InProcess(yaml.safe_load((stored / "config.yaml").read_text())).finish("run.steps=4")
    assert "going on after step 2" in run.output
    assert run.column("step") == [1, 2, 3, 4]
    expected = json.loads((stored / "expected.json").read_text())
    for line, values in zip(run.lines("metrics")[2:], expected, strict=True):
        assert {key: line[key] for key in values} == pytest.approx(values, rel=1e-3, abs=1e-5)
