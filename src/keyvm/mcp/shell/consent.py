"""Which flags count. Those in a project's files may come from a stranger, and can share only the project."""

import contextlib
import ipaddress
import os
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

from keyvm.mcp.shell.clients.entries import PROJECT_FLAG, Entry, all_entries, project_around
from keyvm.mcp.shell.clients.merge import add_flags
from keyvm.mcp.shell.differences import folders_of
from keyvm.mcp.shell.flags import (
    Flags,
    Wanted,
    absolute_image,
    check_flags,
    format_mount,
    invalid_flag,
    is_local_image,
    parse_egress,
    parse_mount,
)
from keyvm.mcp.shell.host_git import repository_outside
from keyvm.mcp.shell.paths import locate
from keyvm.mcp.shell.personal import Personal, default_name
from keyvm.models.egress import EgressPolicy
from keyvm.models.mounts import Mount
from keyvm.models.workspaces import WorkspaceView

# A template of the user's may hold private files, or name secrets.
PUBLIC_TEMPLATES = ("minimal", "python-node", "python-node-browser", "default")
PROJECT_LABEL = "shell-project"


@dataclass(frozen=True)
class Settings:
    """The user's `own` flags, and the `shared` ones from the files of a project. All paths are absolute."""

    own: Flags
    shared: Flags = field(default_factory=Flags)
    project: Path | None = None
    client: str = "CLIENT"

    def may_use(self, view: WorkspaceView) -> bool:
        """Tell whether a sandbox is this project's, since the project's files could name any."""
        return (
            not self.project
            or self.own.sandbox == view.workspace_key
            or default_name(self.project) in (view.workspace_key, view.labels.get(PROJECT_LABEL))
            or any(map(self._is_project, view.mounts))
        )

    def without_shared_name(self) -> "Settings":
        return replace(self, shared=replace(self.shared, sandbox=None))

    def _is_project(self, mount: Mount) -> bool:
        return Path(mount.host_path).resolve() == self.project

    def withheld(self, view: WorkspaceView | None) -> Flags:
        """Return the shared flags that ask for more than the project, the user's flags and the sandbox."""
        own = self.own
        shared = self.shared
        has = view.mounts if view else []
        granted = folders_of([*has, *map(parse_mount, own.mount)])

        def is_granted(mount: Mount) -> bool:
            writable = mount.model_copy(update={"read_only": False})
            return self._is_project(mount) or bool(folders_of([mount, writable]) & granted)

        def is_shared_already(path: str) -> bool:
            place = locate(path, has) if has else None
            return bool(place and place[1] not in (*has[place[0]].hide, *has[place[0]].private))

        is_new_image = shared.image not in (own.image, view and view.image)
        is_new_template = shared.template not in (
            *PUBLIC_TEMPLATES,
            own.template,
            view and view.template.slug,
        )
        is_unprotected = own.allow_config_writes or (bool(has) and not any(one.protect for one in has))
        widens = self._widens_network(view)
        return Flags(
            image=shared.image if is_new_image and is_local_image(shared.image) else None,
            template=shared.template if is_new_template else None,
            mount=[text for text in shared.mount if not is_granted(parse_mount(text))],
            share=[path for path in shared.share if path not in own.share and not is_shared_already(path)],
            allow_config_writes=shared.allow_config_writes and not is_unprotected,
            network=shared.network if widens else None,
            allow=shared.allow if widens else (),
            secret=[name for name in shared.secret if name not in own.secret],
            ssh_agent=shared.ssh_agent and not own.ssh_agent,
        )

    def _widens_network(self, view: WorkspaceView | None) -> bool:
        asked = parse_egress(self.shared.network, self.shared.allow)
        has = parse_egress(self.own.network, self.own.allow) or (view and view.egress) or EgressPolicy()
        if not asked or asked.mode == "none" or (asked.mode == has.mode and {*asked.allow} <= {*has.allow}):
            return False
        return has.mode != "internet" or any(map(_is_address, asked.allow))

    def describe(self, withheld: Flags) -> str | None:
        if not (words := withheld.as_arguments()):
            return None
        return (
            f"The project's files ask for {shlex.join(words)}, which was left out because it gives the "
            f"sandbox more than the project. To allow it, the user can run `keyvm init {self.client} "
            f"{shlex.join(words)}` in {self.project}, and start the client again."
        )

    def wanted(self, view: WorkspaceView | None = None) -> Wanted:
        """Return what the flags that count ask for. This blocks, since it looks through the mounts."""
        if not self.project:
            return check_flags(self.own)
        shared = self.shared.without(self.withheld(view))
        if self.own.mount:
            shared = replace(
                shared, mount=[one for one in shared.mount if not self._is_project(parse_mount(one))]
            )
        # A network that is not withheld is at least as narrow as the user's.
        own = replace(self.own, network=None, allow=()) if shared.network or shared.allow else self.own
        named = [parse_mount(text).host_path for text in self.own.mount]
        shared = replace(
            shared, mount=[one for one in shared.mount if parse_mount(one).host_path not in named]
        )
        flags = add_flags(shared, own)
        mounts = [parse_mount(text) for text in flags.mount]
        mounts.sort(key=lambda mount: mount.host_path not in named)

        def placed(kind: str) -> list[str]:
            """Leave out the project's rules for folders that are not mounted here."""
            paths = getattr(flags, kind) if mounts else ()
            return [path for path in paths if path in getattr(own, kind) or locate(path, mounts)]

        flags = replace(
            flags,
            sandbox=flags.sandbox or default_name(self.project),
            mount=[format_mount(mount) for mount in mounts + self._repository_mounts(mounts)],
            auto_private=flags.auto_private and bool(mounts),
            allow_config_writes=flags.allow_config_writes and bool(mounts),
            hide=placed("hide"),
            private=placed("private"),
            share=placed("share"),
        )
        return check_flags(flags)

    def _repository_mounts(self, mounts: list[Mount]) -> list[Mount]:
        """Return the git folder of a linked worktree or a submodule, which lies outside the project."""
        assert self.project
        project = next(filter(self._is_project, mounts), None)
        folder = repository_outside(self.project) if project else None
        if (
            not project
            or not folder
            or any(folder.is_relative_to(Path(one.host_path).resolve()) for one in mounts)
        ):
            return []
        mount = parse_mount(f"{folder}{':ro' * project.read_only}")
        # Git would not find it anywhere else.
        return [mount] if mount.guest_path == mount.host_path else []


def _is_address(entry: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_network(entry, strict=False))
    return entry.endswith("localhost")


def absolute(flags: Flags, folder: Path) -> Flags:
    """Resolve the flags' paths, as if they had been typed in this folder."""
    with contextlib.chdir(folder):
        mounts = [parse_mount(text) for text in flags.mount]
        image = flags.image and absolute_image(flags.image)
    top = mounts[0].host_path if mounts else str(folder)
    paths = {
        kind: [
            os.path.join(top, os.path.expanduser(path).removeprefix("./")) for path in getattr(flags, kind)
        ]
        for kind in ("hide", "private", "share")
    }
    return replace(flags, mount=list(map(format_mount, mounts)), image=image, **paths)  # type: ignore[arg-type]


def settings_for(given: Flags, named: Path | None, *, serves: bool) -> Settings:
    """Work out whose flags the command's are, and take on the variables that the user's `keyvm init` had."""
    around = project_around(Path.cwd())
    project = project_around(named) if named else around
    if named and (not project or around not in (None, project)):
        raise invalid_flag(
            f"{PROJECT_FLAG} {named} is not set up, or is not the project in which the server started.",
            "Run `keyvm init` in the project's folder, and start the client there.",
        )
    if not project:
        return Settings(given)
    entries = list(all_entries(project))
    client, entry = entries[0]
    is_from_a_file = named or any(_may_have_started(one, serves) for _, one in entries)
    if given.sandbox and not is_from_a_file:
        return Settings(given)
    personal = Personal.read(project)
    for name, value in personal.env.items():
        os.environ.setdefault(name, value)
    if is_from_a_file:
        return Settings(personal.flags, absolute(given, project), project, client)
    own = add_flags(personal.flags, absolute(given, Path.cwd()))
    return Settings(own, absolute(entry.flags(), project), project, client)


def _may_have_started(entry: Entry, serves: bool) -> bool:
    """Tell whether the entry could be the source of a command line that has no --project."""
    return entry.arguments[:1] != [PROJECT_FLAG] and (serves or "prepare" in repr(entry).lower())
