import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.errors import InputError
from orchestrator.config.files import rewrite_files
from orchestrator.config.loader import RECIPES, dump, load
from orchestrator.config.schema import STAGES, ScoreConfig, SftConfig, TrainConfig

MINIMAL = """\
run: {dir: out}
data: {train: prompts.jsonl}
policy: {model: some/model}
rewards:
  short: {kind: rule, function: length}
"""
SECRET = "hunter2-s3cret"


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HIDDEN", SECRET)
    Path("config.yaml").write_text(MINIMAL)


def loaded(*overrides):
    return load(TrainConfig, "config.yaml", overrides)


def refusal(*overrides, schema=TrainConfig, source="config.yaml"):
    with pytest.raises(InputError) as caught:
        load(schema, source, overrides)
    return str(caught.value)


def reloaded(config):
    Path("dumped.yaml").write_text(dump(config), encoding="utf-8")
    return load(type(config), "dumped.yaml")


@pytest.mark.parametrize("path", sorted(RECIPES.rglob("*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_loads_by_name_from_any_folder_and_survives_a_dump(path):
    name = str(path.relative_to(RECIPES).with_suffix(""))
    config = load(STAGES.get(name, TrainConfig), name)
    assert reloaded(config) == config
    if path.parent == RECIPES and isinstance(config.data.train, str):
        assert Path(config.data.train).is_file()


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("run.step=3", "run.step: no such setting. Did you mean run.steps?"),
        ("policy.learning_rate=1", "Did you mean policy.lr?"),
        ("polcy.lr=1", "Did you mean policy?"),
        ("steps=3", "Did you mean run.steps?"),
        ("policy.max_new_tokens=3", "Did you mean rollout.max_new_tokens?"),
        ("checkpoint.zzz=1", "The settings here are every, in_memory, keep"),
        ("rewards.short.wieght=2", "Did you mean rewards.short.weight?"),
        ("rewards.short.kind=rules", "Did you mean 'rule'?"),
        ("rewards.other.model=x", "rewards.other.kind: this setting is needed"),
        ("rollout.engine=vlm", "Did you mean vllm?"),
        ("run.steps=many", "run.steps: needs a whole number, not 'many'"),
        ("run.steps=2.5", "needs a whole number, not 2.5"),
        ("run.steps=true", "needs a whole number, not True"),
        ("run.steps=false", "needs a whole number, not False"),
        ("run.seed=4294967296", "must be at most 4294967295, not 4294967296"),
        ("run.steps=", "needs a whole number, not None"),
        ("run.steps=0", "must be at least 1, not 0"),
        ("policy.lr=.nan", "needs a finite number"),
        ("rollout.top_p=1.5", "must be at most 1"),
        ("rollout.temperature=0", "must be above 0"),
        ("rollout.ignore_eos=7", "needs true or false"),
        ("rollout.stop=END", "needs a list, as in [a, b]"),
        ("rollout.stop=[[a]]", "rollout.stop[0]: needs text, not ['a']"),
        ("rollout.engine_args=3", "needs a mapping"),
        ("policy.betas=[0.9, x]", "policy.betas[1]: needs a number"),
        ("rewards.short.on_error=skip", "needs one of fail, drop or a number"),
        ("policy.lora=8", "needs settings such as {rank: ...}"),
        ("policy=gpt2", "needs settings such as {model: ...}"),
        ("run.steps", "Write key=value"),
        ("=3", "Write key=value"),
        ("rollout.stop=[a", "rollout.stop=[a: not valid YAML"),
        ("run.dir=${nowhere}", r"For a plain ${, write \${"),
        ("run.dir=${oc.env:NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE"),
    ],
)
def test_a_wrong_override_gets_one_line_that_says_what_to_do(override, expected):
    message = refusal(override)
    assert expected in message
    assert "\n" not in message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (MINIMAL + "run: {steps: 3}\n", "line 6: not valid YAML: found duplicate key"),
        (MINIMAL.replace("  short", "\tshort"), "line 5: not valid YAML"),
        (MINIMAL + "run.steps: 3\n", "nest it: run: {steps: ...}"),
        (MINIMAL.replace("model:", "modle:"), "Did you mean policy.model?"),
        (MINIMAL.replace("policy:", "polcy:"), "Did you mean policy?"),
        (MINIMAL.replace("{dir: out}", ""), "run.dir: this setting is needed"),
        (MINIMAL.partition("  short")[0], "rewards: there is none"),
        ("- run\n- data\n", "not a list"),
        (MINIMAL + "# caf\xe9\n", "Save it as UTF-8"),
    ],
)
def test_a_wrong_file_gets_one_line_that_says_what_to_do(text, expected):
    Path("config.yaml").write_text(text, encoding="latin-1")
    message = refusal()
    assert expected in message
    assert "\n" not in message


def test_the_problems_of_all_sections_come_at_once():
    message = refusal("run.stps=1", "policy.lr=-1", "rollout.engine=x", "critic.betas=[1]")
    heading, *problems = message.split("\n- ")
    assert heading == "4 problems:"
    keys = {problem.partition(":")[0] for problem in problems}
    assert keys == {"run.stps", "policy.lr", "rollout.engine", "critic.betas"}


def test_no_kind_of_mistake_hides_another_or_is_told_twice():
    mistakes = {
        "run.steps": "run.steps",
        "rollout.stop=[a": "rollout.stop=[a",
        "run.dir=${nowhere}": "run.dir",
        "run.address=${oc.env:NOT_SET_ANYWHERE}": "run.address",
        "policy.lr=fast": "policy.lr",
        "policy.offload=parameters": "policy.offload",
        "algorithm.advantge=grpo": "algorithm.advantge",
        "algorithm.scale_by_std=false": "data.samples_per_prompt",  # grpo needs two.
        "data.eval=[{}, a.txt, 3.5, {path: a, weight: 0}]": "data.eval[0] data.eval[3].weight",
        "rewards.a={kind: http, weight: x}": "rewards.a.url rewards.a.weight",
        "rewards.b={kind: rule, function: length, clip: [1]}": "rewards.b.clip",
    }
    _, *problems = refusal(*mistakes).split("\n- ")
    keys = [problem.split()[0].strip("':") for problem in problems]
    assert sorted(keys) == sorted(" ".join(mistakes.values()).split())


@pytest.mark.parametrize(
    ("override", "suggestion"),
    [
        ("policy.epochs=3", "algorithm.epochs"),
        ("policy.epoch=3", None),
        ("policy.min_lr=0", None),
        ("policy.lr_scheduler=cosine", "policy.schedule"),
        ("policy.num_workers=2", "policy.workers"),
        ("policy.trust_remote_cod=some/repo", None),
        ("rollout.top_n=50", "rollout.top_k"),
        ("rollout.top_n=0.9", "rollout.top_p"),
        ("rollout.temp=0.7", "rollout.temperature"),
        ("rollout.min_new_tokens=4", None),
        ("run.dri=out", "run.dir"),
        ("run.resume=true", None),
    ],
)
def test_a_suggestion_is_a_near_key_that_takes_the_value_or_there_is_none(override, suggestion):
    advice = refusal(override).partition("no such setting. ")[2]
    assert advice.startswith(f"Did you mean {suggestion}?" if suggestion else "The settings here")


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("algorithm.advantage=grpo", "so it needs at least 2"),
        ("algorithm.advantage=rloo algorithm.gamma=0.9", "cannot discount"),
        ("algorithm.advantage=reinforce++ algorithm.critic_warmup_steps=2", "no critic to warm"),
        ("algorithm.scale_by_std=false", "it belongs to grpo"),
        ("algorithm.kl_coef=0 algorithm.kl_target=6", "no KL to follow"),
        ("algorithm.minibatches=17", "only 16 samples"),
        ("reference.share_policy=true", "only policy.lora leaves the initial weights"),
        ("reference.share_policy=true policy.lora.rank=2 reference.model=a/b", "Unset its own"),
        ("rollout.ignore_eos=true algorithm.unfinished_penalty=1", "no response can finish"),
        ("policy.offload=parameters", "needs zero_stage 3"),
        ("policy.deepspeed.bf16.enabled=true", "Parley sets this"),
        ("rollout.tensor_parallel=2 rollout.engine=transformers", "only vLLM spans GPUs"),
        ("rewards.mean.kind=rule rewards.mean.function=length", "is none of mean"),
    ],
)
def test_a_senseless_combination_is_refused_with_the_reason(overrides, reason):
    assert reason in refusal(*overrides.split())


def test_a_misspelt_recipe_or_another_stages_config_is_named_as_such():
    assert "Did you mean sentiment?" in refusal(source="sentimnet")
    assert "--stage sft" in refusal(source="sft")
    assert "it is for `parley train`" in refusal(schema=SftConfig)


def test_a_runs_folder_in_place_of_a_config_points_to_its_config(tmp_path):
    (tmp_path / "config.yaml").write_text(MINIMAL)
    assert f"Give its config, {tmp_path}/config.yaml" in refusal(source=str(tmp_path))


def test_overrides_are_typed_and_later_ones_win():
    config = loaded("run.steps=5", "run.steps=1e3", "policy.lr=1e-5", "policy.lora.rank=4")
    assert (config.run.steps, config.policy.lr, config.policy.lora.rank) == (1000, 0.00001, 4)
    assert type(config.run.steps) is int


def test_null_takes_a_rewarder_out():
    config = loaded("rewards.short=null", "rewards.valid={kind: rule, function: json}")
    assert list(config.rewards) == ["valid"]


def test_roles_that_an_algorithm_does_not_need_do_not_start():
    config = loaded("algorithm.advantage=reinforce++", "algorithm.kl_coef=0")
    assert set(config.roles()) == {"rollout", "policy", "rewards.short"}


def test_only_a_role_without_its_own_model_reads_text_as_the_policy_does():
    config = loaded("policy.terminator=END", "critic.model=other/model")
    assert (config.reference.model, config.reference.terminator) == ("some/model", "END")
    assert config.critic.terminator is None


def test_scoring_needs_only_the_rewards():
    assert list(load(ScoreConfig, "config.yaml", ["policy.lr=x"]).rewards) == ["short"]


def test_files_are_found_here_first_and_then_beside_the_config(tmp_path):
    Path("elsewhere").mkdir()
    for name in ("prompts.jsonl", "elsewhere/prompts.jsonl", "elsewhere/rules.py"):
        Path(name).touch()
    Path("config.yaml").rename("elsewhere/config.yaml")
    config = load(TrainConfig, "elsewhere/config.yaml", ["rewards.short.function=rules.py:f"])
    assert config.data.train == f"{tmp_path}/prompts.jsonl"
    assert config.rewards["short"].function == f"{tmp_path}/elsewhere/rules.py:f"


def test_a_built_in_rule_is_not_taken_for_a_folder_of_its_name(tmp_path):
    Path("math").mkdir()
    config = loaded("data.train=math", "rewards.short.function=math")
    assert (config.data.train, config.rewards["short"].function) == (f"{tmp_path}/math", "math")


PIECES = ["${", "}", "\\", "a", " ", "\n", "no", "1e3", "null", ": ", "#", "'", "é🙂", "{{ x }}"]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join))
def test_any_text_survives_a_dump(text):
    config = loaded()
    config.policy.terminator, config.rollout.stop = text, [text]
    config.policy.labels, config.rewards["short"].args = {"a": text}, {"pattern": [text]}
    assert reloaded(config) == config


@pytest.mark.parametrize(
    "overrides",
    [
        ["rewards.web={kind: http, url: 'http://127.0.0.1/?key=${oc.env:HIDDEN}'}"],
        ["rewards.short.args.key=${oc.env:HIDDEN}"],
        ["rollout.stop=['${oc.env:HIDDEN}']"],
        ["policy.labels.team=${oc.env:HIDDEN}", "critic.labels=${policy.labels}"],
        ["run.address=${oc.env:HIDDEN}", "policy.terminator=a-${run.address}-b"],
        ["data.train=${oc.env:HIDDEN}.jsonl"],
        ["data.train=[{path: '${oc.env:HIDDEN}.jsonl'}]"],
    ],
)
def test_text_from_the_environment_is_used_but_never_dumped(overrides):
    Path(f"{SECRET}.jsonl").touch()
    config = pickle.loads(pickle.dumps(loaded(*overrides)))
    assert SECRET.encode() in pickle.dumps(config)
    assert reloaded(config) == config
    assert SECRET not in dump(config) + repr(config)
    rewrite_files(config, lambda path: f"/moved/{path}")
    assert SECRET not in dump(config)


@pytest.mark.parametrize(
    "key", ["run.steps", "rollout.engine", "rollout.stop", "policy", "rewards.short.kind"]
)
def test_text_from_the_environment_stays_out_of_errors(key):
    message = refusal(key + "=${oc.env:HIDDEN}")
    assert SECRET not in message
    assert "${oc.env:HIDDEN}" in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_means_the_same(encoding):
    expected = loaded()
    Path("config.yaml").write_text(MINIMAL, encoding=encoding, newline="\r\n")
    assert loaded() == expected
