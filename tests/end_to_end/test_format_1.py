"""A run folder of checkpoint format 1, which every later release must open. Never rewrite it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from orchestrator.data import load_prompts
from tests.runs import InProcess, command


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored")
    monkeypatch.chdir(folder)
    return folder


def test_it_exports_the_weights_that_it_holds(stored):
    command("export", "run", "--to", "exported", "--base", "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(stored / "exported")
    held = load_file(stored / "run/checkpoints/step-000002/policy/weights-00000.safetensors")
    assert len(held) == len(list(model.parameters()))
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter, held[f"pretrained.{name}"])


def test_it_resumes_as_it_did_when_it_was_written(stored):
    """Step 3 trains on the stored batch in flight, and step 4 shows the optimizer's state."""
    run = InProcess(yaml.safe_load((stored / "config.yaml").read_text())).finish("run.steps=4")
    found = run.lines("metrics")
    assert [line["step"] for line in found] == [1, 2, 3, 4]
    for line, expected in zip(
        found[2:], json.loads((stored / "expected.json").read_text()), strict=True
    ):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_it_goes_on_from_the_next_row_with_another_number_of_prompts(stored):
    """Its steps took 4 rows each, and it holds the third step's."""
    settings = yaml.safe_load((stored / "config.yaml").read_text())
    run = InProcess(settings).finish("run.steps=4", "data.prompts_per_step=3")
    rows = load_prompts("prompts.txt").batch(1, 15, seed=0, shuffle=True)
    assert [prompt for _, prompt, _ in run.responses()] == [row.prompt for row in rows]
