"""The desktop, and actions on it."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from keyvm.models.base import Binary, Reply, Request

MAX_ACTIONS = 50
MAX_WAITING_SECONDS = 900
_CLICK = ("", "coordinate text")
# What each action needs, and what else it takes.
ACTIONS = {
    "screenshot": ("", ""),
    "zoom": ("region", ""),
    **dict.fromkeys(("left_click", "right_click", "middle_click", "double_click", "triple_click"), _CLICK),
    "left_click_drag": ("coordinate", "start_coordinate text"),
    "mouse_move": ("coordinate", ""),
    "left_mouse_down": ("", "coordinate"),
    "left_mouse_up": ("", "coordinate"),
    "cursor_position": ("", ""),
    "scroll": ("scroll_direction scroll_amount", "coordinate text"),
    "type": ("text", ""),
    "pasteText": ("text", "paste_chord"),
    "key": ("text", "repeat"),
    "hold_key": ("text duration", ""),
    "wait": ("duration", ""),
}
_MAX_KEYS = 100


def _not_empty(region: list[int]) -> list[int]:
    if region[0] >= region[2] or region[1] >= region[3]:
        raise ValueError("a region is [x0, y0, x1, y1], with x0 < x1 and y0 < y1")
    return region


Pixels = Annotated[int, Field(ge=0)]
Point = Annotated[list[Pixels], Field(min_length=2, max_length=2)]
Region = Annotated[list[Pixels], Field(min_length=4, max_length=4), AfterValidator(_not_empty)]
Format = Literal["png", "jpeg"]


class Action(Request):
    action: str = Field(json_schema_extra={"enum": list(ACTIONS)})
    coordinate: Point | None = None
    start_coordinate: Point | None = None
    region: Region | None = None
    text: str | None = Field(None, max_length=20_000)
    paste_chord: str | None = Field(None, max_length=100, pattern=r"^\S+$")
    scroll_direction: Literal["up", "down", "left", "right"] | None = None
    scroll_amount: int | None = Field(None, ge=1, le=100)
    duration: float | None = Field(None, ge=0, le=300)
    repeat: int | None = Field(None, ge=1, le=100)

    @model_validator(mode="after")
    def _fits_its_action(self) -> Self:
        if self.action not in ACTIONS:
            raise ValueError(f"action must be one of {', '.join(ACTIONS)}")
        needed, optional = (set(names.split()) for names in ACTIONS[self.action])
        given = {name for name, value in self if value not in (None, "")} - {"action"}
        if missing := needed - given:
            raise ValueError(f"{self.action} needs {' and '.join(sorted(missing))}")
        if extra := given - needed - optional:
            raise ValueError(f"{self.action} takes no {' or '.join(sorted(extra))}")
        if (
            self.text
            and self.action not in ("type", "pasteText")
            and not 0 < len(self.text.split()) <= _MAX_KEYS
        ):
            raise ValueError(f"text must name 1 to {_MAX_KEYS} keys, such as Return or space")
        return self


class ExpectedRegion(Request):
    region: Region
    sha256: str = Field(pattern="^[0-9a-f]{64}$", description="Hash of its RGBA rows, with the pointer")


class PixelPredicate(Request):
    timeout_ms: int = Field(ge=1, le=10_000)
    regions: list[ExpectedRegion] = Field(min_length=1, max_length=16)
    allow_pre_satisfied: bool = False


class ActionsRequest(Request):
    actions: list[Action] = Field(max_length=MAX_ACTIONS)
    screenshot: bool = False
    settle_ms: int = Field(250, ge=0, le=10_000, description="The wait between input and a picture")
    format: Format = "png"
    quality: int = Field(80, ge=1, le=100, description="The quality of a JPEG")
    pixel_predicate: PixelPredicate | None = None

    @property
    def waiting_seconds(self) -> float:
        looks = 1 + sum(action.action in ("screenshot", "zoom") for action in self.actions)
        return sum(action.duration or 0 for action in self.actions) + looks * self.settle_ms / 1000

    @property
    def longest_seconds(self) -> float:
        """The longest that the batch may take. Typing is slow for characters that need a key remapped."""
        return (
            self.waiting_seconds
            + sum(len(one.text or "") for one in self.actions if one.action == "type") / 25
        )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        is_plain = self.screenshot and self.format == "png" and "settle_ms" not in self.model_fields_set
        if self.pixel_predicate and not is_plain:
            raise ValueError("pixel_predicate needs a last screenshot, as PNG, and no settle_ms")
        if self.waiting_seconds > MAX_WAITING_SECONDS:
            raise ValueError(f"a batch may wait for {MAX_WAITING_SECONDS} s in all")
        return self


class Picture(Reply):
    format: Format
    width: int
    height: int
    data: Binary = Field(repr=False)


class ActionError(Reply):
    code: str
    message: str


class ActionResult(Reply):
    action: str
    ok: bool
    skipped: bool | None = None
    output: str | None = None
    image: Picture | None = None
    error: ActionError | None = None
    took_ms: int


class ScreenSize(Reply):
    width: int
    height: int


class PixelCompletion(Reply):
    matched: bool
    reason: str = Field(description="`matched`, `timeout`, `pre_satisfied` or `input_failed`")


class ActionsReply(Reply):
    results: list[ActionResult] = Field(max_length=MAX_ACTIONS)
    screenshot: Picture | None = None
    cursor: tuple[int, int]
    display: ScreenSize
    pixel_completion: PixelCompletion | None = None

    @property
    def ok(self) -> bool:
        return all(one.ok for one in self.results) and (
            not self.pixel_completion or self.pixel_completion.matched
        )


class StartRequest(Request):
    width: int = Field(1280, ge=640, le=2560)
    height: int = Field(800, ge=480, le=1600)


class Streams(Reply):
    view: bool = False
    interactive: bool = False


class DesktopStatus(Reply):
    running: bool
    display: str | None = None
    width: int | None = None
    height: int | None = None
    started_at: datetime | None = None
    streams: Streams = Field(default_factory=Streams)


class StreamRequest(Request):
    interactive: bool = False


class Viewer(Reply):
    port: int
    interactive: bool
    path: str = "/"


class ViewerLink(Reply):
    url: str
    expires_at: datetime
    port: int
    interactive: bool


class FrameHeader(Reply):
    type: Literal["frame"] = "frame"
    seq: int
    format: Format
    width: int
    height: int
    bytes: int
    captured_at: datetime


class ComputerUseRequest(Request):
    enabled: bool | None = Field(description="With null, a workspace follows its template")


class ComputerUse(Reply):
    enabled: bool = False
    workspace: bool | None = None
    template: bool = False
    available: bool = False
