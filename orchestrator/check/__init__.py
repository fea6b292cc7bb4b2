"""The preflight: all that configs, tokenizers and data can tell before any weights load."""

from orchestrator.check.findings import Findings
from orchestrator.check.ppo import check_ppo
from orchestrator.check.supervised import check_supervised
from orchestrator.config.schema import JobConfig, SupervisedConfig, TrainConfig


def check(config: JobConfig) -> Findings:
    """Raises nothing: the problems are among the findings."""
    if isinstance(config, TrainConfig):
        return check_ppo(config)
    assert isinstance(config, SupervisedConfig)
    return check_supervised(config)
