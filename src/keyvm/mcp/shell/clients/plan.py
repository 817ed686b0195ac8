"""What `keyvm init` would write in a project."""

import hashlib
import os
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.mcp.shell.clients.catalog import CLIENTS, Client
from keyvm.mcp.shell.clients.edits import Edit, Put
from keyvm.mcp.shell.clients.excludes import exclude_untracked
from keyvm.mcp.shell.clients.files import Change, ConfigFile
from keyvm.mcp.shell.clients.hook import SERVER_NAME
from keyvm.mcp.shell.clients.merge import add_flags
from keyvm.mcp.shell.flags import Flags, Wanted, check_flags, format_mount, invalid_flag, parse_mount
from keyvm.mcp.shell.host_git import ask_git
from keyvm.models.mounts import Mount

_SERVER_COMMAND = "shell-mcp"
# Clients start servers with few of the user's variables.
_PASSED_ON = ("KEYVM_HOME", "KEYVM_CACHE")


@dataclass(frozen=True)
class _Entry:
    """The server's entry in a client's file: the words before the subcommand, and those after it."""

    program: list[str]
    arguments: list[str]
    file: str

    def flags(self) -> Flags:
        try:
            return Flags.from_arguments(self.arguments)
        except ValueError as error:
            raise KeyvmError(
                "validation_failed",
                f"The server's arguments in {self.file} cannot be read: {error}. No file was changed.",
                reason="invalid_config_file",
                hint="Correct them, or pass --reset to replace them.",
            ) from None


@dataclass(frozen=True)
class Plan:
    changes: list[Change]
    warnings: list[str]
    next_step: str


def plan_for(name: str, project: Path, given: Flags, command: str | None, *, reset: bool = False) -> Plan:
    """Plan a client's set-up without writing, so that every file is checked before any is changed."""
    if name not in CLIENTS:
        raise invalid_flag(f"There is no client {name!r}.", f"Use one of: {', '.join(CLIENTS)}.")
    client = CLIENTS[name]
    own = _read_entry(project, client)
    others = dict(_other_entries(project, name))
    # The clients of a project share its sandbox, so a new one starts from the flags of the others.
    earlier = None if reset else own.flags() if own else next(iter(others.values()), None)
    flags, wanted = _complete(add_flags(earlier or Flags(), given), project)
    program = _program(command, None if reset else own)

    edits: defaultdict[str, list[Edit]] = defaultdict(list)
    edits[client.server_file] += _server_edits(client, program, flags)
    edits[client.shell_file] += client.shell_off(program)
    own_files = list(edits)
    for other, its_flags in others.items():
        entry = _read_entry(project, CLIENTS[other])
        if entry and its_flags.sandbox == flags.sandbox:
            merged = flags if reset else _complete(add_flags(its_flags, given), project)[0]
            keys = (CLIENTS[other].servers_key, SERVER_NAME, "args")
            edits[entry.file].append(Put(keys, [*entry.program[1:], _SERVER_COMMAND, *merged.as_arguments()]))
    changes = [ConfigFile(project, file).change(some) for file, some in edits.items()]
    changes.append(exclude_untracked(project, own_files))
    warnings = [*_warnings(project, wanted.mounts), *_unmounted_repository(project, wanted.mounts)]
    if earlier and earlier.sandbox == flags.sandbox and _fixed_part(earlier) != _fixed_part(flags):
        warnings.append(
            f"If the sandbox exists already, these flags need a new one: run `keyvm ws rm {flags.sandbox}`."
        )
    return Plan([change for change in changes if change], warnings, client.next_step)


def _read_entry(project: Path, client: Client) -> _Entry | None:
    entry = ConfigFile(project, client.server_file).value_at((client.servers_key, SERVER_NAME))
    arguments = entry.get("args") if isinstance(entry, dict) else None
    if not isinstance(entry, dict) or not isinstance(arguments, list) or _SERVER_COMMAND not in arguments:
        return None
    words = [str(word) for word in (entry.get("command", ""), *arguments)]
    at = words.index(_SERVER_COMMAND, 1)
    return _Entry(words[:at], words[at + 1 :], client.server_file)


def _other_entries(project: Path, name: str) -> Iterator[tuple[str, Flags]]:
    for other, client in CLIENTS.items():
        # A broken file of a client that has no set-up here is none of keyvm's business.
        path = project / client.server_file
        is_set_up = other != name and path.is_file() and SERVER_NAME.encode() in path.read_bytes()
        if is_set_up and (entry := _read_entry(project, client)):
            yield other, entry.flags()


def _complete(flags: Flags, project: Path) -> tuple[Flags, Wanted]:
    """Fill in the defaults, and make paths absolute, since clients start servers in different folders."""
    # Projects in different places may have the same name.
    name = f"{project.name}-{hashlib.sha256(os.fsencode(project)).hexdigest()[:6]}"
    mounts = flags.mount or [format_mount(parse_mount(str(project)))]
    flags = replace(flags, sandbox=flags.sandbox or name, mount=mounts, auto_private=True)
    wanted = check_flags(flags)
    return replace(flags, image=wanted.image), wanted


def _fixed_part(flags: Flags) -> object:
    mounts = {format_mount(parse_mount(text)) for text in flags.mount}
    return mounts, flags.image, flags.allow_config_writes, flags.cpus, flags.memory, flags.disk


def _program(command: str | None, earlier: _Entry | None) -> list[str]:
    if command:
        return [command]
    # Without -P, Python would import modules from the project, where the sandbox can write.
    this_installation = [sys.executable, "-P", "-m", "keyvm"]
    was_chosen = earlier and earlier.program[0] and earlier.program[1:] != this_installation[1:]
    return earlier.program if earlier and was_chosen else this_installation


def _server_edits(client: Client, program: list[str], flags: Flags) -> list[Edit]:
    entry = (client.servers_key, SERVER_NAME)
    launch = {"command": program[0], "args": [*program[1:], _SERVER_COMMAND, *flags.as_arguments()]}
    return [
        *(Put((*entry, key), value) for key, value in (launch | client.server_settings).items()),
        *(
            Put((*entry, "env", name), os.path.abspath(os.path.expanduser(os.environ[name])))
            for name in _PASSED_ON
            if os.environ.get(name)
        ),
    ]


def _warnings(project: Path, mounts: list[Mount]) -> Iterator[str]:
    for mount in mounts:
        if mount.read_only:
            continue
        root = Path(mount.host_path)
        if root in project.parents:
            yield (
                f"Configuration is protected only at the top of a mount, so through {root} the sandbox can "
                "change this project's. Mount the project itself, and other folders beside it."
            )
        covered = [root / name for name in (*mount.hide, *mount.private)]
        for code in dict.fromkeys((Path(sys.prefix), Path(__file__).parents[3])):
            if code.is_relative_to(root) and not any(code.is_relative_to(one) for one in covered):
                yield (
                    f"keyvm runs from {code}, which the sandbox can change. Install it elsewhere, "
                    "or pass --private for that folder."
                )


def _unmounted_repository(project: Path, mounts: list[Mount]) -> Iterator[str]:
    """The repository of a linked worktree, a submodule or a subfolder lies outside the project's folder."""
    roots = [Path(mount.host_path).resolve() for mount in mounts]

    def is_mounted(path: Path) -> bool:
        return any(path.resolve().is_relative_to(root) for root in roots)

    if not is_mounted(project) or not (answer := ask_git(project, "rev-parse", "--git-common-dir")):
        return
    repository = (project / answer.removesuffix("\n")).resolve()
    if is_mounted(repository):
        return
    owner = next((one.parent for one in (repository, *repository.parents) if one.name == ".git"), repository)
    is_above = owner in project.resolve().parents
    yield (
        f"git will not work in the sandbox, because the repository is in {owner}, which is not mounted. "
        + (
            f"Run git on the host, or set up {owner} instead."
            if is_above
            else f"To share it, run this again with --mount {shlex.quote(str(owner))}."
        )
    )
