"""`keyvm ws view` and `screenshot`."""

from pathlib import Path
from typing import Annotated

import typer

from keyvm.cli.options import EmbedOrigins, Key, LinkSeconds
from keyvm.cli.output import Json, connect, print_result
from keyvm.common.errors import KeyvmError


def view(
    key: Key,
    interactive: Annotated[
        bool, typer.Option("--interactive", help="Also allow mouse and keyboard input.")
    ] = False,
    ttl_seconds: LinkSeconds = None,
    embed: EmbedOrigins = None,
    stop: Annotated[bool, typer.Option("--stop", help="End every link and view instead.")] = False,
    as_json: Json = False,
) -> None:
    """Print a link that shows the desktop live in a browser."""
    if stop and (interactive or ttl_seconds or embed or as_json):
        raise typer.BadParameter("--stop takes no other option.")
    with connect(as_json) as client:
        computer = client.get(key).computer
        if stop:
            computer.stop_stream()
            print(f"Ended the views of {key}")
            return
        link = computer.stream(interactive=interactive, ttl_seconds=ttl_seconds, embed_origins=embed or None)
    print_result(link, as_json, link.url)


def screenshot(
    key: Key,
    file: Annotated[Path, typer.Argument(help="The PNG to write.")],
    url: Annotated[str | None, typer.Option(help="Capture this web page instead of the desktop.")] = None,
) -> None:
    """Save a picture of the desktop, or of a web page that the workspace's browser loads."""
    with connect(as_json=False) as client:
        workspace = client.get(key)
        image = workspace.browser.screenshot(url) if url else workspace.computer.screenshot().data
        try:
            file.write_bytes(image)
        except OSError as error:
            raise KeyvmError("conflict", f"{file}: {error.strerror}.", hint="Name another file.") from None
    print(f"Saved {file}")
