"""The one workspace of a shell server: finding or making it, and what is remembered between calls."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from keyvm.client import AsyncClient, AsyncWorkspace, KeyvmError
from keyvm.mcp.shell.differences import (
    describe_egress,
    guest_paths,
    placed_as_in,
    require_agreement,
    updated_mounts,
)
from keyvm.mcp.shell.flags import Wanted
from keyvm.mcp.shell.paths import PathMap
from keyvm.models.mounts import Mount
from keyvm.models.workspaces import WorkspaceView

DEFAULT_TEMPLATE = "minimal"
_PATIENCE_SECONDS = 180
_NAMED_FOLDERS = 10


class Attachment:
    """The workspace in use, with its paths and working directory. These are dropped if it is deleted."""

    def __init__(self, workspace: AsyncWorkspace, mounts: list[Mount]) -> None:
        self.workspace = workspace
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


class Sandbox:
    def __init__(self, client: AsyncClient, wanted: Wanted) -> None:
        self.wanted = wanted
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

    async def find(self) -> WorkspaceView | None:
        """Return the sandbox's workspace, or None if it has not been made or failed to start."""
        found = await self._client.list_workspaces(key=self.wanted.name)
        usable = (
            one for one in found.data if one.observed_state != "failed" and one.desired_state != "deleted"
        )
        return next(usable, None)

    async def attach(self, timeout: float | None = None) -> Attachment:
        """Open the sandbox if it is not open yet. Calls that race here join one operation in the daemon."""
        if not self._attachment:
            workspace = await self._open(timeout)
            self._attachment = self._attachment or Attachment(workspace, self.in_flag_order(workspace.view))
        return self._attachment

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
        image, caps = (model.image, model.caps) if model else (wanted.image, wanted.caps)
        workspace = await self._client.open(
            wanted.name,
            image=image,
            template=None if image else model.template.slug if model else DEFAULT_TEMPLATE,
            mounts=(updated_mounts(wanted, model.mounts) if model else wanted.mounts) or None,
            egress=egress,
            cpu_millis=caps.cpu_millis,
            memory_mib=caps.memory_mib,
            disk_gib=caps.disk_gib,
            timeout=timeout,
        )
        if existing and egress and workspace.view.egress != existing.egress:
            before = describe_egress(existing.egress)
            after = describe_egress(workspace.view.egress)
            self.notify(f"The server's flags changed the sandbox's network from {before} to {after}.")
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
                self._attachment = None
                self._deleted = attachment.workspace.view
            raise KeyvmError(
                "conflict",
                f"The sandbox {self.wanted.name!r} was deleted, with its jobs and all that was installed in "
                "it, so this call did not complete. The host's folders are kept.",
                reason="sandbox_deleted",
                hint="Call again, which makes a new sandbox.",
            ) from error
