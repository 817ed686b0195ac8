"""Installing the browser, the desktop or the kernel in a workspace that was made before they were built.

The host downloads the packages and the guest's own apt installs them. So the workspace needs no network, and
what it has installed itself is taken into account.
"""

import asyncio
import contextlib
import shlex
import tarfile
import tempfile
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.models.commands import ExecRequest, StreamName
from keyvm.protocol.link import LinkDownError
from keyvm.resources.templates import builtin
from keyvm.resources.templates.catalog import Catalog
from keyvm.resources.templates.services import argv_of
from keyvm.runtimes.images.progress import Report, kept_alive
from keyvm.workspaces import refusals
from keyvm.workspaces.calls import layers
from keyvm.workspaces.calls.access import Access
from keyvm.workspaces.calls.commands import Commands
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.tasks import Supervisor, log_failure

_HOLD_SECONDS = 2
_INSTALL_SECONDS = 3600
_MAX_OUTPUT_BYTES = 4 << 20
_UNAVAILABLE = {
    "browser": "browser_unavailable",
    "desktop": "computer_use_unavailable",
    "kernel": "kernel_unavailable",
}


@dataclass
class _Installation:
    helper: str
    # This is the guest's own account of what it lacks.
    refusal: KeyvmError
    ended: asyncio.Event
    step: str = "starting"
    failure: KeyvmError | None = None


class Installer:
    def __init__(
        self, catalog: Catalog, access: Access, commands: Commands, supervisor: Supervisor, downloads: Path
    ) -> None:
        self._catalog = catalog
        self._access = access
        self._commands = commands
        self._supervisor = supervisor
        self._downloads = downloads
        self._installations: dict[str, _Installation] = {}

    @contextlib.asynccontextmanager
    async def providing(self, workspace: WorkspaceController, helper: str) -> AsyncIterator[None]:
        """Wrap a call to a helper. Until its packages are installed, refuse the call as one to send again."""
        await self._require_ended(workspace)
        try:
            yield
        except KeyvmError as error:
            lacks_packages = error.reason == _UNAVAILABLE[helper] and "the workspace lacks" in error.message
            if not lacks_packages or not self._is_entitled(workspace):
                raise
            if workspace.id not in self._installations:
                installation = self._installations[workspace.id] = _Installation(
                    helper, error, asyncio.Event()
                )
                self._supervisor.start("installation", lambda: self._install(workspace, installation))
            raise _busy(self._installations[workspace.id]) from None

    def _is_entitled(self, workspace: WorkspaceController) -> bool:
        """Tell whether the workspace is of the default template, or of a version that was saved from one."""
        version = self._catalog.version_of(workspace.record)
        default = builtin.ALIASES["default"]
        has_its_languages = {one.key for one in builtin.languages_of(default)} <= set(version.languages or ())
        return workspace.can("layers") and (has_its_languages if version.record else version.slug == default)

    async def _require_ended(self, workspace: WorkspaceController) -> None:
        if installation := self._installations.get(workspace.id):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(installation.ended.wait(), _HOLD_SECONDS)
            if not installation.ended.is_set():
                raise _busy(installation)
            self._installations.pop(workspace.id, None)
            if installation.failure:
                raise installation.failure

    async def _install(self, workspace: WorkspaceController, installation: _Installation) -> None:
        try:
            async with kept_alive(lambda step: setattr(installation, "step", step)) as report:
                # The workspace must not park while the host downloads.
                with workspace.activity.calls.add(None):
                    await self._install_packages(workspace, installation, report)
        except LinkDownError:
            installation.failure = refusals.not_running()
        except Exception as error:
            log_failure("an installation", error)
            installation.failure = refusals.explain(error)
        installation.ended.set()
        if not installation.failure:
            self._installations.pop(workspace.id, None)
            await self._build_whole_template(workspace)

    async def _build_whole_template(self, workspace: WorkspaceController) -> None:
        """Spare later workspaces the installation."""
        try:
            await workspace.runtime.images.template(
                builtin.SOFTWARE[builtin.ALIASES["default"]], lambda _: None
            )
        except (KeyvmError, OSError) as error:
            log_failure("the build of the default template", error)

    async def _run(self, workspace: WorkspaceController, script: str, report: Report) -> tuple[bool, str]:
        from keyvm.runtimes.images.debian import bundle

        output = bytearray()

        def on_output(_: StreamName, data: bytes) -> None:
            output.extend(data)
            del output[:-_MAX_OUTPUT_BYTES]
            if step := bundle.progress_in(data.decode(errors="replace")):
                report(step)

        request = ExecRequest(
            session_id=uuid.uuid4().hex,
            argv=argv_of(script),
            user="0",
            cwd="/",
            timeout_ms=_INSTALL_SECONDS * 1000,
        )
        session = await self._commands.run_to_end(workspace, request, on_output)
        return session.exit_code == 0, output.decode(errors="replace")

    async def _install_packages(
        self, workspace: WorkspaceController, installation: _Installation, report: Report
    ) -> None:
        from keyvm.runtimes.images.debian import bundle
        from keyvm.runtimes.images.debian.mirror import open_mirror

        helper = installation.helper
        _, listing = await self._run(workspace, shlex.join(bundle.LIST_INSTALLED), report)
        installed = bundle.parse_installed(listing)
        # If all are installed, somebody has deleted their files.
        if not (names := [name for name in builtin.PACKAGES_OF_HELPER[helper] if name not in installed]):
            raise installation.refusal
        async with open_mirror(self._downloads, report) as mirror:
            index, _ = await mirror.read_index()
            files = await mirror.fetch(bundle.lacking(index, names, installed))
        folder = f"/var/cache/keyvm-packages/{uuid.uuid4().hex}"
        report("copying packages into the workspace")
        with tempfile.TemporaryDirectory(dir=self._downloads) as scratch:
            archive = Path(scratch, "bundle.tar")

            def pack() -> None:
                bundle.write_bundle(files, Path(scratch, "bundle"))
                with tarfile.open(archive, "w") as packed:
                    packed.add(Path(scratch, "bundle"), ".")

            await asyncio.to_thread(pack)
            async with self._access.agent(workspace) as agent:
                await layers.apply(agent, layers.chunks_of(archive), {"root": folder, "owner": "0"})
        # A cold boot may have cut an earlier installation short.
        script = f"""trap 'rm -rf {folder}' EXIT; exec 2>&1
            DEBIAN_FRONTEND=noninteractive dpkg --configure --pending || :
            sh {folder}/{bundle.SCRIPT} install --fix-broken {shlex.join(names)}"""
        succeeded, output = await self._run(workspace, script, report)
        if not succeeded:
            said = " ".join(
                line for line in output.splitlines() if not line.startswith(("pmstatus", "dlstatus"))
            )
            raise KeyvmError(
                "conflict",
                f"The {helper} could not be installed in this workspace: {said[-500:]}",
                reason=_UNAVAILABLE[helper],
                hint=f"Mend that and call again, or run `sudo apt-get install {' '.join(names)}`.",
            )


def _busy(installation: _Installation) -> KeyvmError:
    return KeyvmError(
        "workspace_busy",
        f"The {installation.helper} is still being installed ({installation.step}), so nothing was done.",
        reason="installing",
        hint="That goes on in the background. Send the call again.",
        retryable=True,
        details={"retry_after_seconds": 0, "progress": installation.step},
    )
