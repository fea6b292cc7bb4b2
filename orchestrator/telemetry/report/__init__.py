"""One self-contained HTML page about one run, or several overlaid."""

from orchestrator.telemetry.report.page import write_report

__all__ = ["write_report"]
