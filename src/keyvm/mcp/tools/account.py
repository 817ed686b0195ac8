"""Tools about the organization's plan, and for telling the operator something."""

from typing import get_args

from keyvm.common.logs import redact
from keyvm.common.version import VERSION
from keyvm.mcp import text
from keyvm.mcp.call import Call
from keyvm.mcp.results import present
from keyvm.mcp.schema import boolean, choice, string
from keyvm.mcp.tool import Fields, tool
from keyvm.models.feedback import MAX_MESSAGE_LENGTH, Category


@tool("usage_summary", "reads", modes=())
async def usage_summary(call: Call) -> Fields:
    """Get the organization's use of CPU, memory, storage and egress in this month, the allowances of its
    plan, and its spend cap in US cents.
    """
    return (await call.client.usage_summary()).model_dump(mode="json")


@tool("seats_get", "reads", modes=())
async def seats_get(call: Call) -> Fields:
    """Get the organization's seats and who has them. Only a person can change them, in the console."""
    seats = (await call.client.seats()).model_dump(mode="json")
    return seats | {"assignments": text.fit_items(seats["assignments"])}


@tool(
    "send_feedback",
    "changes",
    idempotent=True,
    modes=(),
    required={
        "message": string(
            "The feedback, without secrets, private data or code that the user did not mean to share.",
            longest=MAX_MESSAGE_LENGTH,
        ),
        "category": choice("The kind of feedback.", *get_args(Category)),
    },
    optional={
        "user_approved": boolean("True only once the user has seen the preview and said to send it."),
        "workspace": string("The key of the workspace that it is about.", longest=256),
        "request_id": string("From the error.", longest=128),
        "error_code": string("From the error.", longest=128),
        "command": string("The command or call that led to it."),
    },
)
async def send_feedback(
    call: Call, *, message: str, category: str, user_approved: bool, **given: str
) -> Fields:
    """Send a message to the operator of this server, and only when the user asks for that. The first call
    returns a preview and sends nothing. Show it to the user, and if they agree, repeat it with user_approved.
    """
    label = call.config.client.agent_label
    agent = (
        f"{call.agent.name}/{call.agent.version}"[:256] if call.agent else None if label == "mcp" else label
    )
    context = present(workspace=call.config.pinned_key, client=f"keyvm-mcp/{VERSION}", agent=agent) | given
    message = redact(message)
    context = {name: redact(value) for name, value in context.items()}
    if not user_approved:
        note = "Nothing was sent. Show the user this preview, and ask whether to send it."
        preview = {"message": message, "category": category, "context": context}
        return {"sent": False, "authorization_required": True, "preview": preview, "note": note}
    receipt = await call.client.send_feedback(message, category=category, context=context)
    note = "The operator had it already." if receipt.duplicate else "Tell the user what was sent."
    return {"sent": True, **receipt.model_dump(mode="json"), "note": note}
