"""The preflight: all that configs, tokenizers and data can tell before any weights load."""

import importlib.util

from orchestrator.check.findings import Findings
from orchestrator.check.ppo import check_ppo
from orchestrator.check.supervised import check_supervised
from orchestrator.config.schema import EvalConfig, JobConfig, SupervisedConfig, TrainConfig


def check(config: JobConfig) -> Findings:
    """Raises nothing: the problems are among the findings."""
    if isinstance(config, TrainConfig):
        findings = check_ppo(config)
    else:
        assert isinstance(config, SupervisedConfig)
        findings = check_supervised(config)
    for name in config.run.loggers:
        if not importlib.util.find_spec(name):
            findings.add_problems(f"run.loggers: {name} is not installed. Run: pip install {name}")
    if not findings.problems and not findings.held_out and config.eval.every != EvalConfig.every:
        findings.warnings.append("eval.every: there are no held-out rows. Set data.eval.")
    return findings
