"""Pictures of the screen."""

import hashlib
import io

from PIL import Image, ImageGrab
from Xlib.display import Display

from keyvm.protocol import helper_methods
from keyvm.protocol.desktop import DISPLAY
from keyvm.protocol.messages import Fields, Message


def size_of(display: Display) -> tuple[int, int]:
    geometry = display.screen().root.get_geometry()
    return geometry.width, geometry.height


def grab(display: Display) -> Image.Image:
    """Take a picture of the screen, with the pointer drawn in."""
    frame = ImageGrab.grab(xdisplay=DISPLAY)
    cursor = display.xfixes_get_cursor_image(display.screen().root)
    if cursor.width and cursor.height:
        pixels = b"".join(pixel.to_bytes(4, "little") for pixel in cursor.cursor_image)
        arrow = Image.frombytes("RGBA", (cursor.width, cursor.height), pixels, "raw", "BGRa")
        frame.paste(arrow, (cursor.x - cursor.xhot, cursor.y - cursor.yhot), arrow)
    return frame


def enlarged(frame: Image.Image, region: tuple[int, int, int, int]) -> Image.Image:
    """Return a region of the frame, enlarged as far as fits the screen."""
    part = frame.crop(region)
    factor = min(frame.width / part.width, frame.height / part.height)
    return part.resize((round(part.width * factor), round(part.height * factor)), Image.Resampling.BICUBIC)


def encoded(frame: Image.Image, options: helper_methods.ImageFormat) -> Message:
    file = io.BytesIO()
    kind = options["format"]
    frame.save(file, kind, **({"quality": options["quality"]} if kind == "jpeg" else {"compress_level": 1}))
    return Message({"format": kind, "width": frame.width, "height": frame.height}, file.getvalue())


def shows(frame: Image.Image, regions: list[Fields]) -> bool:
    return all(
        hashlib.sha256(frame.crop(tuple(one["region"])).convert("RGBA").tobytes()).hexdigest()
        == one["sha256"]
        for one in regions
    )
