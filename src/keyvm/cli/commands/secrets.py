"""`keyvm secret`, and `keyvm ws secrets`."""

import getpass
import sys
from typing import Annotated

import typer

from keyvm.cli.options import Key
from keyvm.cli.output import Json, connect, print_json, print_list, print_result, print_table, when

app = typer.Typer(no_args_is_help=True, help="Values that commands get, and nobody can read back.")
Name = Annotated[str, typer.Argument(help="The variable's name, such as API_TOKEN.")]


def _read_value() -> str:
    """Read the value from a prompt or stdin. An argument would show in the shell's history and in `ps`."""
    if sys.stdin.isatty():
        return getpass.getpass("Value: ")
    try:
        return sys.stdin.buffer.read(1 << 20).decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
    except UnicodeDecodeError:
        raise typer.BadParameter("The value is not text in UTF-8.") from None


@app.command("set")
def set_secret(
    name: Name,
    host: Annotated[
        list[str] | None,
        typer.Option(
            help="Commands get a placeholder, replaced only in HTTPS headers to this host. May be repeated."
        ),
    ] = None,
    description: Annotated[str | None, typer.Option(help="What it is for.")] = None,
    as_json: Json = False,
) -> None:
    """Create a secret or give it a new version, from standard input, without its last line break."""
    if not (value := _read_value()):
        raise typer.BadParameter("The value is empty. Type it, or pipe it in.")
    with connect(as_json) as client:
        secret = client.secrets.set(name, value, hosts=host or None, description=description)
    print_result(secret, as_json, f"Stored {secret.name}, version {secret.version}")


@app.command("ls")
def list_secrets(as_json: Json = False) -> None:
    """List the secrets, without their values."""
    with connect(as_json) as client:
        found = sorted(client.secrets.list(), key=lambda one: one.name)
    rows = (
        (one.name, one.version, " ".join(one.allowed_hosts or "-"), when(one.updated_at)) for one in found
    )
    print_list(found, as_json, ("NAME", "VERSION", "HOSTS", "UPDATED"), rows)


@app.command("rm")
def remove(name: Name) -> None:
    """Delete a secret, and take it from every workspace."""
    with connect(as_json=False) as client:
        client.secrets.delete(name)
    print(f"Deleted {name}")


def bind(
    key: Key,
    names: Annotated[
        list[str] | None, typer.Argument(help="The secrets, which replace its present ones.")
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove all of its secrets.")] = False,
    as_json: Json = False,
) -> None:
    """Show or set the secrets that a workspace's commands get."""
    if names and clear:
        raise typer.BadParameter("Give names or --clear, not both.")
    with connect(as_json) as client:
        workspace = client.get(key)
        binding = workspace.set_secrets(names or []) if names or clear else workspace.secrets()
    if as_json:
        return print_json(binding.model_dump(mode="json"))
    return print_table(("NAME", "STATUS"), ((one.name, one.status) for one in binding.secrets))
