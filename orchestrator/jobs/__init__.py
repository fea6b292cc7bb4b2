"""The client's side of a submitted job. It speaks HTTP, and imports neither Ray nor torch."""

from orchestrator.jobs.changing import Changed, change_run
from orchestrator.jobs.client import Client, Submission
from orchestrator.jobs.status import RoleStatus, Status

__all__ = ["Changed", "Client", "RoleStatus", "Status", "Submission", "change_run"]
