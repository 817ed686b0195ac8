"""Tools that open, find, suspend, resume and fork workspaces."""

from typing import Any, get_args

from keyvm.client import KeyvmError
from keyvm.client.connection.wire import checked
from keyvm.mcp import text
from keyvm.mcp.call import Call
from keyvm.mcp.results import present
from keyvm.mcp.schema import array, boolean, choice, integer, invalid_arguments, record, string, text_map
from keyvm.mcp.tool import ANY_MODE, Fields, tool
from keyvm.mcp.tools.shared import (
    LABELS,
    OPERATION_ID,
    RETENTION,
    SIZE,
    WAIT,
    describe,
    describe_briefly,
    describe_operation,
    outcome,
    require_own_operation,
)
from keyvm.models.egress import EgressPolicy
from keyvm.models.recipes import LOCAL_IMAGES
from keyvm.models.workspaces import MAX_FORKS, MAX_KEY_LENGTH, State

_LIFETIME = choice("A session is deleted once it has been idle for ten minutes.", "persistent", "session")
_EGRESS = record(
    {
        "mode": choice(
            "Nothing, package registries and `allow`, only `allow`, or every public host.",
            "none",
            "registries",
            "allowlist",
            "internet",
        )
    },
    {
        "allow": array(
            "Hosts to allow.", string("A domain, *.domain, address or range.", longest=300), 0, 1000
        )
    },
) | {"description": "What it may connect to. An existing workspace's policy can only be narrowed here."}
_RECENT_OPERATIONS = 5


@tool(
    "workspace_open",
    "changes",
    modes=ANY_MODE,
    idempotent=True,
    optional={
        "template": string(
            "What a new workspace starts from: minimal, python-node, python-node-browser, or one you built.",
            longest=128,
        ),
        "image": string("In place of a template: an OCI image with bash, such as ubuntu:24.04."),
        "egress": _EGRESS,
        "wait": WAIT | {"default": True},
        "labels": LABELS,
        "idle_policy": string(
            "When to park it: adaptive, never, or fixed:SECONDS.",
            longest=16,
            pattern="^(adaptive|never|fixed:[1-9][0-9]*)$",
        ),
        "lifetime": _LIFETIME,
        "retention": RETENTION,
        "like": string(
            "The key or id of a workspace whose configuration, not files, a new one gets.",
            longest=MAX_KEY_LENGTH,
        ),
        "mode": choice(
            "processful keeps memory and processes. file_first keeps only the files in /home/user, in "
            "numbered revisions, and runs each command in a fresh machine.",
            "processful",
            "file_first",
        ),
        "computer_use": {"type": "boolean", "description": "Whether its desktop may be used."},
        "inputs": text_map("Values for the inputs that its template declares."),
        "volumes": {
            "type": "object",
            "description": 'By absolute mount path: a name from volume_open, or {"name": ..., "mode": "ro"}.',
        },
        **SIZE,
    },
)
async def workspace_open(
    call: Call,
    *,
    template: str | None = None,
    image: str | None = None,
    egress: Fields | None = None,
    mode: str | None = None,
    **options: Any,
) -> Fields:
    """Get the Linux computer of a key, ready for commands. The first call creates it. Later calls find it as
    it was left, with its files and processes, and never reset it. exec and write_file also create a
    workspace, with default settings. The first use of a template builds it, which takes about a minute.
    """
    if image and image.strip().startswith(LOCAL_IMAGES):
        raise invalid_arguments(("/image", "must be in a registry, not a file of the host"))
    if egress:
        await _require_no_wider(call, EgressPolicy(**checked(EgressPolicy, **egress)))
    if "like" in options:
        _check_like(call, egress)
    template = template or (None if image or "like" in options else call.config.template)
    mode = mode or call.config.mode
    workspace = call.connection.keep(
        await call.client.open(call.key, template=template, image=image, egress=egress, mode=mode, **options)
    )
    return outcome(call, workspace, workspace.operation, timed=True) | {"created": workspace.created}


def _check_like(call: Call, egress: Fields | None) -> None:
    """Refuse `like` where it would give host folders a wider network, or give them to a pinned agent."""
    if call.config.pinned_key:
        raise KeyvmError(
            "workspace_pinned", "This server cannot use another workspace.", hint="Leave out like."
        )
    if egress:
        raise invalid_arguments(("/egress", "cannot be combined with like"))


async def _require_no_wider(call: Call, asked: EgressPolicy) -> None:
    """Refuse a wider network policy, so that an agent cannot allow itself a host that it was denied."""
    for view in (await call.client.list_workspaces(key=call.key, lifetime="any")).data:
        has = view.egress or EgressPolicy()
        fewer_hosts = asked.mode in (has.mode, "allowlist", "none") and set(asked.allow) <= set(has.allow)
        if has.mode != "internet" and not fewer_hosts:
            raise KeyvmError(
                "forbidden",
                f"That would allow more than the workspace's policy ({has.mode}) does.",
                reason="egress_wider",
                hint="Ask for a host with egress_request, or ask the user to run `keyvm egress`.",
            )


@tool(
    "workspace_list",
    "reads",
    modes=ANY_MODE,
    needs_workspace=False,
    optional={
        "prefix": string("Only keys that start with this.", 0, MAX_KEY_LENGTH),
        "state": choice("Only those in this state. Parked ones count as running.", *get_args(State)),
        "labels": text_map("Only those with all of these labels."),
        "lifetime": choice("Default: persistent.", "persistent", "session", "any"),
        "purpose": choice("Default: standard.", "standard", "template_draft", "template_test", "any"),
        "include_deleted": boolean("Also list deleted workspaces."),
        "limit": integer("The most to list.", 1, 200, default=30),
        "cursor": string("The next_cursor of the page before.", longest=1024),
    },
)
async def workspace_list(call: Call, **filters: Any) -> Fields:
    """List workspaces, oldest first, without waking any."""
    page = await call.client.list_workspaces(key=call.named_key, **filters)
    fitting = len(text.fit_items([describe(view) for view in page.data]))
    if fitting < len(page.data):
        filters["limit"] = fitting
        page = await call.client.list_workspaces(key=call.named_key, **filters)
    return {"workspaces": [describe(view) for view in page.data], "next_cursor": page.next_cursor}


@tool("workspace_status", "reads", modes=ANY_MODE)
async def workspace_status(call: Call) -> Fields:
    """Get a workspace's state and its five latest operations, without waking it."""
    workspace = await call.look_up()
    operations = await workspace.operations(limit=_RECENT_OPERATIONS)
    return {
        "workspace": describe(workspace.view),
        "operations": [describe_operation(one, with_times=True) for one in operations],
    }


@tool(
    "workspace_suspend",
    "changes",
    idempotent=True,
    optional={
        "wait": WAIT,
        "durable": boolean("Wait until the saved state would also survive a power cut."),
        "force": boolean("Give up its processes if they cannot be saved."),
        "after_seconds": integer("Suspend once it has been idle this long, instead of now.", 0, 3600),
    },
)
async def workspace_suspend(
    call: Call, *, wait: bool, durable: bool, force: bool, after_seconds: int | None = None
) -> Fields:
    """Save a workspace's memory and processes and stop it, so that it uses no CPU or RAM. The next command or
    change resumes it. When you finish your work, call this with after_seconds: running commands postpone
    that suspend, and your next command or file call cancels it.
    """
    if after_seconds is not None and (wait or durable or force):
        raise invalid_arguments(("/after_seconds", "cannot be combined with wait, durable or force"))
    workspace = await call.look_up()
    if after_seconds is None:
        operation = await workspace.suspend(wait=wait, durable=durable, force=force)
        return outcome(call, workspace, operation, timed=wait or durable)
    reply = await workspace.suspend_when_idle(after_seconds)
    if request := reply.suspend_request:
        message = f"It will be suspended after {after_seconds} s of idleness, unless it is used first."
    else:
        message = "It is suspended, or being suspended, already."
    return present(
        workspace=describe_briefly(reply.workspace),
        suspend_request=request and request.model_dump(mode="json"),
        operation=describe_operation(reply.operation),
        message=message,
    )


@tool("workspace_resume", "changes", idempotent=True, optional={"wait": WAIT})
async def workspace_resume(call: Call, *, wait: bool) -> Fields:
    """Start a suspended or failed workspace where it left off. Commands do this by themselves. If the result
    has memory_restored: false, it booted from its disk: the files are there, but servers and background jobs
    must be started again.
    """
    workspace = await call.look_up()
    return outcome(call, workspace, await workspace.resume(wait=wait), timed=wait)


_NEW_KEY = string("The copy's key, which must not be in use.", longest=MAX_KEY_LENGTH)


@tool(
    "workspace_fork",
    "changes",
    required={"new_key": _NEW_KEY},
    optional={
        "more_keys": array("Keys for further copies of the same instant.", _NEW_KEY, 1, MAX_FORKS - 1),
        "wait": WAIT,
        "labels": LABELS,
        "lifetime": _LIFETIME,
        **SIZE,
    },
)
async def workspace_fork(
    call: Call, *, new_key: str, wait: bool, more_keys: list[str] | None = None, **options: Any
) -> Fields:
    """Copy a workspace to a new key, with its files, memory and running processes. From then on the two are
    independent, so a risky change can be tried in the copy.
    """
    source = await call.look_up()
    if not more_keys:
        copy = call.connection.keep(await source.fork(new_key, wait=wait, **options))
        return outcome(call, copy, copy.operation, timed=wait)
    first, *others = await source.fork_many([new_key, *more_keys], wait=wait, **options)
    more = [
        {
            "workspace_key": one.key,
            "state": one.view.observed_state,
            "operation_id": one.operation and one.operation.id,
        }
        for one in others
    ]
    return outcome(call, first, first.operation, timed=wait) | {"more_forks": more}


@tool(
    "operation_wait",
    "reads",
    needs_workspace=False,
    required={"operation_id": OPERATION_ID},
    optional={"durable": boolean("For a suspend or fork, also wait until it would survive a power cut.")},
)
async def operation_wait(call: Call, *, operation_id: str, durable: bool) -> Fields:
    """Wait for an operation, such as an open or a fork, to finish. After a timeout, call it again."""
    if call.named_key:
        await require_own_operation(call, operation_id)
    operation = await call.client.wait_for_operation(operation_id, durable=durable)
    return outcome(call, await call.client.get_by_id(operation.workspace_id), operation, timed=True)


@tool("workspace_hint", "changes", idempotent=True)
async def workspace_hint(call: Call) -> Fields:
    """Have a parked workspace start waking now, because a call is about to come. It returns at once. A
    suspended workspace refuses: use workspace_resume.
    """
    return {"residency": await (await call.look_up()).wake_hint()}


@tool("workspace_get", "reads", modes=ANY_MODE)
async def workspace_get(call: Call) -> Fields:
    """Get a workspace's state, size and policies, and any upgrade that is available or pending."""
    return {"workspace": describe((await call.look_up()).view)}


@tool("workspace_suspend_progress", "reads", required={"operation_id": OPERATION_ID})
async def workspace_suspend_progress(call: Call, *, operation_id: str) -> Fields:
    """See which phase a suspend is in, and whether it can still be canceled."""
    await require_own_operation(call, operation_id)
    progress = await call.client.suspend_progress(operation_id)
    return {"progress": progress.model_dump(mode="json", exclude_none=True)}


@tool(
    "workspace_suspend_cancel",
    "changes",
    idempotent=True,
    required={"operation_id": OPERATION_ID},
    optional={"wait": WAIT | {"default": True}},
)
async def workspace_suspend_cancel(call: Call, *, operation_id: str, wait: bool) -> Fields:
    """Call off a suspend that is still preparing, so that the workspace runs on. Later it is refused: resume
    the workspace then.
    """
    await require_own_operation(call, operation_id)
    operation = await call.client.cancel_suspend(operation_id, wait=wait)
    return outcome(call, await call.look_up(), operation, timed=False)
