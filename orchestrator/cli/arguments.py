"""Arguments that several commands take."""

from typing import Annotated

import typer

Config = Annotated[str, typer.Argument(help="A YAML file, or a built-in recipe's name.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Settings to change, such as run.steps=10."),
]
RunDir = Annotated[str, typer.Argument(help="A run folder, or the URI in `checkpoint.uri`.")]
Best = Annotated[bool, typer.Option("--best", help="The best checkpoint by evaluation.")]
