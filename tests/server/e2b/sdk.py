"""Pointing E2B's SDKs at a daemon, and never at E2B."""

from client.support import keyvm


def variables(daemon):
    lines = keyvm(daemon, "env").stdout.decode().splitlines()
    printed = dict(line.removeprefix("export ").split("=", 1) for line in lines)
    ours = {name: value for name, value in printed.items() if name.startswith("E2B_")}
    assert ours["E2B_API_URL"] == ours["E2B_SANDBOX_URL"] == daemon.url
    return ours | {"E2B_DOMAIN": "localhost", "NO_PROXY": "*", "no_proxy": "*"}
