"""`--prepare` and `--check`: what a user runs in a terminal before a client starts the server."""

import os

from keyvm.client import AsyncClient, ClientConfig, KeyvmError
from keyvm.mcp.shell.consent import Settings
from keyvm.mcp.shell.differences import changes, describe_egress, placed_as_in, require_agreement
from keyvm.mcp.shell.flags import Wanted
from keyvm.mcp.shell.sandbox import DEFAULT_TEMPLATE, Sandbox
from keyvm.mcp.shell.summary import summarize, summarize_mounts


async def prepare(config: ClientConfig, settings: Settings, wanted: Wanted) -> dict[str, str]:
    """Make or wake the sandbox, and see that bash runs where the first command will."""
    async with AsyncClient(config) as client:
        sandbox = Sandbox(client, settings, wanted)
        attached = await sandbox.attach()
        done = await attached.workspace.commands.run(["bash", "-c", ":"], cwd=attached.directory, timeout=60)
    if done.exit_code != 0:
        cause = done.session.error or f"exit code {done.exit_code}"
        raise KeyvmError(
            "conflict",
            " ".join([f"bash does not run in the sandbox: {cause}.", *done.notices]),
            reason="exec_failed_to_start",
            hint="Use an image that has bash, and folders that exist.",
        )
    summary = summarize(attached.workspace.view) | {"state": "ready"}
    notices = " ".join(sandbox.take_notices() + done.notices)
    return summary | {"note": notices} if notices else summary


async def check(config: ClientConfig, settings: Settings, wanted: Wanted) -> dict[str, str]:
    """Compare the flags with the host and the sandbox, which is neither made, woken nor changed."""
    async with AsyncClient(config) as client:
        sandbox = Sandbox(client, settings, wanted)
        view = await sandbox.find()
    wanted = placed_as_in(sandbox.wanted, view) if view else sandbox.wanted
    if view:
        require_agreement(wanted, view)
    mounts = wanted.mounts or (view.mounts if view else [])
    notes = [*sandbox.take_notices(), *filter(None, [sandbox.withheld])]
    if config.on_loopback and (
        missing := [one.host_path for one in mounts if not os.path.isdir(one.host_path)]
    ):
        raise KeyvmError(
            "not_found",
            f"There is no folder {', '.join(missing)} on the host.",
            reason="mount_not_found",
            hint="Create it, or correct --mount.",
        )
    if view:
        summary = summarize(view)
        notes += [f"These flags change its {change}." for change in changes(wanted, view)]
    else:
        summary = {
            "sandbox": wanted.name,
            "state": "not made yet: --prepare or the server will make it",
            "image": wanted.image or wanted.template or DEFAULT_TEMPLATE,
            **summarize_mounts(mounts),
            "network": describe_egress(wanted.egress),
        }
    return summary | {"note": " ".join(notes)} if notes else summary
