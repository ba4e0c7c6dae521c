"""What several commands take."""

from typing import Annotated

import typer

Layers = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG.yaml ...] [key=value ...]",
        help="Files or names of shipped configs, and overrides. Later ones win.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print everything, as one JSON object.")]
