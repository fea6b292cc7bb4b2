"""The preflight: all that configs, tokenizers and data can tell before any weights load."""

import importlib.util

from actors.dry_load import check_model
from orchestrator.check.ppo import check_ppo
from orchestrator.check.preflight import Preflight
from orchestrator.check.supervised import check_supervised
from orchestrator.config.schema import (
    EvalConfig,
    JobConfig,
    RmConfig,
    SupervisedConfig,
    TrainConfig,
)


def check(config: JobConfig) -> Preflight:
    """Raises nothing: the problems are among the preflight."""
    if isinstance(config, TrainConfig):
        preflight = check_ppo(config)
    else:
        assert isinstance(config, SupervisedConfig)
        preflight = check_supervised(config)
    for role, found in preflight.roles.items():
        refused = any(problem.startswith(f"{role}: ") for problem in preflight.problems)
        if not refused and not role.startswith("rewards."):  # A rewarder checks itself.
            with preflight.collecting():
                ranks = isinstance(config, RmConfig)
                check_model(role, found.config, found.vocabulary, ranks=ranks)
    for name in config.run.loggers:
        if not importlib.util.find_spec(name):
            preflight.add_problems(f"run.loggers: {name} is not installed. Run: pip install {name}")
    if not preflight.problems and not preflight.held_out and config.eval.every != EvalConfig.every:
        preflight.warnings.append("eval.every: there are no held-out rows. Set data.eval.")
    return preflight
