"""Arguments that several commands share."""

from typing import Annotated

import typer

Key = Annotated[str, typer.Argument(help="The workspace's key, such as customer-42/main.")]
Labels = Annotated[list[str] | None, typer.Option("--label", metavar="NAME=VALUE", help="May be repeated.")]
Elastic = Annotated[
    bool | None, typer.Option("--elastic/--fixed", help="Whether to hold only the memory that is in use.")
]
HeldMib = Annotated[int | None, typer.Option(help="The memory that an elastic workspace keeps when idle.")]
LinkSeconds = Annotated[int | None, typer.Option(help="How long the link works. Default: a day.")]
EmbedOrigins = Annotated[
    list[str] | None, typer.Option(metavar="ORIGIN", help="A site that may embed the page. May be repeated.")
]


def parse_pairs(option: str, pairs: list[str] | None) -> dict[str, str] | None:
    if not pairs:
        return None
    if not all("=" in pair for pair in pairs):
        raise typer.BadParameter("Write it as NAME=VALUE.", param_hint=option)
    return dict(pair.split("=", 1) for pair in pairs)


def allocation_mode(elastic: bool | None) -> str | None:
    return None if elastic is None else "elastic" if elastic else "fixed"
