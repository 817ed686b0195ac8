"""`keyvm cluster`."""

import asyncio
import contextlib
import dataclasses
import importlib.util
from collections.abc import Iterator
from typing import Annotated

import typer

from keyvm.cli.output import Json, errors_reported, in_units, print_json, print_table, printable, tell
from keyvm.common.errors import KeyvmError
from keyvm.common.home import Home

app = typer.Typer(no_args_is_help=True, help="Run on several hosts, with Nomad, PostgreSQL and S3.")


@contextlib.contextmanager
def _require_cluster_extra(as_json: bool = False) -> Iterator[None]:
    with errors_reported(as_json):
        if not all(map(importlib.util.find_spec, ("msgpack", "obstore", "psycopg"))):
            hint = "Install keyvm[cluster]."
            raise KeyvmError("dependency_unavailable", "The cluster extra is not installed.", hint=hint)
        yield


@app.command()
def migrate() -> None:
    """Create a cluster from this home, with its workspaces, accounts and templates. It may be empty."""
    with _require_cluster_extra():
        from keyvm.server.cluster.bootstrap import migrate as move

        home = Home.from_environment()
        moved = move(home, lambda line: tell(printable(line)))
    workspaces = sum(one.kind == "workspace" for one in moved)
    size = sum(one.stored_bytes for one in moved)
    print(f"Done. Workspaces: {workspaces}. Volumes: {len(moved) - workspaces}. {in_units(size)} in all.")
    print(f"Give every node a copy of this home's {home.secrets_key.name} as KEYVM_SECRETS_KEY_FILE.")
    print(f"The operator's API key is still the one in {home.api_key}.")


@app.command()
def node(
    allow_plain_http: Annotated[
        bool, typer.Option("--allow-plain-http", help="Listen for clients beyond loopback without TLS.")
    ] = False,
) -> None:
    """Run this host's node in the foreground. Ctrl-C moves its workspaces to the others."""
    with _require_cluster_extra():
        from keyvm.server.cluster.node import NodeAssembly
        from keyvm.server.daemon import serve

        serve(Home.from_environment(), allows_plain_http=allow_plain_http, kind=NodeAssembly)


@app.command()
def status(as_json: Json = False) -> None:
    """Show the nodes and what they hold. Fails if no node takes machines."""
    with _require_cluster_extra(as_json):
        from keyvm.server.cluster.status import read_status

        found = asyncio.run(read_status())
    if as_json:
        print_json(dataclasses.asdict(found))
    else:
        rows = (
            (one.name, one.state, one.address, one.hardware, one.workspaces, one.machines, one.memory_mib)
            for one in found.nodes
        )
        print_table(("NODE", "STATE", "ADDRESS", "HARDWARE", "WORKSPACES", "MACHINES", "MIB"), rows)
        print(f"Workspaces: {found.workspaces}, with {in_units(found.stored_bytes)} in the bucket")
        print(f"Waiting for room: {found.waiting}")
        print(f"Stopped, and not yet in the bucket: {found.not_durable}")
        print(f"Not resumed since their host failed: {found.lost}")
        for hardware, count in found.stranded.items():
            print(
                f"With no node for their memory: {count}. Add one, or run `keyvm cluster retire {hardware}`."
            )
    if not any(one.state == "open" for one in found.nodes):
        tell("No node takes machines.")
        raise typer.Exit(1)


@app.command()
def retire(hardware: str) -> None:
    """Let the workspaces of hardware that is gone run on any node. They may lose their memory."""
    with _require_cluster_extra():
        from keyvm.server.cluster.status import retire as free

        count = asyncio.run(free(hardware.strip().lower()))
    print(f"Workspaces that may now run on any node: {count}")
