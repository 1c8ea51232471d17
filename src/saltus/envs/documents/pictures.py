"""Renders pages as PNG files. `size` is the most pixels on the longer side."""

import io
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from saltus.errors import SaltusError, describe

if TYPE_CHECKING:
    import PIL.Image


def as_png(picture: "PIL.Image.Image", size: int) -> bytes:
    from PIL import Image

    if picture.mode.startswith("I"):  # A 16-bit scan, which converting would clip to white.
        picture = picture.convert("I").point(lambda level: level / 257)
    paper = Image.new("RGBA", picture.size, "white")
    page = Image.alpha_composite(paper, picture.convert("RGBA")).convert("RGB")
    page.thumbnail((size, size), Image.Resampling.LANCZOS)
    buffer = io.BytesIO()
    page.save(buffer, "PNG")
    return buffer.getvalue()


def render_scan(path: Path, size: int) -> bytes:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as picture:
            if picture.format == "TIFF" and getattr(picture, "n_frames", 1) > 1:
                raise SaltusError(f"{path} holds several pages; save each as a file of its own")
            return as_png(ImageOps.exif_transpose(picture), size)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise SaltusError(f"{path} cannot be read as a picture ({describe(error)}); save it again") from None


def render_text(text: str, size: int) -> bytes:
    """Render text on a square page, in the largest font that fits."""
    from PIL import Image, ImageDraw, ImageFont

    page, margin = Image.new("L", (size, size), "white"), size // 24
    pen, room = ImageDraw.Draw(page), size - 2 * margin
    height = max(1, min(size // 4, int(room / (0.6 * len(text) + 1) ** 0.5)))
    while True:
        font, width = ImageFont.load_default(height), max(1, int(room / (0.55 * height)))
        lines = "\n".join(textwrap.fill(line, width) for line in text.splitlines())
        if height == 1 or max(pen.textbbox((0, 0), lines, font, spacing=0)[2:]) <= room:
            break
        height = height * 9 // 10
    pen.text((margin, margin), lines, "black", font, spacing=0)
    return as_png(page, size)
