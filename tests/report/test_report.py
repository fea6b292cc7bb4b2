import subprocess
import sys

import pytest

from actors.errors import InputError
from orchestrator.telemetry.report import write_report
from tests.report.dom import parse, points, texts
from tests.report.synthetic import healthy_metrics, sample, write_run
from tests.runs import parley


def report(*folders):
    return parse(write_report(folders).read_text())


def charts(page):
    return {figure.get("data-metric") for figure in page.iter("figure")}


def test_a_ppo_run_gets_its_curves_times_events_and_bridge_costs(tmp_path):
    event = {"step": 7, "kind": "resize", "role": "rollout", "message": "1 to 2", "seconds": 8}
    evals = [{"step": 0, "eval/reward": 0.25}, {"step": 40, "eval/reward": 0.75}]
    page = report(write_run(tmp_path / "a", metrics=healthy_metrics(), evals=evals, events=[event]))
    assert charts(page) >= {
        *("reward/mean", "reward/sentiment", "kl", "reward-kl", "policy/entropy", "eval/reward"),
        *("response/length", "policy/clip_fraction", "critic/explained_variance"),
    }
    assert [title for title in texts(page, ".//h3") if "Rewarder" in title] == [
        "Rewarder: sentiment"
    ]
    assert "Held-out reward 0.25 → 0.75" in texts(page, ".//dl/div")
    assert texts(page, ".//*[@id='time']//tr")[:2] == ["train 80 s 50%", "generate 40 s 25%"]
    assert texts(page, ".//*[@id='events']//tr")[1] == "7 resize rollout 1 to 2 8 s"
    assert texts(page, ".//*[@id='bridge']//tr")[2].startswith("rewards.sentiment 1 ")
    assert texts(page, ".//*[@class='healthy']") == ["No warnings."]


def test_a_change_is_marked_before_the_first_step_that_was_trained_with_it(tmp_path):
    events = [
        {"step": 10, "kind": "change", "message": "first"},
        {"step": 30, "kind": "change", "message": "<b>second"},
        {"step": 20, "kind": "recovery"},
    ]
    page = report(write_run(tmp_path / "a", metrics=healthy_metrics(), events=events))
    chart = page.find(".//figure[@data-metric='kl']")
    marks = [line for line in chart.iter("line") if "change" in line.get("class", "")]
    assert [texts(mark, "title") for mark in marks] == [
        ["From step 11: first"],
        ["From step 21: <b>second"],
    ]
    ticks = {
        text.text: float(text.get("x")) for text in chart.iter("text") if text.get("class") == "x"
    }
    step = (ticks["20"] - ticks["10"]) / 10
    assert float(marks[1].get("x1")) == pytest.approx(ticks["20"] + step / 2, abs=0.2)


def test_a_point_lies_where_the_axes_say(tmp_path):
    lines = [{"step": 10, "loss": 3.0}, {"step": 20, "loss": 1.0}]
    page = report(write_run(tmp_path / "sft", {"model": "tiny"}, metrics=lines))
    xs = {text.text: float(text.get("x")) for text in page.iterfind(".//text[@class='x']")}
    ys = {text.text: float(text.get("y")) for text in page.iterfind(".//text[@class='y']")}
    assert points(page, "loss") == [[(xs["10"], ys["3"]), (xs["20"], ys["1"])]]
    assert charts(page) == {"loss"}


def test_one_step_that_explains_minus_thousands_does_not_flatten_the_curve(tmp_path):
    key = "critic/explained_variance"
    page = report(write_run(tmp_path / "a", metrics=[{"step": 1, key: 1}, {"step": 2, key: -2244}]))
    ys = {text.text: float(text.get("y")) for text in page.iterfind(".//text[@class='y']")}
    assert [y for _, y in points(page, key)[0]] == [ys["1"], ys["-1"]]


def y_axis(page, metric):
    ticks = page.iterfind(f".//*[@data-metric='{metric}']//text[@class='y']")
    return {text.text: float(text.get("y")) for text in ticks}


def test_a_shares_axis_runs_from_0_to_1(tmp_path):
    keys = ["response/truncated", "policy/clip_fraction", "idle/critic", "rollout/staleness/2"]
    keys += ["bridge/noncanonical", "accuracy", "eval/pass@4"]
    lines = [{"step": 1, **dict.fromkeys(keys, 1.0)}, {"step": 2, **dict.fromkeys(keys, 0.8)}]
    page = report(write_run(tmp_path / "a", metrics=lines))
    for key in keys:
        ys = y_axis(page, key)
        assert list(ys) == ["0", "0.2", "0.4", "0.6", "0.8", "1"]
        assert [y for _, y in points(page, key)[0]] == [ys["1"], ys["0.8"]]


def test_rounding_noise_is_drawn_flat_and_a_small_learning_rate_is_not(tmp_path):
    lines = [{"step": n, "policy/loss": 7e-9 * n, "policy/lr": 7e-9 * n} for n in (1, 2, 3)]
    page = report(write_run(tmp_path / "a", metrics=lines))
    assert {y for _, y in points(page, "policy/loss")[0]} == {y_axis(page, "policy/loss")["0"]}
    assert texts(page, ".//*[@data-metric='policy/loss']/figcaption")[0].endswith("drawn as 0 0")
    assert len({y for _, y in points(page, "policy/lr")[0]}) == 3


def test_running_ahead_is_charted(tmp_path):
    keys = {f"rollout/{name}" for name in ("staleness", "dropped_ties")}
    keys |= {"rollout/staleness/mean", "rollout/staleness/0", "idle/rewards.tests"}
    page = report(write_run(tmp_path / "a", metrics=[{"step": 1, **dict.fromkeys(keys, 1)}]))
    assert charts(page) == keys


def test_held_out_figures_have_their_errors_and_a_row_for_each_value(tmp_path):
    def evaluation(step, reward):
        figures = {"reward": reward, "pass@1": reward, "pass@4": 1, "length": 8}
        figures |= {f"by/<i>a/b/{name}": n for name, n in (figures | {"prompts": 9}).items()}
        figures |= {"stderr/reward": 0.2, "stderr/by/<i>a/b/reward": 0.1, "reward/r/logs/n": 2}
        return {"step": step, **{f"eval/{name}": n for name, n in figures.items()}}

    page = report(write_run(tmp_path / "a", evals=[evaluation(0, 0.2), evaluation(10, 0.6)]))
    assert texts(page, ".//*[@class='card by-value']//tr") == [
        "Value prompts reward pass@1 pass@4",
        "<i>a/b 9 0.2 ± 0.1 → 0.6 ± 0.1 0.2 → 0.6 1 → 1",
    ]
    assert charts(page) >= {"eval/pass@4", "eval/by/<i>a/b/reward", "eval/reward/r/logs/n"}
    ys = y_axis(page, "eval/reward")
    band = [y for _, y in points(page, "eval/reward", "polygon")[0]]
    assert band == [ys["0.4"], ys["0.8"], ys["0.4"], ys["0"]]


def test_overflows_are_averaged_over_all_steps_though_only_some_mention_them(tmp_path):
    lines = [{"step": 1, "bridge/critic/overflows": 6}, {"step": 2}, {"step": 3}]
    page = report(write_run(tmp_path / "a", metrics=lines))
    assert texts(page, ".//*[@id='bridge']//tr")[1].split()[:3] == ["critic", "–", "2"]


def test_runs_with_one_folder_name_are_overlaid_and_told_apart(tmp_path):
    first = write_run(tmp_path / "a" / "run", metrics=healthy_metrics(40))
    second = write_run(tmp_path / "b" / "run", metrics=healthy_metrics(20))
    path = write_report([first, second], to=tmp_path / "new" / "both.html")
    page = parse(path.read_text())
    assert [len(line) for line in points(page, "reward/mean")] == [40, 20]
    assert texts(page, ".//header/span") == ["a/run", "b/run"]


def test_warnings_are_replayed_with_the_runs_settings(tmp_path):
    page = report(write_run(tmp_path / "a", {"rollout": {}}, metrics=healthy_metrics()))
    (warning,) = texts(page, ".//*[@class='warning']")
    assert warning.startswith("Step 5 100% of responses are cut")


def test_what_the_run_warned_of_is_shown_once_though_a_resume_repeats_it(tmp_path):
    told = [{"step": step, "message": text} for step, text in [(0, "a"), (3, "b"), (9, "a")]]
    page = report(write_run(tmp_path / "a", metrics=healthy_metrics(), warnings=told))
    assert texts(page, ".//*[@class='warning']") == ["Step 0 a", "Step 3 b"]


def test_roles_that_never_started_are_not_named(tmp_path):
    config = {role: {"model": "m"} for role in ("policy", "critic", "reference")}
    config["algorithm"] = {"advantage": "grpo", "kl_coef": 0.0}
    page = report(write_run(tmp_path / "a", config))
    assert texts(page, ".//*[@class='models']/span") == ["policy m"]


def test_the_samples_of_a_single_prompt_run_from_best_to_worst(tmp_path):
    samples = [sample(step, f"{step}:{n}", n) for step in (1, 2) for n in (1, 2, 0)]
    page = report(write_run(tmp_path / "a", samples=samples))
    assert texts(page, ".//*[@class='response']") == ["1:2", "2:2", "1:1", "2:1", "1:0", "2:0"]


def test_gaps_and_a_half_written_line_are_left_out(tmp_path):
    values = [(1, 1), (2, None), (3, float("nan")), (4, 2)]
    folder = write_run(tmp_path / "a", metrics=[{"step": s, "kl": kl} for s, kl in values])
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "kl": 7')
    page = report(folder)
    assert len(points(page, "kl")[0]) == 2
    assert texts(page, ".//dl/div") == ["KL 1 → 2"]


def test_a_run_with_no_step_or_one_still_has_a_report(tmp_path):
    assert "No step has finished yet." in texts(report(write_run(tmp_path / "a")), ".//p")
    page = report(write_run(tmp_path / "b", metrics=healthy_metrics(1), samples=[sample(1, "x")]))
    assert len(points(page, "reward/mean")[0]) == 1
    assert texts(page, ".//*[@class='response']") == ["x"]


def test_early_and_late_answers_to_one_prompt_stand_side_by_side(tmp_path):
    chat = [{"role": "user", "content": "b"}]
    samples = [sample(1, "a1", 0.9, "a"), sample(1, "b1", None, chat), sample(2, "middle")]
    samples += [sample(3, "b3", 0.9, chat), sample(3, "a3", 0.1, "a")]
    page = report(write_run(tmp_path / "a", samples=samples))
    assert texts(page, ".//*[@class='response']") == ["a1", "a3", "b1", "b3"]
    assert texts(page, ".//*[@class='prompt']")[-1] == "user: b"


def test_control_characters_are_spelled_out(tmp_path):
    page = report(write_run(tmp_path / "a", samples=[sample(1, "a\x1b\x00\u202e\ud83d é")]))
    assert texts(page, ".//*[@class='response']") == [r"a\x1b\x00\u202e\ud83d é"]


def test_ten_thousand_steps_make_a_small_page_that_keeps_a_one_step_spike(tmp_path):
    metrics = (m | {"kl": 1000.0 * (m["step"] == 5001)} for m in healthy_metrics(10_000))
    samples = (sample(step, f"{step} " + "long " * 400) for step in range(1, 10_001))
    path = write_report([write_run(tmp_path / "a", metrics=metrics, samples=samples)])
    assert path.stat().st_size < 1_000_000
    page = parse(path.read_text())
    (top,) = (t for t in page.iterfind(".//*[@data-metric='kl']//text") if t.text == "1000")
    assert min(y for _, y in points(page, "kl", "polygon")[0]) == float(top.get("y"))
    assert [text.split()[0] for text in texts(page, ".//*[@class='response']")] == ["1", "10000"]


def test_a_folder_that_holds_no_run_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"no metrics\.jsonl"):
        write_report([tmp_path])
    with pytest.raises(InputError, match="typo does not exist"):
        write_report([tmp_path / "typo"])


def test_a_report_replaces_an_earlier_one_and_no_other_file(tmp_path):
    folder = write_run(tmp_path / "a", metrics=healthy_metrics())
    metrics = (folder / "metrics.jsonl").read_text()
    with pytest.raises(InputError, match="not a web page"):
        write_report([folder], to=folder / "metrics.jsonl")
    assert (folder / "metrics.jsonl").read_text() == metrics

    write_report([write_run(tmp_path / "b")], to=tmp_path / "page")
    assert "kl" in charts(parse(write_report([folder], to=tmp_path / "page").read_text()))


def test_a_target_that_ends_in_a_slash_is_a_folder(tmp_path):
    parley("report", write_run(tmp_path / "a"), "--to", f"{tmp_path}/new/")
    assert (tmp_path / "new/report.html").is_file()


def test_the_report_imports_neither_torch_nor_ray():
    script = "import sys, orchestrator.telemetry.report\n"
    script += "sys.exit(bool({'torch', 'ray'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
