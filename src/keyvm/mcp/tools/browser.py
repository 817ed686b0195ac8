"""Tools that read a web page with the workspace's headless browser."""

from typing import Any

from keyvm.client import AsyncWorkspace
from keyvm.client.operations import seconds_left
from keyvm.mcp.call import in_workspace
from keyvm.mcp.results import IMAGES
from keyvm.mcp.schema import array, choice, integer, record, string
from keyvm.mcp.tool import Fields, tool

_MAX_CHARACTERS = 50_000
_URL = {"url": string("http, https or file. localhost is the workspace.", 8, 8192)}
_SELECTOR = string("A CSS selector.", longest=1024)
_DOM = record(
    {"selector": _SELECTOR, "equals": string("The exact text or value to wait for.", 0, 8192)},
    {"property": choice("Default: text.", "text", "value")},
)
_FONT = record(
    {"css": string("Such as 16px Inter.", longest=256)},
    {"text": string("Text that the font must cover.", 0, 8192)},
)
_OPTIONS = {
    "readiness": record(
        {"dom": array("What elements must hold.", _DOM, 1, 32)},
        {
            "images": array("Images that must be decoded.", _SELECTOR, 0, 32),
            "fonts": array("Web fonts that must be loaded.", _FONT, 0, 16),
            "focus": _SELECTOR | {"description": "The selector of the element that must have the focus."},
        },
    )
    | {"description": "The state to wait for, in place of the page's load."},
    "timeout_ms": integer("How long the page may take.", 1000, 120_000, default=30_000),
}


def _seconds(timeout_ms: int) -> float:
    """Return a time for the page within the call's own limit, so that the error can say what it lacked."""
    return min(timeout_ms / 1000, seconds_left() * 0.9)


@tool(
    "browser_screenshot",
    "reads",
    open_world=True,
    permission="browser",
    required=_URL,
    optional={
        "width": integer("Default: 1280.", 100, 3840),
        "height": integer("Default: 800.", 100, 2160),
        **_OPTIONS,
    },
)
@in_workspace
async def browser_screenshot(
    workspace: AsyncWorkspace, *, url: str, timeout_ms: int, **options: Any
) -> Fields:
    """See a web page, opened afresh in the workspace's headless Chromium."""
    image = await workspace.browser.screenshot(url, timeout=_seconds(timeout_ms), **options)
    return {"mime_type": "image/png", "bytes": len(image), IMAGES: [("png", image)]}


@tool(
    "browser_content",
    "reads",
    open_world=True,
    permission="browser",
    required=_URL,
    optional={"format": choice("What to return.", "text", "html") | {"default": "text"}, **_OPTIONS},
)
@in_workspace
async def browser_content(workspace: AsyncWorkspace, *, url: str, timeout_ms: int, **options: Any) -> Fields:
    """Read a web page's text or HTML after its scripts have run, with its HTTP status, console errors,
    uncaught exceptions and failed requests.
    """
    page = await workspace.browser.content(url, timeout=_seconds(timeout_ms), **options)
    is_cut = page.truncated or len(page.content) > _MAX_CHARACTERS
    reported = {name: value for name, value in page.model_dump(exclude_none=True).items() if value != []}
    return reported | {"content": page.content[:_MAX_CHARACTERS], "truncated": is_cut}
