"""Turns an image's bytes into a form that every provider takes."""

import base64
import io
import math

from PIL import Image, ImageOps

from nightdesk.shared.model.images import UnreadableError

MAX_PIXELS = 50_000_000
SHOWN_PIXELS = 1_150_000
SHOWN_EDGE = 1568
SHOWN_BYTES = 700_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def data_url(content: bytes) -> str:
    """Return the image as a data URL. The same bytes always give the same URL, so that provider caches still hit."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            scale = min(1, SHOWN_EDGE / max(image.size), math.sqrt(SHOWN_PIXELS / (image.width * image.height)))
            plain = image.format in ("PNG", "JPEG") and image.mode != "CMYK" and not image.getexif()
            if plain and scale == 1 and len(content) <= SHOWN_BYTES:
                return _url(str(image.format).lower(), content)
            return _url("jpeg", _reduced(image, scale))
    except Image.DecompressionBombError:
        raise UnreadableError(f"it has more than {MAX_PIXELS // 10**6} million pixels") from None
    except Exception:  # a damaged file can make a decoder raise anything
        raise UnreadableError("it is damaged, or is not PNG, JPEG, WebP or GIF") from None


def _reduced(image: Image.Image, scale: float) -> bytes:
    """Return a scaled JPEG of the image: upright, on white, and without the camera's metadata."""
    image = ImageOps.exif_transpose(image).convert("RGBA")
    image = image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))))
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=image)
    for quality in (90, 70, 40, 10):
        flat.save(buffer := io.BytesIO(), "JPEG", quality=quality)
        if buffer.tell() <= SHOWN_BYTES:
            break
    return buffer.getvalue()


def _url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
