"""The shell server's entries in a project's files, and finding the project that has them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.mcp.shell.clients.catalog import CLIENTS, Client
from keyvm.mcp.shell.clients.files import ConfigFile
from keyvm.mcp.shell.clients.hook import SERVER_NAME
from keyvm.mcp.shell.flags import Flags

SERVER_COMMAND = "shell-mcp"
PROJECT_FLAG = "--project"


@dataclass(frozen=True)
class Entry:
    """The server's entry in a client's file: the words before the subcommand, and those after it."""

    program: list[str]
    arguments: list[str]
    file: str
    env: dict[str, object]

    def flags(self) -> Flags:
        arguments = self.arguments[2:] if self.arguments[:1] == [PROJECT_FLAG] else self.arguments
        try:
            return Flags.from_arguments(arguments)
        except ValueError as error:
            raise KeyvmError(
                "validation_failed",
                f"The server's arguments in {self.file} cannot be read: {error}. No file was changed.",
                reason="invalid_config_file",
                hint="Correct them, or run `keyvm init` with --reset to replace them.",
            ) from None


def _entry(written: object, client: Client) -> Entry | None:
    if not isinstance(written, dict):
        return None
    command = written.get("command", "")
    arguments = written.get("args")
    given = [
        *(command if isinstance(command, list) else [command]),
        *(arguments if isinstance(arguments, list) else ()),
    ]
    if SERVER_COMMAND not in (words := list(map(str, given)))[1:]:
        return None
    at = words.index(SERVER_COMMAND, 1)
    env = written.get("env") or written.get("environment")
    return Entry(words[:at], words[at + 1 :], client.server_file, env if isinstance(env, dict) else {})


def own_entry(project: Path, client: Client) -> Entry | None:
    """Return the entry that `keyvm init` writes for this client."""
    return _entry(ConfigFile(project, client.server_file).value_at((client.servers_key, SERVER_NAME)), client)


def all_entries(project: Path) -> Iterator[tuple[str, Entry]]:
    """Yield every entry that starts the server, under any name, with its client's name."""
    for name, client in CLIENTS.items():
        try:
            servers = ConfigFile(project, client.server_file).value_at((client.servers_key,))
        except KeyvmError:
            # A client may read what keyvm cannot, so the file counts as starting the server.
            if _names_the_server(project / client.server_file):
                yield name, Entry([], [], client.server_file, {})
            continue
        for written in servers.values() if isinstance(servers, dict) else ():
            if entry := _entry(written, client):
                yield name, entry


def _names_the_server(file: Path) -> bool:
    try:
        return file.is_file() and SERVER_COMMAND.encode() in file.read_bytes()
    except OSError:
        return False


def project_around(folder: Path) -> Path | None:
    """Return the nearest folder that has an entry. The files in the home folder are the user's own."""
    home = Path.home().resolve()
    for one in (folder := folder.resolve(), *folder.parents):
        if home.is_relative_to(one):
            break
        if any(all_entries(one)):
            return one
    return None
