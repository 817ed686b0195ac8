"""The methods of the desktop's and the browser's helpers. The agent passes them on, and never loads this."""

from typing import NotRequired, TypedDict

from keyvm.protocol.messages import Fields, Method
from keyvm.protocol.methods import HELPERS_CALL


class IfStopped(TypedDict):
    otherwise: Fields


class ScreenSize(TypedDict):
    width: int
    height: int


class ImageFormat(TypedDict):
    format: str
    quality: int


class Actions(ImageFormat):
    actions: list[Fields]
    screenshot: bool
    settle_ms: int
    pixel_predicate: NotRequired[Fields]


class Frames(ImageFormat):
    max_fps: int


class Vnc(TypedDict):
    control: bool


class Viewer(TypedDict):
    interactive: bool


class Visit(TypedDict):
    """A screenshot has a size, and a request for content has a format."""

    url: str
    timeout_ms: int
    readiness: Fields | None
    width: NotRequired[int]
    height: NotRequired[int]
    format: NotRequired[str]


class SignIn(TypedDict):
    fields: list[str]
    url: str | None
    selectors: dict[str, str]
    submit: bool
    create_account: bool
    timeout_ms: int
    origins: list[str]


_NAME = HELPERS_CALL.head["method"]
STATUS = Method[IfStopped](_NAME, helper="desktop", call="status")
START = Method[ScreenSize](_NAME, helper="desktop", call="start")
ACT = Method[Actions](_NAME, helper="desktop", call="act")
FRAMES = Method[Frames](_NAME, helper="desktop", call="frames")
VNC = Method[Vnc](_NAME, helper="desktop", call="vnc")
OPEN_VIEWER = Method[Viewer](_NAME, helper="desktop", call="open_viewer")
CLOSE_VIEWERS = Method[IfStopped](_NAME, helper="desktop", call="close_viewers")
SCREENSHOT = Method[Visit](_NAME, helper="browser", call="screenshot")
CONTENT = Method[Visit](_NAME, helper="browser", call="content")
SIGN_IN = Method[SignIn](_NAME, helper="browser", call="sign_in")
