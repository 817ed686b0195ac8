"""The keyboard, the mouse and the clipboard, through XTEST."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from Xlib import XK, X, Xatom
from Xlib.display import Display
from Xlib.protocol import event as events

_KEYCODES = range(9, 256)
_ANSWER_SECONDS = 10
_PAUSE_SECONDS = 0.5
_CHARACTERS_AT_ONCE = 32
_BUTTONS = range(1, 8)
_CLICK_MS = 3
_POINTER_SECONDS = 0.002
_NAP_SECONDS = 0.02
_NAPS = 5


class ActionError(Exception):
    """An action has failed. The arguments are the error's code and its message."""


async def _falls_asleep(pid: int) -> bool:
    """Tell whether the process falls asleep, which a program with unread input does not do for long."""
    naps = 0
    give_up_at = time.monotonic() + _ANSWER_SECONDS
    while naps < _NAPS and time.monotonic() < give_up_at:
        await asyncio.sleep(_NAP_SECONDS)
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
            naps = naps + 1 if status.read().rpartition(b") ")[2][:1] == b"S" else 0
    return naps == _NAPS


class Devices:
    def __init__(self, display: Display) -> None:
        self.display = display
        self._root = display.screen().root
        self._window = self._root.create_window(0, 0, 1, 1, 0, 0, X.InputOnly)
        self._layout: dict[int, tuple[int, bool]] = {}
        # This maps the layout's free keycodes to what they type now, the longest unused first.
        self._spare: dict[int, int] = {}
        # A program may not have looked up these keycodes yet.
        self._unread: set[int] = set()
        self._clipboard = b""
        self._on_event: Callable[[Any], None] = lambda _: None
        self._read_layout()
        asyncio.get_running_loop().add_reader(display.fileno(), self._on_readable, display.fileno())

    def _read_layout(self) -> None:
        rows = list(
            zip(_KEYCODES, self.display.get_keyboard_mapping(_KEYCODES[0], len(_KEYCODES)), strict=True)
        )
        self._spare = {code: 0 for code, row in rows if not any(row)} | self._spare
        self._layout = {
            row[level]: (code, bool(level))
            for level in (1, 0)
            for code, row in reversed(rows)
            if code not in self._spare
        }
        # Where this key is first found, some programs see another.
        self._layout[XK.XK_less] = (self._layout[XK.XK_comma][0], True)

    def _on_readable(self, descriptor: int) -> None:
        try:
            self.flush()
        except Exception:
            asyncio.get_running_loop().remove_reader(descriptor)

    def flush(self) -> None:
        """Wait until the X server has carried out all that was sent, and handle its events."""
        self.display.sync()
        while self.display.pending_events():
            event = self.display.next_event()
            if event.type == X.SelectionRequest:
                self._hand_over(event)
            self._on_event(event)
            self.display.flush()

    async def _wait_for(self, wanted: Callable[[Any], bool]) -> bool:
        came = asyncio.Event()
        self._on_event = lambda event: came.set() if wanted(event) else None
        self.flush()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                await came.wait()
        return came.is_set()

    def position(self) -> list[int]:
        pointer = self._root.query_pointer()
        return [pointer.root_x, pointer.root_y]

    async def _until_pointer(self, has_arrived: Callable[[Any], bool]) -> None:
        """Wait for the pointer. The window manager delays each click, and keys would overtake it."""
        give_up_at = time.monotonic() + _ANSWER_SECONDS
        while not has_arrived(self._root.query_pointer()) and time.monotonic() < give_up_at:
            await asyncio.sleep(_POINTER_SECONDS)

    async def move(self, x: int, y: int) -> None:
        self.display.xtest_fake_input(X.MotionNotify, x=x, y=y)
        await self._until_pointer(lambda pointer: (pointer.root_x, pointer.root_y) == (x, y))

    async def set_button(self, button: int, *states: bool) -> None:
        """Press or release a button. The steps are spaced, or Chromium would see no double click."""
        for count, is_down in enumerate(states):
            kind = X.ButtonPress if is_down else X.ButtonRelease
            delay_ms = _CLICK_MS if count else 0
            self.display.xtest_fake_input(kind, button, time=delay_ms)
        if not states[-1]:
            await self._until_pointer(lambda pointer: not pointer.mask & X.Button1Mask << button - 1)

    def keys_down(self) -> list[int]:
        bits = self.display.query_keymap()
        return [code for code in range(256) if bits[code // 8] >> code % 8 & 1]

    def release_everything(self) -> None:
        for code in self.keys_down():
            self.display.xtest_fake_input(X.KeyRelease, code)
        for button in _BUTTONS:
            self.display.xtest_fake_input(X.ButtonRelease, button)
        self.flush()

    async def keycodes(self, keysyms: Iterable[int]) -> list[int]:
        """Return the keycodes to press, in order. A keysym that the layout lacks gets a spare key."""
        codes = []
        for keysym in keysyms:
            code, is_shifted = self._layout.get(keysym) or (await self._lend(keysym), False)
            codes += [self._layout[XK.XK_Shift_L][0], code] if is_shifted else [code]
        return list(dict.fromkeys(codes))

    async def _lend(self, keysym: int) -> int:
        code = next((code for code, lent in self._spare.items() if lent == keysym), 0)
        if not code:
            if (code := next(iter(self._spare))) in self._unread:
                await self._let_program_catch_up()
            self.display.change_keyboard_mapping(code, [(keysym, keysym)])
        del self._spare[code]
        self._spare[code] = keysym
        self._unread.add(code)
        return code

    async def _let_program_catch_up(self) -> None:
        """Wait until the program has read its keys, since a key must keep its meaning until then."""
        protocols, ping = (self.display.get_atom(name) for name in ("WM_PROTOCOLS", "_NET_WM_PING"))
        focus = self.display.get_input_focus().focus
        self.flush()
        has_caught_up = True
        if isinstance(focus, int):
            await asyncio.sleep(_PAUSE_SECONDS)
        elif ping in (focus.get_wm_protocols() or ()):
            stamp = int(time.monotonic() * 1000) & 0x7FFFFFFF
            self._root.change_attributes(event_mask=X.SubstructureNotifyMask)
            data = (32, [ping, stamp, focus.id, 0, 0])
            focus.send_event(events.ClientMessage(window=focus, client_type=protocols, data=data))
            has_caught_up = await self._wait_for(
                lambda event: event.type == X.ClientMessage and stamp in event.data[1]
            )
            self._root.change_attributes(event_mask=X.NoEventMask)
        elif pid := focus.get_full_property(self.display.get_atom("_NET_WM_PID"), Xatom.CARDINAL):
            has_caught_up = await _falls_asleep(pid.value[0])
        else:
            await asyncio.sleep(_PAUSE_SECONDS)
        if not has_caught_up:
            raise ActionError("not_responding", "The window stopped reading keys, so the rest was not typed.")
        self._unread.clear()

    @contextlib.contextmanager
    def holding(self, codes: list[int]) -> Iterator[None]:
        for code in codes:
            self.display.xtest_fake_input(X.KeyPress, code)
        try:
            yield
        finally:
            for code in reversed(codes):
                self.display.xtest_fake_input(X.KeyRelease, code)

    async def press(self, chord: list[int]) -> None:
        with self.holding(await self.keycodes(chord)):
            pass

    async def type(self, keysyms: list[int]) -> None:
        self._read_layout()
        locks = [[XK.XK_Caps_Lock]] if self._root.query_pointer().mask & X.LockMask else []
        for count, chord in enumerate([*locks, *([keysym] for keysym in keysyms), *locks]):
            await self.press(chord)
            if not count % _CHARACTERS_AT_ONCE:
                self.flush()
                await asyncio.sleep(0)

    async def paste(self, text: str, chord: list[int]) -> bool:
        """Paste text through the clipboard, and tell whether a program has asked for it."""
        self._clipboard = text.encode()
        self._window.set_selection_owner(self.display.get_atom("CLIPBOARD"), X.CurrentTime)
        await self.press(chord)
        kinds = self._kinds_of_text()
        return await self._wait_for(lambda event: event.type == X.SelectionRequest and event.target in kinds)

    def _kinds_of_text(self) -> list[int]:
        return [self.display.get_atom(name) for name in ("UTF8_STRING", "text/plain;charset=utf-8")]

    def _hand_over(self, request: Any) -> None:
        place = request.property or request.target
        kinds = self._kinds_of_text()
        if request.target == self.display.get_atom("TARGETS"):
            request.requestor.change_property(place, Xatom.ATOM, 32, [request.target, *kinds])
        elif request.target in kinds:
            request.requestor.change_property(place, request.target, 8, self._clipboard)
        else:
            place = X.NONE
        same = {name: getattr(request, name) for name in ("time", "requestor", "selection", "target")}
        request.requestor.send_event(events.SelectionNotify(property=place, **same))
