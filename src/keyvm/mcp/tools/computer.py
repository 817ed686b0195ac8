"""Tools for the workspace's desktop."""

from typing import Any

from keyvm.client import AsyncWorkspace
from keyvm.mcp.call import Call, in_workspace
from keyvm.mcp.results import FAILED, IMAGES, present
from keyvm.mcp.schema import Schema, array, boolean, choice, integer, invalid_arguments, record, string
from keyvm.mcp.tool import Fields, tool
from keyvm.mcp.tools.ports import LINK_OPTIONS
from keyvm.models.computer import ACTIONS, MAX_ACTIONS, ActionResult, ActionsReply, Picture

_PICTURE_ACTIONS = ("screenshot", "zoom")


def _pixels(description: str, count: int) -> Schema:
    return array(description, integer("Pixels.", 0, 65_535), count, count)


_ACTION = {"action": choice("What to do.", *ACTIONS)}
_PARAMETERS = {
    "coordinate": _pixels("[x, y] to move, click or scroll at, or a drag's end. Default: the pointer.", 2),
    "start_coordinate": _pixels("left_click_drag: where it starts.", 2),
    "region": _pixels("zoom: [x0, y0, x1, y1], shown enlarged.", 4),
    "text": string(
        "type: the text. pasteText: the text, which replaces the clipboard. key, hold_key: such as Return or "
        "ctrl+s, several with spaces between. Clicks, drags, scroll: keys to hold, such as shift.",
        0,
        20_000,
    ),
    "paste_chord": string("pasteText: default ctrl+v. xterm needs shift+Insert.", longest=100),
    "scroll_direction": choice("scroll.", "up", "down", "left", "right"),
    "scroll_amount": integer("scroll: clicks of the wheel.", 1, 100),
    "duration": {"type": "number", "description": "wait, hold_key: seconds.", "minimum": 0, "maximum": 300},
    "repeat": integer("key: how often.", 1, 100),
}
_EXPECTED = {
    "region": _pixels("[x0, y0, x1, y1].", 4),
    "sha256": string("The hash of its rows of RGBA bytes, with the pointer.", 64, 64),
}
_PICTURE_OPTIONS = {
    "screenshot": boolean("Show the screen after the input.", default=True),
    "settle_ms": integer("The wait between input and a picture. Default: 250.", 0, 10_000),
    "format": choice("Default: png. jpeg is smaller.", "png", "jpeg"),
    "quality": integer("The quality of a jpeg. Default: 80.", 1, 100),
    "pixel_predicate": record(
        {
            "timeout_ms": integer("How long to wait.", 1, 10_000),
            "regions": array("All must match.", record(_EXPECTED, {}), 1, 16),
        },
        {"allow_pre_satisfied": boolean("Give the input even if they match before it.")},
    )
    | {"description": "In place of settle_ms: wait for exactly these pixels."},
}


def _shown(picture: Picture | None, reply: ActionsReply) -> Fields | None:
    if picture is None or (reply.pixel_completion and not reply.pixel_completion.matched):
        return None
    return {"mime_type": f"image/{picture.format}", "width": picture.width, "height": picture.height}


def _outcome(reply: ActionsReply) -> Fields:
    pictures = [*(result.image for result in reply.results), reply.screenshot]
    return reply.model_dump(
        mode="json", include={"cursor", "display", "pixel_completion"}, exclude_none=True
    ) | {
        "ok": reply.ok,
        FAILED: not reply.ok,
        IMAGES: [(one.format, one.data) for one in pictures if one and _shown(one, reply)],
    }


def _result(result: ActionResult) -> Fields:
    error = result.error
    return present(output=result.output, error=error and error.message, error_code=error and error.code)


@tool(
    "computer",
    "destroys",
    feature="desktop",
    open_world=True,
    permission="computer",
    required=_ACTION,
    optional=_PARAMETERS | _PICTURE_OPTIONS,
)
@in_workspace
async def computer(workspace: AsyncWorkspace, *, screenshot: bool, **given: Any) -> Fields:
    """Use the workspace's desktop: one action with its mouse or keyboard, then a screenshot. Open programs
    with exec in the background, such as `chromium URL` or `xterm`. Needs workspace_set_computer_use.
    """
    options = {name: given.pop(name) for name in _PICTURE_OPTIONS.keys() & given.keys()}
    screenshot &= given["action"] not in (*_PICTURE_ACTIONS, "cursor_position")
    reply = await workspace.computer.act([given], screenshot=screenshot, **options)
    picture = _shown(reply.results[0].image or reply.screenshot, reply)
    return _outcome(reply) | _result(reply.results[0]) | present(screenshot=picture)


@tool(
    "computer_batch",
    "destroys",
    feature="desktop",
    open_world=True,
    permission="computer",
    required={
        "actions": array("Actions, each as for computer.", record(_ACTION, _PARAMETERS), 1, MAX_ACTIONS)
    },
    optional=_PICTURE_OPTIONS,
)
@in_workspace
async def computer_batch(
    workspace: AsyncWorkspace, *, actions: list[Fields], screenshot: bool, **options: Any
) -> Fields:
    """Run several of computer's actions in one call, such as click a field, type and press Return, with one
    screenshot after them. The first that fails stops the rest. Images come in the order of their actions.
    """
    screenshot &= actions[-1]["action"] not in _PICTURE_ACTIONS
    reply = await workspace.computer.act(actions, screenshot=screenshot, **options)
    results = [
        one.model_dump(include={"action", "ok", "skipped", "took_ms"}, exclude_none=True)
        | _result(one)
        | present(image=_shown(one.image, reply))
        for one in reply.results
    ]
    return _outcome(reply) | present(results=results, screenshot=_shown(reply.screenshot, reply))


@tool(
    "workspace_set_computer_use",
    "changes",
    idempotent=True,
    required={"state": choice("With inherit, the template's setting applies.", "on", "off", "inherit")},
)
async def workspace_set_computer_use(call: Call, *, state: str) -> Fields:
    """Switch on the desktop of a workspace with the default template, to click and type in programs. That
    adds the tools computer and computer_batch.
    """
    use = await (await call.look_up()).set_computer_use({"on": True, "off": False}.get(state))
    return {"computer_use": use.model_dump()}


@tool(
    "workspace_computer_desktop",
    "destroys",
    idempotent=True,
    permission="computer",
    required={"action": choice("stop closes its windows.", "status", "start", "stop")},
    optional={
        "width": integer("start: default 1280.", 640, 2560),
        "height": integer("start: default 800.", 480, 1600),
    },
)
async def workspace_computer_desktop(call: Call, *, action: str, **size: int) -> Fields:
    """Report on the desktop, start it with a screen size, or stop it. A running desktop keeps its size."""
    if size and action != "start":
        raise invalid_arguments(*((f"/{name}", "is only for start") for name in size))
    desktop = (await call.look_up()).computer
    if action == "stop":
        await desktop.stop()
    status = await (desktop.start(**size) if action == "start" else desktop.status())
    return status.model_dump(mode="json", exclude_none=True)


@tool(
    "workspace_computer_stream",
    "changes",
    feature="desktop",
    permission="computer",
    optional={
        "interactive": boolean("Whoever has the link can also use the mouse and keyboard."),
        "fresh": boolean("Make a new link, even if the last is still good."),
        "stop": boolean("End every link and view instead."),
        **LINK_OPTIONS,
    },
)
async def workspace_computer_stream(call: Call, *, stop: bool, **options: Any) -> Fields:
    """Get a link with which the user watches the desktop live in their browser."""
    desktop = (await call.look_up()).computer
    if not stop:
        return (await desktop.stream(**options)).model_dump(mode="json")
    if given := [name for name, value in options.items() if value]:
        raise invalid_arguments(*((f"/{name}", "cannot be combined with stop") for name in given))
    await desktop.stop_stream()
    return {"stopped": True}
