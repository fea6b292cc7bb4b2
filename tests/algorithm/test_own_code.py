"""A loss and an estimator from the user's file, through `parley check` and `parley train`."""

import json
import re
import sys
import textwrap
from pathlib import Path

import pytest

from actors.errors import InputError
from orchestrator.check import check
from orchestrator.config.loader import load
from orchestrator.config.schema import TrainConfig
from tests.plan.published import run_check
from tests.runs import PROMPTS, InProcess, largest_difference, tiny_settings

MANUAL = Path(__file__).parents[2] / "docs/algorithm.md"


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    """Loading a file puts its folder on the path."""
    monkeypatch.setattr(sys, "path", list(sys.path))


def run_with(folder, code="", **algorithm):
    """`mine.py` lies beside the config. Every row has a `difficulty`, which is 2."""
    changes = {"run": {"steps": 2}, "data": {"samples_per_prompt": 2}}
    settings = tiny_settings(folder, algorithm={"kl_coef": 0} | algorithm, **changes)
    rows = (json.dumps({"prompt": prompt, "difficulty": 2}) for prompt in PROMPTS)
    (folder / "prompts.jsonl").write_text("\n".join(rows))
    (folder / "mine.py").write_text("import sys, numpy, torch\n" + textwrap.dedent(code))
    return InProcess(settings)


def preflight(folder, code="", elsewhere=False, **algorithm):
    return check(load(TrainConfig, str(run_with(folder, code, **algorithm).config)), elsewhere)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("r.row.columns['level']", r"row \d, mine.py:f raised KeyError at mine.py:2: 'level'"),
        ("torch.nn.functional.mse_loss(r.logprobs, 1)", "raised AttributeError at mine.py:2"),
        ("sys.exit()", "raised SystemExit"),
        ("None", "returned a loss of type NoneType"),
        (
            "r.logprobs.sum()",
            r"loss of shape \[\]. Return one number for each action, here \[5\]",
        ),
        ("r.logprobs[:, None]", r"shape \[5, 1\]"),
        ("r.logprobs.log()", "not finite"),
        ("r.logprobs / r.logprobs.std()", "not finite, on a response of length 1"),
        ("r.logprobs / r.advantages", "not finite"),
        ("-r.advantages * r.old_logprobs", "has no gradient"),
        ("r.logprobs.sign()", "has no gradient"),
        ("(r.logprobs - r.old_logprobs).square().sqrt()", "a gradient that is not finite"),
        ("r.logprobs.exp().mul_(2)", "has no backward pass"),
        ("r.logprobs, [1]", "returned a list after the loss"),
        ("r.logprobs, {'kl': 0.5}", "a metric kl of type float"),
        ("r.logprobs, {'loss': r.logprobs}", "named a metric 'loss'"),
    ],
)
@pytest.mark.filterwarnings("ignore:std")
def test_a_broken_loss_is_refused(body, expected, tmp_path):
    settings = {"loss": "mine.py:f", "advantage": "grpo", "entropy_coef": 0.1}
    (problem,) = preflight(tmp_path, f"def f(r): return {body}", **settings).problems
    assert re.fullmatch(f"algorithm.loss: .*{expected}.*", problem)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("[s.values[0] for s in samples]", "raised TypeError at mine.py:2"),
        ("(1 / 0 for s in samples)", "raised ZeroDivisionError at mine.py:2"),
        ("0.5", "returned 0.5. Return a list of 16"),
        ("{n: 0.5 for n in range(16)}", "Return a list of 16"),
        ("[s.reward for s in samples[1:]]", "returned 15 advantages"),
        ("[s.token_rewards[1:] for s in samples]", r"the shape \[4\].*here \[5\]"),
        ("[None for s in samples]", "returned None. Return a number"),
        ("[numpy.nan for s in samples]", "not finite"),
    ],
)
def test_a_broken_estimator_is_refused(body, expected, tmp_path):
    code = f"def f(samples): return {body}"
    (problem,) = preflight(tmp_path, code, advantage="mine.py:f").problems
    assert re.fullmatch(f"algorithm.advantage: .*{expected}.*", problem)


def test_an_estimator_meets_a_tie_unless_ties_are_dropped(tmp_path):
    code = """
    def f(samples):
        spread = lambda g: float(numpy.std([s.reward for s in samples if s.group == g]))
        return [s.reward / spread(s.group) for s in samples]
    """
    assert "ZeroDivisionError" in preflight(tmp_path, code, advantage="mine.py:f").problems[0]
    assert not preflight(tmp_path, code, advantage="mine.py:f", drop_ties=True).problems


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"loss": "yours.py:f"}, "algorithm.loss: there is no file yours.py"),
        ({"advantage": "mine.py:g"}, "does not define 'g'"),
        ({"loss": "mine.py:f", "clip": 0.1}, "unexpected keyword argument 'clip'"),
        ({"overlong_penalty": {"buffer": 9}}, "buffer: 9 is more than the 8 tokens"),
    ],
)
def test_check_exits_with_2_and_says_why(settings, expected, tmp_path, capsys):
    run = run_with(tmp_path, "def f(r): return r.logprobs", **settings)
    assert expected in " ".join(run_check(capsys, run.config, status=2).split())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"loss": "gpso"}, "or file.py:name, not 'gpso'. Did you mean gspo?"),
        ({"advantage": "mine.py"}, "needs one of gae, grpo, rloo, reinforce++ or file.py:name"),
        ({"loss_average": "tokens"}, "one of token, sequence, constant, not 'tokens'. Did you"),
        ({"importance_band": [5, 0.5]}, "needs [low, high] with 0 <= low < 1 < high"),
        ({"importance_band": []}, "needs [low, high]"),
        ({"overlong_penalty": {"weight": 1}}, "overlong_penalty.buffer: this setting is needed"),
    ],
)
def test_a_wrong_choice_is_refused_as_the_config_is_read(settings, expected, tmp_path):
    with pytest.raises(InputError, match=re.escape(expected)):
        preflight(tmp_path, **settings)


def test_a_missing_package_is_only_a_warning_for_another_cluster(tmp_path):
    code, expected = "import on_the_cluster\ndef f(r): ...", "cannot load mine.py:f: ModuleNotFound"
    assert expected in preflight(tmp_path, code, loss="mine.py:f").problems[0]
    found = preflight(tmp_path, code, elsewhere=True, loss="mine.py:f")
    assert not found.problems
    assert expected in found.warnings[0]


def test_a_loss_that_keeps_state_and_a_clip_that_cannot_act_are_warned_of(tmp_path):
    code = "seen = []\ndef f(r): return seen.append(1) or r.logprobs / len(seen)"
    (warning,) = preflight(tmp_path, code, loss="mine.py:f").warnings
    assert "depends on the number of workers" in warning
    (warning,) = preflight(tmp_path, loss="gspo").warnings
    assert "every ratio is 1" in warning


def test_the_manuals_examples_pass_and_train(tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL))
    own = {"loss": "mine.py:sapo", "loss_args": {"tau": 1.05}, "advantage": "mine.py:over_median"}
    run = run_with(tmp_path, code, minibatches=2, **own).finish()
    assert "warning" not in run.output.lower()
    assert min(run.column("policy/grad_norm")) > 0
    assert run.column("policy/ratio") == pytest.approx([1, 1], abs=0.2)


def test_ppo_written_by_a_user_trains_both_models_as_the_built_in_one_does(tmp_path):
    code = """
    calls = 0

    def estimate(samples, scale):
        global calls
        calls += 1
        assert samples[0].transcript.text.strip("a") == "" or calls <= 2, "the check left state"
        return [scale * (s.token_rewards[::-1].cumsum()[::-1] - s.values) for s in samples]

    def loss(r, clip):
        near = r.ratio.clamp(1 - clip, 1 + clip)
        gain = torch.minimum(r.ratio * r.advantages, near * r.advantages)
        return -gain / r.row.columns["difficulty"]
    """
    common = {"kl_coef": 0.1, "minibatches": 2, "clip": 0.02, "critic_lam": 0.5}
    own = {"loss": "mine.py:loss", "advantage": "mine.py:estimate", "advantage_args": {"scale": 2}}
    mine = run_with(tmp_path / "a", code, use_critic=True, **own, **common).finish()
    built_in = run_with(tmp_path / "b", lam=1, whiten=False, **common).finish()
    assert max(built_in.column("policy/clip_fraction")) > 0
    for key in ("policy/loss", "critic/loss"):
        assert mine.column(key) == pytest.approx(built_in.column(key), abs=1e-5)
    assert largest_difference(mine.weights(), built_in.weights()) < 1e-5


@pytest.mark.parametrize(
    ("key", "result"), [("loss", "given.logprobs"), ("advantage", "[s.reward for s in given]")]
)
def test_a_failure_in_mid_run_is_one_line_and_the_mended_run_resumes(key, result, tmp_path):
    code = f"""
    from pathlib import Path

    def f(given):
        if (log := Path(__file__).parent / "run/metrics.jsonl").exists() and log.read_text():
            raise ValueError("too late")
        return {result}
    """
    run = run_with(tmp_path, code, **{"advantage": "grpo", key: "mine.py:f"}).finish(status=1)
    output = " ".join(run.output.split())
    assert re.search(f"algorithm.{key}: .* raised ValueError at mine.py:7: too late", output)
    assert "Traceback" not in output
    assert run.saved() == [1]
    (tmp_path / "mine.py").write_text(f"def f(given): return {result}")
    assert run.finish().column("step") == [1, 2]


def test_the_constant_average_scales_the_gradient_and_not_the_entropy(tmp_path):
    lines = {}
    for average in ("token", "constant"):
        run = run_with(tmp_path / average, advantage="grpo", loss_average=average)
        run.finish("run.steps=1", "rollout.max_new_tokens=24", "rollout.stop=[e]")
        (lines[average],) = run.lines("metrics")
    token, constant = lines.values()
    share = token["response/length"] / 24
    assert share < 0.9
    assert constant["policy/grad_norm"] == pytest.approx(share * token["policy/grad_norm"], 1e-4)
    assert constant["policy/entropy"] == pytest.approx(token["policy/entropy"], 1e-5)
