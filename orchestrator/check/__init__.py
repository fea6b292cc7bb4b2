"""The preflight: all that configs, tokenizers and data can tell before any weights load."""

from actors.config import ModelConfig
from actors.dry_load import dry_load, require_weights, shape_of
from actors.rewards.kinds.model import ModelRewarderConfig
from actors.storage import Uri, require_writable
from orchestrator.check.evaluation import check_evaluation
from orchestrator.check.ppo import check_ppo, check_tensor_parallel
from orchestrator.check.preflight import Preflight
from orchestrator.check.supervised import check_supervised
from orchestrator.config.schema import (
    EvalConfig,
    JobConfig,
    RmConfig,
    SupervisedConfig,
    TrainConfig,
)
from orchestrator.telemetry import loggers


def check(config: JobConfig, elsewhere: bool = False) -> Preflight:
    """Raises nothing: the problems are among the preflight."""
    preflight = Preflight(config, elsewhere)
    if isinstance(config, TrainConfig):
        check_ppo(preflight, config)
        check_evaluation(preflight, config)
    else:
        assert isinstance(config, SupervisedConfig)
        check_supervised(preflight, config)
    for role, found in preflight.roles.items():
        if not isinstance(found.config, ModelConfig):
            continue
        # Only another package's kind of rewarder knows how to load its model.
        known = not role.startswith("rewards.") or isinstance(found.config, ModelRewarderConfig)
        if known and not any(problem.startswith(f"{role}: ") for problem in preflight.problems):
            with preflight.collecting():
                with preflight.if_here():
                    require_weights(role, found.config)
                ranks = isinstance(config, RmConfig)
                found.shape = shape_of(dry_load(role, found.config, found.vocabulary, ranks=ranks))
    if isinstance(config, TrainConfig):
        check_tensor_parallel(preflight, config.rollout.tensor_parallel)
    with preflight.collecting(), preflight.if_here():
        if isinstance(store := config.store(), Uri) and preflight.train:  # `eval` only reads.
            require_writable("checkpoint.uri", store)
    if not elsewhere:
        preflight.add_problems(*loggers.not_installed(config.run.loggers))
    evaluates = preflight.held_out or preflight.problems or not preflight.train
    usual = EvalConfig(rows=config.eval.rows)
    changed = [key for key, value in vars(config.eval).items() if value != getattr(usual, key)]
    if changed and not evaluates:
        preflight.warnings.append(f"eval.{changed[0]}: there are no held-out rows. Set data.eval.")
    return preflight
