"""A program that scales the picture on its stdin, and prints one line of JSON and then the result.

Its arguments are the longest edge in pixels, and the folder of the agent's own copy of Pillow.
"""

import io
import json
import resource
import sys
from typing import Any

# Models take pictures of up to 5 MB as base64.
_MAX_BYTES = 3 << 20
_MAX_PIXELS = 90_000_000
_MEMORY_BYTES = 1 << 30
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "ICO")
_ORIENTATION = 0x0112
_TURNED = (5, 6, 7, 8)


def _encode(picture: Any, kind: str) -> bytes:
    from PIL import Image

    if kind == "JPEG" and picture.mode == "RGBA":
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    picture.save(encoded := io.BytesIO(), kind, quality=85, compress_level=3)
    return encoded.getvalue()


def _scale(edge: int) -> tuple[dict[str, object], bytes]:
    from PIL import Image, ImageOps

    Image.MAX_IMAGE_PIXELS = _MAX_PIXELS // 2
    picture: Any = Image.open(sys.stdin.buffer, formats=_FORMATS)
    kind = "JPEG" if picture.format in ("JPEG", "MPO") else "PNG"
    is_turned = picture.getexif().get(_ORIENTATION) in _TURNED
    width, height = picture.size[::-1] if is_turned else picture.size
    picture.draft(None, (edge, edge))
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):
        # A plain conversion would clip all that is brighter than 255.
        brightest = (picture := picture.convert("F")).getextrema()[1] or 1
        picture = picture.point(lambda value: value * (255 / brightest))
    picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    picture.thumbnail((edge, edge))
    data = _encode(picture, kind)
    while len(data) > _MAX_BYTES:
        if kind == "JPEG":
            picture = picture.reduce(2)
        data = _encode(picture, kind := "JPEG")
    size = {"width": picture.width, "height": picture.height}
    return {"format": kind.lower(), "original_width": width, "original_height": height, **size}, data


def main(edge: str, libraries: str) -> None:
    sys.path.append(libraries)
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    try:
        fields, data = _scale(int(edge))
    except Exception as error:
        is_unknown = type(error).__name__ == "UnidentifiedImageError"
        fields = {
            "problem": f"it is none of {', '.join(_FORMATS)}" if is_unknown else str(error) or repr(error)
        }
        data = b""
    sys.stdout.buffer.write(json.dumps(fields).encode() + b"\n" + data)


if __name__ == "__main__":
    main(*sys.argv[1:])
