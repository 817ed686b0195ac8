"""Requests to the workspace's headless browser."""

from typing import Annotated, Literal

from pydantic import Field

from keyvm.models.base import Reply, Request

Selector = Annotated[str, Field(min_length=1, max_length=1024)]
Text = Annotated[str, Field(max_length=8192)]
Address = Annotated[str, Field(min_length=8, max_length=8192, pattern=r"^(?i:https?)://")]
Page = Annotated[str, Field(min_length=8, max_length=8192, pattern=r"^(?i:https?|file)://")]


class DomCondition(Request):
    selector: Selector
    equals: Text
    property: Literal["text", "value"] = "text"


class FontCondition(Request):
    css: str = Field(min_length=1, max_length=256)
    text: Text = " "


class Readiness(Request):
    dom: list[DomCondition] = Field(min_length=1, max_length=32)
    images: list[Selector] = Field([], max_length=32)
    fonts: list[FontCondition] = Field([], max_length=16)
    focus: Selector | None = None


class Visit(Request):
    url: Page
    timeout_ms: int = Field(30_000, ge=1, le=120_000)
    readiness: Readiness | None = Field(None, description="Without it, the page's load is waited for")


class ScreenshotRequest(Visit):
    width: int = Field(1280, ge=100, le=3840)
    height: int = Field(800, ge=100, le=2160)


class ContentRequest(Visit):
    format: Literal["html", "text"] = "html"


class FailedRequest(Reply):
    url: str
    status: int | None = None
    error: str | None = Field(None, description="Why there was no answer")


class PageContent(Reply):
    url: str
    format: Literal["html", "text"]
    content: str
    truncated: bool
    status: int | None = Field(None, description="The HTTP status of the page itself")
    console_errors: list[str] = Field(default_factory=list)
    exceptions: list[str] = Field(default_factory=list, description="Those that no script has caught")
    failed_requests: list[FailedRequest] = Field(default_factory=list)
