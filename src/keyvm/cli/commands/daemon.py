"""Commands about the daemon of KEYVM_HOME. An API URL in the environment does not redirect them."""

import shlex
from typing import TYPE_CHECKING

from keyvm.cli.output import Json, errors_reported, print_json
from keyvm.common.errors import KeyvmError

if TYPE_CHECKING:
    from keyvm.client import Client
    from keyvm.client.local_daemon import LocalDaemon


def _find() -> tuple["LocalDaemon", "Client | None"]:
    """Find the local daemon. The client is bound to its address, so that it will not start another."""
    import anyio

    from keyvm.client import Client, ClientConfig
    from keyvm.client.local_daemon import LocalDaemon

    local = LocalDaemon({})
    address = anyio.run(local.find)
    return local, Client(ClientConfig(address.url, local.read_key())) if address else None


def status(as_json: Json = False) -> None:
    """Say whether the local daemon runs, and where. This does not start it."""
    with errors_reported(as_json):
        local, client = _find()
        fields: dict[str, object] = {"running": False, "pid": None, "url": None, "runtime": None}
        if client:
            with client:
                fields = {"running": True} | client.daemon_status().model_dump(mode="json")
    fields["home"] = str(local.home.root)
    if as_json:
        print_json(fields)
        return
    print("The daemon is running." if fields.pop("running") else "The daemon is not running.")
    for name, value in fields.items():
        if value is not None:
            print(f"  {name.replace('_', ' '):<20}{value}")


def stop() -> None:
    """Suspend every workspace and stop the local daemon."""
    import anyio

    from keyvm.client.local_daemon import LocalDaemon

    if (local := LocalDaemon({})).stop_earlier_release():
        anyio.run(local.wait_until_gone)
        print("The daemon of an earlier keyvm has stopped.")
        return
    _, client = _find()
    if not client:
        print("The daemon is not running.")
        return
    with errors_reported(False), client:
        try:
            notices = client.stop_daemon()
        except KeyvmError as error:
            if error.reason == "workspaces_not_saved":
                anyio.run(local.wait_until_gone)
            raise
    anyio.run(local.wait_until_gone)
    print("The daemon has stopped. Its workspaces are suspended.", *notices, sep="\n")


def stop_even_if_dead() -> None:
    """Stop the daemon, after starting one if need be, since a killed daemon's machines go on running."""
    import anyio

    from keyvm.client.local_daemon import LocalDaemon

    if not (local := LocalDaemon({})).is_alive():
        anyio.run(local.find_or_start)
    stop()


def env() -> None:
    """Start the local daemon if needed, and print its URL and key as `export` lines."""
    import anyio

    from keyvm.client.environment import PREFIXES
    from keyvm.client.local_daemon import LocalDaemon

    local = LocalDaemon({})
    address = anyio.run(local.find_or_start)
    for prefix in PREFIXES:
        print(f"export {prefix}API_URL={shlex.quote(address.url)}")
        print(f"export {prefix}API_KEY={shlex.quote(local.read_key())}")
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL"):
        print(f"export {name}={shlex.quote(address.url)}")
    # Some versions of E2B's SDK take only a key of this form.
    print(f"export E2B_API_KEY=e2b_{local.read_key().encode().hex()}")
