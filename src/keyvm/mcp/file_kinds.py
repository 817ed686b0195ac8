"""Telling text from pictures and other files, by their first bytes."""

import contextlib

import puremagic

from keyvm.mcp import text

PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/bmp", "image/x-ms-bmp", "image/tiff")


def binary_kind(start: bytes) -> tuple[str, str] | None:
    """Return the media type and the name of a file that is not text. Latin-1 and its like are text."""
    is_pdf = start.startswith(b"%PDF-")
    if b"\0" not in start and text.is_utf8(text.without_cut_end(start)) and not is_pdf:
        return None
    with contextlib.suppress(puremagic.PureError, ValueError):
        if start.startswith((b"\xff\xfe", b"\xfe\xff")):
            return "text/plain", "text in UTF-16, which iconv can convert"
        # A short signature may be how a text happens to begin.
        if (best := next(iter(puremagic.magic_string(start)), None)) and (b"\0" in start or is_pdf):
            return best.mime_type, best.name
    return ("application/octet-stream", "binary data") if b"\0" in start else None
