"""`parley inspect`, and the same view in the report."""

import io
import re
from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console

from actors.errors import InputError
from actors.types.held import Held, hold
from actors.types.score import Score
from actors.types.spans import Spans
from actors.types.trajectory import ReferenceLogprobs
from actors.types.transcript import Row, Transcript
from orchestrator.config.loader import load
from orchestrator.config.schema import TrainConfig
from orchestrator.telemetry.folder import RunFolder
from orchestrator.telemetry.inspection import store
from orchestrator.telemetry.inspection.record import inspected
from orchestrator.telemetry.inspection.view import show_sample
from orchestrator.telemetry.report import write_report
from tests.report.dom import parse, texts
from tests.report.synthetic import healthy_metrics, write_run
from tests.runs import InProcess, parley, tiny_settings
from tests.trajectories import record_of, trajectory

MARKUP = "<b>[red]\x1b[2J"


def trained(pieces, prompt="Say", **fields):
    """A sample whose actions spell these pieces."""
    ends = np.cumsum([len(piece) for piece in pieces], dtype=np.int32)
    ids = np.arange(len(pieces), dtype=np.int32)
    transcript = Transcript(Row(prompt), b"".join(pieces), ends=ends, action_ids=ids)
    zeros = [0] * len(pieces)
    return trajectory(transcript, **{"token_rewards": zeros, "advantages": zeros} | fields)


def records(*batch):
    logprobs, config = hold(each.old_logprobs for each in batch), load(TrainConfig, "sentiment")
    return Held.all(inspected(list(map(record_of, batch)), logprobs, config)).get()


def stored(path, *batch):
    write_run(path, metrics=healthy_metrics(1))
    store.keep(RunFolder(path, ""), 1, records(*batch))
    return path


def shown(path, step=None, sample=1):
    show_sample(Console(file=(out := io.StringIO()), markup=False), path, step, sample)
    return [" ".join(line.split()) for line in out.getvalue().splitlines()]


def test_both_views_give_each_actions_numbers_and_keep_text_as_text(tmp_path):
    sample = trained(
        [b"a\n", b"\xc3", b"\xa9", b""],
        prompt=MARKUP,
        logprobs=[-1, -2, -3, -4],
        old_logprobs=[-1.5, -2, -3, -4],
        values=[0.1, 0.2, 0.3, 0.4],
        token_rewards=[0, 0, -0.2, 0.5],
        advantages=[2, 1, -1, 0],
        reward=0.5,
        scores={"sentiment": Score(error=MARKUP, counts={"logs/tries": 3})},
    )
    # The reference writes "a" and "\n" apart, "é" as one token, and then its terminator.
    spans = Spans.between(sample.transcript.ends, np.array([1, 2, 4]), 4)
    reference = ReferenceLogprobs(np.array([-1, -1.5, -7, -1], np.float32), spans, {})
    path = stored(tmp_path / "a", replace(sample, reference=reference))
    rows = [
        "# action version sampler trainer reference KL reward value advantage",
        r'0 "a\n" 0 -1.000 -1.500 -2.500 1.000 0.000 0.100 2.000',
        "1 <id 1> 0 -2.000 -2.000 0.000 0.000 0.200 1.000",
        '2 "é" 0 -3.000 -3.000 -7.000 2.000 -0.200 0.300 -1.000',
        "3 <id 3> 0 -4.000 -4.000 -1.000 -3.000 0.500 0.400 0.000",
    ]
    spelled = r"<b>[red]\x1b[2J"
    lines = shown(path)
    assert lines[-5:] == rows
    assert {"sentiment: no score, tries=3", spelled, f"user: {spelled}"} <= set(lines)
    page = parse(write_report([path]).read_text())
    assert texts(page, ".//*[@class='actions']//tr") == rows
    assert texts(page, ".//*[@class='reason']") == [spelled]
    assert texts(page, ".//*[@class='observed']") == [f"user {spelled}"]
    shades = [(s.get("class"), s.get("style")) for s in page.find(".//*[@class='shaded']")]
    assert shades[1:3] == [("up", "--shade: 25%"), ("down", "--shade: 25%")]


def test_the_stored_samples_run_from_the_best_reward_to_the_worst(tmp_path):
    batch = [trained([b"x"], group=n // 5, reward=float(n)) for n in range(10)]
    path = stored(tmp_path / "a", *batch)
    assert shown(path)[-1].endswith("1 (9), 2 (6), 3 (3), 4 (0)")
    assert shown(path, 1, 3)[1] == "reward 3; finished; its prompt's 5 samples got 0 to 4, mean 2"
    with pytest.raises(InputError, match="step 1 has 4 stored, not 5"):
        shown(path, sample=5)


def test_a_huge_sample_is_stored_by_its_two_ends(tmp_path):
    chat = [{"role": "user", "content": "long " * 10_000}] * 100
    scores = {"sentiment": Score(error="why " * 10_000)}
    path = stored(tmp_path / "a", trained([b"ab"] * 32_000, prompt=chat, scores=scores))
    assert (path / "inspect.jsonl").stat().st_size < 100_000
    starts = [line.partition(' "')[0] for line in shown(path)]
    assert starts[-514:-511] == ["511", "[30,976 left out]", "31488"]
    assert starts[-1] == "31999"


def test_a_long_run_keeps_its_first_and_its_latest_steps_within_the_limit(tmp_path):
    folder, path = RunFolder(tmp_path, ""), tmp_path / "inspect.jsonl"
    samples = records(trained([b"x"]))
    for step in range(1, 501):
        store.keep(folder, step, samples, most_bytes=20_000)
        assert path.stat().st_size <= 20_000
    steps = [line["step"] for line in folder.records("inspect.jsonl")]
    assert steps[0] == 1
    assert steps[-10:] == list(range(491, 501))
    with path.open("a") as file:
        file.write('{"step": 501, "samp')
    assert store.read(tmp_path)[0] == 500
    with pytest.raises(InputError, match="nearest steps that have some are 1, "):
        store.read(tmp_path, 2)


def test_an_older_run_says_that_it_stored_no_actions(tmp_path):
    path = write_run(tmp_path / "old", metrics=healthy_metrics())
    assert "from a Parley that stored no actions" in parley("inspect", path, status=2).stderr
    page = parse(write_report([path]).read_text())
    assert any(text.startswith("old is from a Parley that") for text in texts(page, ".//p"))


def test_a_real_steps_actions_spell_its_responses_and_add_up_to_its_kl(tmp_path):
    run = InProcess(tiny_settings(tmp_path, run={"steps": 2})).finish()
    step, samples = store.read(run.dir)
    turns = [turn["actions"] for sample in samples for turn in sample["turns"]]
    assert (step, len(turns)) == (2, 4)
    assert {version for turn in turns for version in turn["version"]} == {1}
    kl = np.mean([sum(turn["numbers"]["KL"]) for turn in turns])
    assert kl == pytest.approx(run.column("kl")[1], abs=1e-4)
    spelled = (re.sub(r"(\\x[89a-f][0-9a-f])+", "", "".join(turn["text"])) for turn in turns)
    logged = (text.replace("\ufffd", "") for at, _, text in run.responses() if at == 2)
    assert sorted(spelled) == sorted(logged)
    lines = parley("inspect", run.dir, "--step", 1, "--sample", 4).stdout.splitlines()
    lowest = min(line["reward"] for line in run.lines("samples") if line["step"] == 1)
    assert lines[0].startswith("Step 1, sample 4 of 4: prompts.jsonl row")
    assert lines[2] == f"  letters: score {lowest:.4g}, weight 1"
