"""A batch of computer actions: checked as a whole, then run in order."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from PIL import Image

from keyvm.guest.helpers import keys, screen
from keyvm.guest.helpers.devices import ActionError, Devices
from keyvm.protocol import helper_methods
from keyvm.protocol.messages import Fields, Message, RefusalError

_LOOKS = ("screenshot", "zoom")
# Each kind of click has a button and a number of presses.
_CLICKS = {
    "left_click": (1, 1),
    "middle_click": (2, 1),
    "right_click": (3, 1),
    "double_click": (1, 2),
    "triple_click": (1, 3),
}
_WHEEL = {"up": 4, "down": 5, "left": 6, "right": 7}
_DRAG_STEPS = 8
_STEP_SECONDS = 0.015
_MAX_IMAGE_BYTES = 15 << 20


def _check_place(place: list[int], size: tuple[int, int]) -> None:
    """Raise IndexError if a point or a region is off the screen. A region excludes its far edge."""
    is_region = len(place) == 4
    if place[-2] >= size[0] + is_region or place[-1] >= size[1] + is_region:
        raise IndexError(f"{place} is off the screen, which has {size[0]}x{size[1]} pixels")


def _chords(action: Fields) -> list[list[int]]:
    name = action["action"]
    text = action.get("text", "")
    if name == "type":
        return [[keys.of_character(character) for character in text.replace("\r\n", "\n")]]
    return list(
        map(keys.of_chord, [action.get("paste_chord", "ctrl+v")] if name == "pasteText" else text.split())
    )


class Batch:
    def __init__(
        self, devices: Devices, fields: helper_methods.Actions, is_free: Callable[[], Awaitable[bool]]
    ) -> None:
        self._devices = devices
        self._fields = fields
        self._is_free = is_free
        self._size = screen.size_of(devices.display)
        self._images: list[bytes] = []
        self._is_unsettled = False
        self._predicate = fields.get("pixel_predicate")

    def _check(self) -> None:
        for index, part in [*enumerate(self._fields["actions"]), *((None, one) for one in self._regions())]:
            where = "pixel_predicate" if index is None else f"Action {index} ({part['action']})"
            try:
                for name in part.keys() & {"coordinate", "start_coordinate", "region"}:
                    _check_place(part[name], self._size)
                if index is not None:
                    _chords(part)
            except (IndexError, ValueError) as error:
                reason = "off_screen" if isinstance(error, IndexError) else "invalid_key"
                hint = "Correct it and call again. No action has run."
                raise RefusalError(
                    "validation_failed", reason, f"{where}: {error}.", hint, index=index
                ) from None

    def _regions(self) -> list[Fields]:
        return self._predicate["regions"] if self._predicate else []

    async def run(self) -> Message:
        """Run the batch. Each image has a `size`, and their bytes follow each other in the answer's data."""
        self._check()
        actions = self._fields["actions"]
        results = []
        stopped = None
        refuses_if_shown = self._predicate and not self._predicate["allow_pre_satisfied"]
        if refuses_if_shown and screen.shows(screen.grab(self._devices.display), self._regions()):
            stopped = "pre_satisfied"
        has_ended_well = False
        try:
            for action in actions:
                skipped = {"action": action["action"], "ok": False, "skipped": True, "took_ms": 0}
                results.append(skipped if stopped else await self._attempt(action))
                stopped = stopped or (None if results[-1]["ok"] else "input_failed")
            answer: Fields = await self._last_look(stopped) | {"results": results}
            has_ended_well = not stopped and answer.get("pixel_completion", {}).get("matched", True)
        finally:
            if not has_ended_well:
                self._devices.release_everything()
        answer["cursor"] = self._devices.position()
        answer["display"] = {"width": self._size[0], "height": self._size[1]}
        return Message(answer, b"".join(self._images))

    async def _attempt(self, action: Fields) -> Fields:
        name = action["action"]
        began = time.monotonic()
        try:
            outcome = {"ok": True} | await self._perform(name, action)
        except ActionError as error:
            outcome = {"ok": False, "error": {"code": error.args[0], "message": error.args[1]}}
        return {"action": name, "took_ms": round((time.monotonic() - began) * 1000)} | outcome

    async def _perform(self, name: str, action: Fields) -> Fields:
        if name in _LOOKS:
            frame = await self._settled_frame()
            return {
                "image": self._keep(
                    screen.enlarged(frame, tuple(action["region"])) if name == "zoom" else frame
                )
            }
        if name == "cursor_position":
            return {"output": "X={},Y={}".format(*self._devices.position())}
        if name == "wait":
            await asyncio.sleep(action["duration"])
            self._is_unsettled &= action["duration"] * 1000 < self._fields["settle_ms"]
            return {}
        if not await self._is_free():
            raise ActionError(
                "taken_over", "A person took control of the desktop. Look at it before you go on."
            )
        self._is_unsettled = True
        if name in ("type", "pasteText", "key", "hold_key"):
            await self._use_keyboard(name, action, _chords(action))
        else:
            held = await self._devices.keycodes(key for chord in _chords(action) for key in chord)
            with self._devices.holding(held):
                await self._use_mouse(name, action)
        self._devices.flush()
        return {}

    async def _use_keyboard(self, name: str, action: Fields, chords: list[list[int]]) -> None:
        devices = self._devices
        if name == "key":
            for chord in chords * action.get("repeat", 1):
                await devices.press(chord)
        elif name == "hold_key":
            with devices.holding(await devices.keycodes(key for chord in chords for key in chord)):
                devices.flush()
                await asyncio.sleep(action["duration"])
        elif devices.keys_down():
            raise ActionError(
                "keys_held", "A key is held down, which would change the text. Nothing was entered."
            )
        elif name == "type":
            await devices.type(chords[0])
        elif not await devices.paste(action["text"], chords[0]):
            message = (
                "The text is on the clipboard, but no window asked for it. A terminal needs shift+Insert."
            )
            raise ActionError("paste_not_taken", message)

    async def _use_mouse(self, name: str, action: Fields) -> None:
        devices = self._devices
        if name == "left_click_drag":
            (x0, y0) = action.get("start_coordinate") or devices.position()
            (x1, y1) = action["coordinate"]
            await devices.move(x0, y0)
            await devices.set_button(1, True)
            # Programs begin a drag only after some moves.
            for step in range(1, _DRAG_STEPS + 1):
                await asyncio.sleep(_STEP_SECONDS)
                await devices.move(x0 + (x1 - x0) * step // _DRAG_STEPS, y0 + (y1 - y0) * step // _DRAG_STEPS)
            await devices.set_button(1, False)
            return
        if "coordinate" in action:
            await devices.move(*action["coordinate"])
        if name in ("left_mouse_down", "left_mouse_up"):
            await devices.set_button(1, name == "left_mouse_down")
        elif name != "mouse_move":
            button, count = _CLICKS.get(name) or (_WHEEL[action["scroll_direction"]], action["scroll_amount"])
            await devices.set_button(button, *(True, False) * count)

    async def _settled_frame(self) -> Image.Image:
        if self._is_unsettled:
            await asyncio.sleep(self._fields["settle_ms"] / 1000)
            self._is_unsettled = False
        return screen.grab(self._devices.display)

    def _keep(self, frame: Image.Image) -> Fields:
        image = screen.encoded(frame, self._fields)
        if sum(map(len, self._images)) + len(image.data) > _MAX_IMAGE_BYTES:
            message = f"A batch's images may have {_MAX_IMAGE_BYTES >> 20} MiB. Ask for fewer, or for JPEG."
            raise ActionError("images_too_large", message)
        self._images.append(image.data)
        return image.fields | {"size": len(image.data)}

    async def _last_look(self, stopped: str | None) -> Fields:
        try:
            if self._predicate:
                return await self._await_pixels(self._predicate, stopped)
            return (
                {"screenshot": self._keep(await self._settled_frame())} if self._fields["screenshot"] else {}
            )
        except ActionError as error:
            hint = "The actions have run."
            raise RefusalError("payload_too_large", error.args[0], error.args[1], hint) from None

    async def _await_pixels(self, predicate: Fields, stopped: str | None) -> Fields:
        give_up_at = time.monotonic() + predicate["timeout_ms"] / 1000
        while not stopped:
            if screen.shows(frame := screen.grab(self._devices.display), predicate["regions"]):
                return {
                    "screenshot": self._keep(frame),
                    "pixel_completion": {"matched": True, "reason": "matched"},
                }
            stopped = "timeout" if time.monotonic() > give_up_at else None
            await asyncio.sleep(_STEP_SECONDS)
        return {"pixel_completion": {"matched": False, "reason": stopped}}
