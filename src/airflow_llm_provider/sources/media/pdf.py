"""Reads the pages of a PDF with PDFium, the library behind Chrome's viewer."""

import math
import statistics
from contextlib import closing
from functools import partial
from typing import IO, Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from airflow_llm_provider.sources.media.pictures import LONG_SIDE, as_jpeg
from airflow_llm_provider.sources.media.pieces import NEEDS_IMAGES, PAGES, Order, Piece, Pieces, Unreadable, past_limit

# A scanner or an archive stamps a few words on a page that is otherwise a picture.
_STAMP_CHARACTERS, _COVERED = 40, 0.8
# An empty page may still have a background and some rules. Letters that are drawn as shapes are many more.
_SHAPES_ON_A_BLANK_PAGE = 20


def pages(file: IO[bytes], order: Order) -> Pieces:
    try:
        document = pdfium.PdfDocument(file)
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Unreadable("is locked with a password. Save a copy without one.") from None
        raise
    with document:
        if len(document) > PAGES:
            raise past_limit(f"{PAGES:,} pages")
        document.init_forms()
        for index in range(len(document)):
            if document.formenv:  # What is filled into a form becomes part of the page's text.
                with closing(document[index]) as page:
                    page.flatten()
            with closing(document[index]) as page:
                piece = _piece(page, index + 1, order.images)
                yield piece, partial(_picture, page) if order.images and piece.problem is None else None


def _piece(page: Any, number: int, images: bool) -> Piece:
    text = _text(page).replace("\r\n", "\n")
    # PDFium marks with these a hyphen that breaks a word at the end of a line.
    text = text.replace("\ufffe", "").replace("\x02", "").replace("\0", "")
    if len(text.strip()) >= _STAMP_CHARACTERS:
        return Piece(number, text)
    pictures = [each.get_bounds() for each in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])]
    if text.strip():
        covered = sum((right - left) * (top - bottom) for left, bottom, right, top in pictures)
        is_picture = covered >= _COVERED * page.get_width() * page.get_height()
    elif not (is_picture := bool(pictures) or sum(1 for _ in page.get_objects()) > _SHAPES_ON_A_BLANK_PAGE):
        return Piece(number, "", problem="")
    scanned = f"has a scan or a picture as page {number}. {NEEDS_IMAGES}"
    return Piece(number, text, problem=scanned if is_picture and not images else None)


def _text(page: Any) -> str:
    """Read the page with most of its letters upright. Otherwise PDFium can give the lines in reverse."""
    with closing(page.get_textpage()) as layer:
        count, shown = layer.count_chars(), page.get_rotation()
        letters = (at for at in range(0, count, count // 12 + 1) if not raw.FPDFText_IsGenerated(layer, at))
        turns = [round(-math.degrees(raw.FPDFText_GetCharAngle(layer, at)) / 90) % 4 for at in letters]
        if not turns or (upright := 90 * statistics.mode(turns)) == shown:
            return str(layer.get_text_range())
    page.set_rotation(upright)
    with closing(page.get_textpage()) as layer:
        text = str(layer.get_text_range())
    page.set_rotation(shown)
    return text


def _picture(page: Any) -> bytes:
    # PDFium rounds the size up.
    return as_jpeg(page.render(scale=(LONG_SIDE - 0.01) / max(page.get_size()), rev_byteorder=True).to_pil())
