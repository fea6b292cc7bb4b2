"""What a run tells: its folder, metrics, warnings, loggers, the terminal and the report."""
