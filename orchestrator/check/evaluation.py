"""The preflight of PPO's evaluation, and of the checkpoint that `parley eval` is to load."""

from actors.errors import InputError
from actors.rewards.columns import column, missing_columns
from actors.types.transcript import Row
from orchestrator.check.preflight import Preflight
from orchestrator.checkpoint.export import choose_checkpoint
from orchestrator.checkpoint.store import Checkpoint, Checkpoints
from orchestrator.config.schema import TrainConfig
from orchestrator.data import Examples
from orchestrator.stages.estimates import value_of
from orchestrator.stages.passing import pass_scores

# Each value names several metrics, which every logger gets.
_MOST_VALUES, _LONGEST_VALUE = 64, 100


def check_evaluation(preflight: Preflight, config: TrainConfig) -> None:
    settings = config.eval
    if not preflight.held_out:
        return
    if settings.group_by is not None:
        with preflight.collecting():
            _require_few_values(preflight.held_out, settings.rows, settings.group_by)
    if settings.samples_per_prompt > 1 and settings.temperature == 0:
        preflight.warnings.append(
            "eval.samples_per_prompt: at eval.temperature=0 a prompt's responses are all the same."
        )
    if settings.samples_per_prompt > 1 and not pass_scores(config):
        preflight.warnings.append(
            "eval.pass_scores: no rewarder gives a pass or a fail, so there is no pass@k. "
            "To get it, name the least score that passes."
        )


def _require_few_values(held_out: Examples[Row], most: int, key: str) -> None:
    for problem in missing_columns("eval.group_by", [key], held_out.columns):
        raise InputError(problem)
    rows = held_out.fixed_sample(most)
    if all(column(row, key) is None for row in rows):
        raise InputError(f"eval.group_by: no evaluated row has a value under {key!r}. Correct it")
    values = {value_of(row, key) for row in rows}
    longest = max(map(len, values))
    if len(values) > _MOST_VALUES or longest > _LONGEST_VALUE:
        raise InputError(
            f"eval.group_by: {key!r} has {len(values)} values, of up to {longest} characters. "
            f"Choose a column with at most {_MOST_VALUES}, of up to {_LONGEST_VALUE}"
        )


def checkpoint_to_evaluate(preflight: Preflight, step: int | None, best: bool) -> Checkpoint | None:
    """None stands for `policy.model` as it is."""
    store = preflight.config.store()
    checkpoints, chosen = Checkpoints(store), best or step is not None
    if (step == 0 and not best) or not (chosen or checkpoints.steps()):
        return None
    checkpoint = choose_checkpoint(checkpoints, step, best)
    trained = checkpoint.manifest["identity"]
    if not chosen and trained.get("policy.model") != preflight.identity["policy.model"]:
        preflight.warnings.append(
            f"the checkpoints in {store} are not of policy.model, so it is evaluated as it is."
        )
        return None
    if (stage := checkpoint.manifest["stage"]) != preflight.stage:
        raise InputError(
            f"run.dir: it holds a `parley {stage}` run. Name the exported model in a PPO config."
        )
    for key, now in preflight.identity.items():
        if key.startswith("policy.") and (before := trained.get(key, now)) != now:
            raise InputError(
                f"{key}: the run began with {before}, and this config has {now}. "
                "Put it back, or evaluate policy.model as it is with --step 0."
            )
    return checkpoint
