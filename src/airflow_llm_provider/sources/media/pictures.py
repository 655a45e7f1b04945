"""Reads image files, and gives every picture the size and the format that a vision model takes."""

import io
from functools import partial
from typing import IO

from PIL import Image, ImageOps, UnidentifiedImageError

from airflow_llm_provider.sources.media.pieces import (
    NEEDS_IMAGES,
    PAGES,
    PIXELS,
    Order,
    Piece,
    Pieces,
    Unreadable,
    past_limit,
)

LONG_SIDE = 1600

Image.MAX_IMAGE_PIXELS = None  # This process keeps to its own limit.


def frames(file: IO[bytes], order: Order) -> Pieces:
    """Yield the image, or each page of a TIFF file that has several, as a fax or a scanner makes them."""
    if not order.images:
        raise Unreadable(f"is an image. {NEEDS_IMAGES}")
    try:
        image = Image.open(file, formats=["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
    except UnidentifiedImageError:
        raise ValueError("it is no image") from None
    if (count := getattr(image, "n_frames", 1) if image.format == "TIFF" else 1) > PAGES:
        raise past_limit(f"{PAGES:,} pages")
    for index in range(count):
        image.seek(index)
        if image.width * image.height > PIXELS:
            raise past_limit(f"{PIXELS:,} pixels")
        yield Piece(index + 1 if count > 1 else None, ""), partial(_upright, image)


def _upright(image: Image.Image) -> bytes:
    image.draft("RGB", (LONG_SIDE, LONG_SIDE))
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Converting would make all but the darkest of 16 bits white.
        image = image.convert("I").point(lambda value: value / 256)
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((LONG_SIDE, LONG_SIDE))
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return as_jpeg(image)


def as_jpeg(image: Image.Image) -> bytes:
    image.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=90, comment=b"")
    return file.getvalue()
