"""The client's side of a submitted job. It speaks HTTP, and imports neither Ray nor torch."""

from orchestrator.jobs.client import Client, Submission
from orchestrator.jobs.status import RoleStatus, Status

__all__ = ["Client", "RoleStatus", "Status", "Submission"]
