"""The tool that chooses between known options."""

from typing import Any

from keyvm.mcp.call import Call
from keyvm.mcp.schema import array, integer, record, string
from keyvm.mcp.tool import Fields, tool

_CHOICE = record(
    {
        "value": string("What the answer names.", 1, 128),
        "description": string("What the model reads.", 1, 500),
    },
    {},
)
_QUESTION = record(
    {
        "name": string("The name of its answer.", 1, 64, pattern="^[a-z][a-z0-9_]*$"),
        "instructions": string("What to decide.", 1, 2000),
        "choices": array("The options.", _CHOICE, 2, 60),
    },
    {},
)


@tool(
    "decide",
    "reads",
    modes=(),
    feature="decide",
    required={
        "input": string("The context and the person's words, as plain text.", 1, 16_000),
        "questions": array("Each is answered on its own.", _QUESTION, 1, 12),
    },
    optional={
        "cache_seconds": integer("Reuse an answer to the same call that is at most this old.", 0, 86_400)
    },
)
async def decide(call: Call, **request: Any) -> Fields:
    """Have a small model pick among options that you know, such as which project or which kind of request a
    message is about. Each answer has a probability for every choice. If confidence is low, ask the person.
    """
    return (await call.client.decide(**request)).model_dump(mode="json")
