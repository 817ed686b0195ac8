"""The one workspace of a shell server: finding or making it, and what is remembered between calls."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import anyio

from keyvm.client import AsyncClient, AsyncWorkspace, KeyvmError
from keyvm.mcp.shell import git_settings
from keyvm.mcp.shell.consent import PROJECT_LABEL, Settings
from keyvm.mcp.shell.differences import changes, guest_paths, placed_as_in, require_agreement, updated_mounts
from keyvm.mcp.shell.flags import Flags, Wanted
from keyvm.mcp.shell.forwards import Forwards
from keyvm.mcp.shell.paths import PathMap
from keyvm.mcp.shell.personal import default_name
from keyvm.mcp.shell.ssh_agent import SshAgent
from keyvm.models.mounts import Mount
from keyvm.models.ports import SSH_AGENT_PATH
from keyvm.models.workspaces import SANDBOX_LABEL, WorkspaceView

DEFAULT_TEMPLATE = "python-node"
# This lists the secrets that flags have bound, so that they go again with their flags.
_SECRETS_LABEL = "shell-secrets"
_PATIENCE_SECONDS = 180
_NAMED_FOLDERS = 10


class Attachment:
    """The workspace in use, with its paths and working directory. These are dropped if it is deleted."""

    def __init__(self, workspace: AsyncWorkspace, mounts: list[Mount]) -> None:
        self.workspace = workspace
        self.forwards = Forwards(workspace)
        self.ssh_agent = SshAgent(workspace)
        self.paths = PathMap(mounts)
        first_mount = [mount.guest_path for mount in mounts[:1]]
        self._starts = list(dict.fromkeys([*first_mount, workspace.view.default_cwd or "/", "/"]))
        self.directory = self._starts[0]

    @property
    def uses_login_shell(self) -> bool:
        """False for an OCI image, whose PATH the login profile would replace."""
        return self.workspace.view.image is None

    def fall_back_from(self, unusable: str) -> None:
        later = self._starts[self._starts.index(unusable) + 1 :] if unusable in self._starts else self._starts
        self.directory = next(iter(later), "/")

    def close(self) -> None:
        self.forwards.close()
        self.ssh_agent.close()


class Sandbox:
    def __init__(self, client: AsyncClient, settings: Settings, wanted: Wanted) -> None:
        """`wanted` is what the settings ask of a sandbox that does not exist yet."""
        self.wanted = wanted
        self._settings = settings
        self._withheld = settings.withheld(None)
        self._opening = anyio.Lock()
        self._client = client
        self._attachment: Attachment | None = None
        self._deleted: WorkspaceView | None = None
        self._notices: dict[str, None] = {}

    def notify(self, notice: str | None) -> None:
        """Queue a notice, which the agent gets with the next result."""
        if notice:
            self._notices[notice] = None

    def take_notices(self) -> list[str]:
        notices = list(self._notices)
        self._notices = {}
        return notices

    def close(self) -> None:
        if self._attachment:
            self._attachment.close()

    async def _look_up(self) -> WorkspaceView | None:
        found = await self._client.list_workspaces(key=self.wanted.name)
        usable = (
            one for one in found.data if one.observed_state != "failed" and one.desired_state != "deleted"
        )
        return next(usable, None)

    async def find(self) -> WorkspaceView | None:
        """Return the sandbox's workspace, or None if it has not been made or failed to start.

        This also settles `wanted`, since a project's files may ask for whatever its sandbox has already.
        """
        view = await self._look_up()
        settings = self._settings
        if view and not settings.may_use(view):
            self.notify(settings.describe(Flags(sandbox=view.workspace_key)))
            self._settings = settings = settings.without_shared_name()
            self.wanted = await anyio.to_thread.run_sync(settings.wanted)
            view = await self._look_up()
        if (withheld := settings.withheld(view or self._deleted)) != self._withheld:
            self.wanted = await anyio.to_thread.run_sync(settings.wanted, view or self._deleted)
            self._withheld = withheld
        return view

    @property
    def withheld(self) -> str | None:
        return self._settings.describe(self._withheld)

    async def attach(self, timeout: float | None = None) -> Attachment:
        """Open the sandbox if it is not open yet. Calls that race here join one operation in the daemon."""
        if not self._attachment:
            workspace = await self._open(timeout)
            async with self._opening:
                if not self._attachment:
                    await self._set_up(workspace)
                    self._attachment = Attachment(workspace, self.in_flag_order(workspace.view))
        return self._attachment

    def variables(self, attached: Attachment) -> dict[str, str]:
        """Return what a command needs to reach the host's SSH agent, which is put on offer for it."""
        if not self.wanted.ssh_agent:
            return {}
        if obstacle := attached.ssh_agent.offer():
            self.notify(obstacle)
        return {} if obstacle else {"SSH_AUTH_SOCK": SSH_AGENT_PATH}

    async def _set_up(self, workspace: AsyncWorkspace) -> None:
        wanted = self.wanted
        view = workspace.view
        earlier = view.labels.get(_SECRETS_LABEL, "").split()
        # The name alone attaches to a sandbox as it is.
        names = list(wanted.secrets) if wanted.secrets or wanted.mounts else earlier
        if wanted.secrets or names != earlier:
            others = [name for name in (await workspace.secrets()).names if name not in earlier]
            await workspace.set_secrets(list(dict.fromkeys([*others, *names])))
        labels = {name: value for name, value in view.labels.items() if name != _SECRETS_LABEL}
        if names:
            labels[_SECRETS_LABEL] = " ".join(names)
        if project := self._settings.project:
            labels[PROJECT_LABEL] = default_name(project)
        if labels != view.labels:
            await workspace.set_labels(labels)
        secrets = [one for one in await self._client.secrets.list() if one.name in names] if names else []
        folder = next((mount.host_path for mount in self.in_flag_order(view)), None)
        read = partial(git_settings.read_from_host, folder, secrets, with_known_hosts=wanted.ssh_agent)
        for notice in await git_settings.install(workspace, await anyio.to_thread.run_sync(read)):
            self.notify(notice)

    def in_flag_order(self, view: WorkspaceView) -> list[Mount]:
        """Return the mounts with the one that the flags name first in front, since commands start there."""
        first = next((mount.guest_path for mount in placed_as_in(self.wanted, view).mounts), None)
        return sorted(view.mounts, key=lambda mount: mount.guest_path != first)

    async def _open(self, timeout: float | None) -> AsyncWorkspace:
        existing = await self.find()
        # A sandbox that is made again must not lose the limits that the flags left unsaid.
        model = existing or self._deleted
        wanted = placed_as_in(self.wanted, model) if model else self.wanted
        if existing:
            require_agreement(wanted, existing)
        egress = wanted.egress or (model.egress if model and not existing else None)
        image = model.image if model else wanted.image
        template = model.template.slug if model else wanted.template or DEFAULT_TEMPLATE
        caps = model.caps if model and not existing else wanted.caps
        mounts = updated_mounts(wanted, model.mounts) if model else wanted.mounts
        labels = None
        if wanted.mounts or (mounts and not existing):
            labels = (existing.labels if existing else {}) | {SANDBOX_LABEL: "true"}
        workspace = await self._client.open(
            wanted.name,
            image=image,
            template=None if image or existing else template,
            mounts=mounts or None,
            replace_mounts=bool(existing and mounts),
            egress=egress,
            labels=labels,
            cpu_millis=wanted.caps.cpu_millis or caps.cpu_millis,
            memory_mib=wanted.caps.memory_mib or caps.memory_mib,
            disk_gib=wanted.caps.disk_gib or caps.disk_gib,
            timeout=timeout,
        )
        self.notify(self.withheld)
        if existing:
            await self._finish_changes(wanted, existing, workspace, timeout)
        for asked, mount in zip(self.wanted.mounts, wanted.mounts, strict=True):
            if asked != mount:
                self.notify(
                    f"This sandbox was made with {mount.host_path} at {mount.guest_path}, so that path is "
                    "translated in commands and output. A new sandbox would have it at its own path."
                )
        had = guest_paths((existing or workspace.view).mounts, "private")
        if added := [path for path in guest_paths(workspace.view.mounts, "private") if path not in had]:
            self.notify(
                f"The sandbox now has its own {', '.join(added[:_NAMED_FOLDERS])}, apart from the host's. "
                "Install or build again what you need there."
            )
        return workspace

    async def _finish_changes(
        self, wanted: Wanted, before: WorkspaceView, workspace: AsyncWorkspace, timeout: float | None
    ) -> None:
        view = workspace.view
        if changed := list(changes(wanted, before)):
            self.notify(f"The server's flags changed the sandbox's {', and its '.join(changed)}.")
        if view.caps != before.caps and view.upgrade_available:
            # The runtime cannot give a running machine this size.
            await workspace.upgrade(timeout=timeout)
        kept = set(guest_paths(view.mounts, "hide")) - set(guest_paths(wanted.mounts, "hide"))
        if wanted.mounts and kept:
            self.notify(f"Earlier flags have hidden {', '.join(sorted(kept))}. Only --share uncovers a path.")

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[Attachment]:
        try:
            attachment = await self.attach(_PATIENCE_SECONDS)
        except KeyvmError as error:
            if error.code != "timeout":
                raise
            doing = error.details.get("last_reason") or "starting"
            raise KeyvmError(
                "timeout",
                f"The sandbox is still being prepared ({doing}), so nothing was run.",
                reason="sandbox_not_ready",
                hint="That goes on in the background. Call again.",
            ) from error
        try:
            yield attachment
        except KeyvmError as error:
            if error.reason not in ("workspace_deleted", "workspace_not_found"):
                raise
            if self._attachment is attachment:
                attachment.close()
                self._attachment = None
                self._deleted = attachment.workspace.view
            raise KeyvmError(
                "conflict",
                f"The sandbox {self.wanted.name!r} was deleted, with its jobs and all that was installed in "
                "it, so this call did not complete. The host's folders are kept.",
                reason="sandbox_deleted",
                hint="Call again, which makes a new sandbox.",
            ) from error
