"""The preflight: all that configs, tokenizers and data can tell before any weights load."""

import importlib.util

from actors.models.preflight import check_model
from orchestrator.check.findings import Findings
from orchestrator.check.ppo import check_ppo
from orchestrator.check.supervised import check_supervised
from orchestrator.config.schema import (
    EvalConfig,
    JobConfig,
    RmConfig,
    SupervisedConfig,
    TrainConfig,
)


def check(config: JobConfig) -> Findings:
    """Raises nothing: the problems are among the findings."""
    if isinstance(config, TrainConfig):
        findings = check_ppo(config)
    else:
        assert isinstance(config, SupervisedConfig)
        findings = check_supervised(config)
    for role, found in findings.roles.items():
        refused = any(problem.startswith(f"{role}: ") for problem in findings.problems)
        if not refused and not role.startswith("rewards."):  # A rewarder checks itself.
            with findings.collecting():
                ranks = isinstance(config, RmConfig)
                check_model(role, found.config, found.vocabulary, ranks=ranks)
    for name in config.run.loggers:
        if not importlib.util.find_spec(name):
            findings.add_problems(f"run.loggers: {name} is not installed. Run: pip install {name}")
    if not findings.problems and not findings.held_out and config.eval.every != EvalConfig.every:
        findings.warnings.append("eval.every: there are no held-out rows. Set data.eval.")
    return findings
