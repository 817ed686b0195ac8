"""From key names and characters to keysyms."""

from Xlib import XK

XK.load_keysym_group("xf86")
XK.load_keysym_group("xkb")

_UNICODE = 0x01000000
_OF_CONTROLS = {"\n": XK.XK_Return, "\r": XK.XK_Return, "\t": XK.XK_Tab}
_NAMES = {name[3:].replace("_", "").lower(): value for name, value in vars(XK).items() if name[:3] == "XK_"}
_ALIASES = {
    **dict.fromkeys(("ctrl", "control"), "controll"),
    **dict.fromkeys(("super", "cmd", "command", "meta", "win", "windows"), "superl"),
    **dict.fromkeys(("alt", "option"), "altl"),
    **{f"arrow{side}": side for side in ("up", "down", "left", "right")},
    "shift": "shiftl",
    "enter": "return",
    "esc": "escape",
    "del": "delete",
    "ins": "insert",
    "pgup": "pageup",
    "pgdn": "pagedown",
}


def of_character(character: str) -> int:
    """Return the keysym of a character. Raise ValueError if no key types it."""
    if character in _OF_CONTROLS:
        return int(_OF_CONTROLS[character])
    if (point := ord(character)) < 0x20 or 0x7F <= point < 0xA0:
        raise ValueError(f"U+{point:04X} is a control character, which no key types")
    return point if point < 0x100 else _UNICODE + point


def _of_name(name: str) -> int:
    if len(name) == 1:
        return of_character(name)
    plain = name.replace("_", "").lower()
    if keysym := XK.string_to_keysym(name) or _NAMES.get(_ALIASES.get(plain, plain)):
        return int(keysym)
    raise ValueError(
        f"there is no key {name[:40]!r}; keys have names such as Return, Page_Down, F5 and ctrl+s"
    )


def of_chord(chord: str) -> list[int]:
    """Return the keysyms, or raise ValueError. People write ctrl+A for ctrl+a, so only `shift` shifts."""
    names = [*chord[:-1].split("+")[:-1], "+"] if chord == "+" or chord.endswith("++") else chord.split("+")
    return [_of_name(name.lower() if len(name) == 1 and len(names) > 1 else name) for name in names]
