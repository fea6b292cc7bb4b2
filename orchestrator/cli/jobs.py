"""Commands that talk to a cluster's Jobs API."""

import typer

app = typer.Typer()
