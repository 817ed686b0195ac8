"""What `keyvm init` would write in a project."""

import os
import shlex
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from keyvm.mcp.shell.clients.catalog import CLIENTS, Client
from keyvm.mcp.shell.clients.edits import Edit, Put
from keyvm.mcp.shell.clients.entries import PROJECT_FLAG, SERVER_COMMAND, Entry, all_entries, own_entry
from keyvm.mcp.shell.clients.excludes import exclude_untracked
from keyvm.mcp.shell.clients.files import Change, ConfigFile
from keyvm.mcp.shell.clients.hook import SERVER_NAME
from keyvm.mcp.shell.clients.split import with_flags
from keyvm.mcp.shell.consent import Settings, absolute
from keyvm.mcp.shell.flags import Flags, invalid_flag
from keyvm.mcp.shell.host_git import ask_git
from keyvm.mcp.shell.personal import KEPT_VARIABLES, Personal
from keyvm.models.mounts import Mount

# Without -P, Python would import modules from the project, where the sandbox can write.
_THIS_INSTALLATION = [sys.executable, "-P", "-m", "keyvm"]


@dataclass(frozen=True)
class Plan:
    changes: list[Change]
    warnings: list[str]
    next_step: str


def plan_for(name: str, project: Path, given: Flags, command: str | None, *, reset: bool = False) -> Plan:
    """Plan a client's set-up without writing, so that every file is checked before any is changed."""
    if name not in CLIENTS:
        raise invalid_flag(f"There is no client {name!r}.", f"Use one of: {', '.join(CLIENTS)}.")
    project = project.resolve()
    if Path.home().resolve().is_relative_to(project):
        raise invalid_flag(f"{project} holds all of your files and keys.", "Run this in a project's folder.")
    client = CLIENTS[name]
    # The clients of a project share its sandbox, so they all get the same flags.
    others = {other for other, _ in all_entries(project)} - {name}
    found = {one: own_entry(project, CLIENTS[one]) for one in (name, *sorted(others))}
    entries = {one: entry for one, entry in found.items() if entry}
    earlier = None if reset else next(iter(entries.values()), None)
    personal = Personal() if reset else Personal.read(project)
    shared, own = with_flags(earlier.flags() if earlier else None, personal.flags, given, project)
    settings = Settings(own, absolute(shared, project), project, name)
    wanted = settings.wanted()
    program = _program(command, earlier, project)

    edits: defaultdict[str, list[Edit]] = defaultdict(list)
    launch = _launch(client, program, shared) | client.server_settings
    edits[client.server_file] += [
        Put((client.servers_key, SERVER_NAME, key), value) for key, value in launch.items()
    ]
    edits[client.shell_file] += client.shell_off(program)
    own_files = list(edits)
    for other, entry in entries.items():
        keys = (CLIENTS[other].servers_key, SERVER_NAME)
        if other != name:
            launch = _launch(CLIENTS[other], entry.program, shared)
            edits[entry.file] += [Put((*keys, key), value) for key, value in launch.items()]
        if CLIENTS[other].has_args and entry.env.keys() & _variables(own).keys():
            left = {key: value for key, value in entry.env.items() if key not in _variables(own)}
            edits[entry.file].append(Put((*keys, "env"), left))
    changes = [ConfigFile(project, file).change(some) for file, some in edits.items()]
    changes.append(Personal(own, personal.env | _variables(own)).change(project))
    warnings = [*_warnings(project, wanted.mounts), *_unmounted_repository(project, wanted.mounts)]
    warnings += filter(None, [settings.describe(settings.withheld(None))])
    if os.path.isabs(program[0]):
        changes.append(exclude_untracked(project, own_files))
        warnings.append(
            f"These files start keyvm as {program[0]}, so they work only on this computer. To share them, "
            "put keyvm on your PATH and run this again."
        )
    return Plan([change for change in changes if change], warnings, client.next_step)


def _variables(own: Flags) -> dict[str, str]:
    names = [*KEPT_VARIABLES, *["SSH_AUTH_SOCK"] * own.ssh_agent]
    return {
        name: os.path.abspath(os.path.expanduser(os.environ[name])) for name in names if os.environ.get(name)
    }


def _launch(client: Client, program: list[str], flags: Flags) -> dict[str, object]:
    return client.launch([*program, SERVER_COMMAND, PROJECT_FLAG, client.project, *flags.as_arguments()])


def _program(command: str | None, earlier: Entry | None, project: Path) -> list[str]:
    if command:
        return [command]
    if earlier and earlier.program[0] and earlier.program[1:] != _THIS_INSTALLATION[1:]:
        return earlier.program
    # A client does not inherit a virtual environment that is active here, and must not run the project's.
    passing = [project, *map(Path, filter(None, [os.environ.get("VIRTUAL_ENV")]))]
    found = shutil.which("keyvm")
    is_on_path = found and not any(Path(found).absolute().is_relative_to(folder) for folder in passing)
    return ["keyvm"] if is_on_path else _THIS_INSTALLATION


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
    """The repository of a subfolder, or one that does not know its worktree, is not mounted by itself."""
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
