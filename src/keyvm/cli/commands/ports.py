"""`keyvm ws expose`, `ports`, `unexpose` and `forward`."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from keyvm.cli.options import EmbedOrigins, Key, LinkSeconds
from keyvm.cli.output import Json, connect, print_json, run_async, tell
from keyvm.common.errors import KeyvmError

if TYPE_CHECKING:
    from keyvm.client import AsyncClient

Port = Annotated[int, typer.Argument(min=1, max=65535, help="The port in the workspace.")]


def expose(
    key: Key,
    port: Port,
    path: Annotated[str | None, typer.Option(help="The page that the link opens.")] = None,
    ttl_seconds: LinkSeconds = None,
    embed: EmbedOrigins = None,
    as_json: Json = False,
) -> None:
    """Give a port a private URL, and print a link that opens it in a browser."""
    with connect(as_json) as client:
        ports = client.get(key).ports
        exposed = ports.expose(port)
        try:
            link = ports.link(port, path=path, ttl_seconds=ttl_seconds, embed_origins=embed or None)
        except KeyvmError:
            if exposed.newly_exposed:
                ports.close(port)
            raise
    if as_json:
        print_json(exposed.model_dump(mode="json") | {"link": link.model_dump(mode="json")})
    else:
        print(link.url)


def ports(key: Key, as_json: Json = False) -> None:
    """List a workspace's exposed ports."""
    with connect(as_json) as client:
        exposed = client.get(key).ports.list()
    if as_json:
        print_json([one.model_dump(mode="json", exclude={"newly_exposed"}) for one in exposed])
    else:
        print("\n".join(f"{one.port:<5}  {one.url}" for one in exposed) or "No port is exposed.")


def unexpose(key: Key, port: Port) -> None:
    """Take a port's URL away, and end its links."""
    with connect(as_json=False) as client:
        client.get(key).ports.close(port)
    print(f"Closed port {port} of {key}")


def forward(
    key: Key,
    pair: Annotated[
        str, typer.Argument(metavar="[LOCAL:]PORT", help="With 0 for LOCAL, a free port is chosen.")
    ],
) -> None:
    """Carry raw TCP from a port of this computer's loopback to one in a workspace, until Ctrl-C."""
    numbers = re.fullmatch(r"(?:([0-9]{1,5}):)?([1-9][0-9]{0,4})", pair)
    if not numbers or max(local := int(numbers[1] or numbers[2]), port := int(numbers[2])) > 65535:
        raise typer.BadParameter("Write it as 5432 or 15432:5432.", param_hint="[LOCAL:]PORT")

    async def work(client: "AsyncClient") -> int:
        import asyncio

        workspace = await client.get(key)

        async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            try:
                await workspace.ports.carry(port, reader, writer)
            except KeyvmError as error:
                tell(str(error))

        try:
            server = await asyncio.start_server(carry, "127.0.0.1", local)
        except OSError as error:
            hint = f"Choose another, as in 0:{port}."
            raise KeyvmError("conflict", f"Local port {local}: {error.strerror}.", hint=hint) from None
        print(
            f"Forwarding 127.0.0.1:{server.sockets[0].getsockname()[1]} to port {port} of {key}", flush=True
        )
        return await asyncio.Future[int]()

    run_async(work)
