"""Environments play episodes with the policy, in messages and never in token ids."""

from actors.environments.config import EnvironmentConfig

__all__ = ["EnvironmentConfig"]
