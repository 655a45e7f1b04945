"""Reads text, HTML and Word files. A table's row becomes a line, with a bar between its cells."""

import re
import zipfile
from html.parser import HTMLParser
from typing import IO

from w3lib.encoding import html_body_declared_encoding, read_bom

from airflow_llm_provider.sources.media.pieces import (
    TEXT_BYTES,
    UNPACKED_BYTES,
    Order,
    Pieces,
    Unreadable,
    past_limit,
    text_piece,
)

_UNSEEN = {"script", "style", "template", "noscript", "svg", "rt"}
_LINES = {"br", "div", "li", "tr", "dt", "dd", "option", "caption", "figcaption", "summary"}
_PARAGRAPHS = re.compile(
    "p|h[1-6]|title|table|[uod]l|pre|blockquote|hr|section|article|header|footer|nav|aside|main|figure|form|address"
)


def plain(file: IO[bytes], order: Order) -> Pieces:
    yield text_piece(_decoded(_whole(file), None)), None


def html(file: IO[bytes], order: Order) -> Pieces:
    data = _whole(file)
    yield text_piece(_Visible(_decoded(data, html_body_declared_encoding(data))).text()), None


def word(file: IO[bytes], order: Order) -> Pieces:
    import mammoth  # The task's own process reads plain text, and needn't load this.

    if file.read(4) == b"\xd0\xcf\x11\xe0":
        raise Unreadable("is locked with a password, or has Word's old format. Save it as .docx, without a password.")
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > UNPACKED_BYTES:
            raise past_limit(f"{UNPACKED_BYTES >> 30} GiB when it is unpacked")
    page = mammoth.convert_to_html(file, convert_image=lambda image: [], include_embedded_style_map=False).value
    # Each note ends in an arrow that leads back to its place.
    text = _Visible(re.sub(r'<a href="#(foot|end)note-ref-\d+">↑</a>', "", page)).text()
    if not text and any("media/" in name for name in archive.namelist()):
        raise Unreadable("holds only pictures. Save it as a PDF, and read that with images=True.")
    yield text_piece(text), None


def _whole(file: IO[bytes]) -> bytes:
    if len(data := file.read(TEXT_BYTES + 1)) > TEXT_BYTES:
        raise past_limit(f"{TEXT_BYTES >> 20} MiB of text")
    return data


def _decoded(data: bytes, declared: str | None) -> str:
    marked, mark = read_bom(data)
    try:
        text = data[len(mark or b"") :].decode(encoding := marked or declared or "utf-8")
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise Unreadable(f"is not {encoding.upper()} text: it holds the byte {byte:#04x}. Save it as UTF-8.") from None
    if "\0" in text:
        raise Unreadable("is not text: it holds the byte 0x00. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


class _Visible(HTMLParser):
    """Gathers what a reader of the page would see."""

    def __init__(self, page: str) -> None:
        super().__init__()
        self._texts: list[str] = []
        #: The line breaks, or else the space, that are due before the next text.
        self._breaks, self._space = 0, ""
        self._unseen: list[str] = []
        self._in_cell = self._in_pre = self._has_cell = False
        self.feed(page)
        self.close()

    def text(self) -> str:
        return "".join(self._texts)

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag in _UNSEEN:
            self._unseen.append(tag)
        elif tag in ("td", "th"):
            if self._has_cell:
                self._space = " "
                self._write("|")
            self._in_cell = self._has_cell = True
            self._space = " "
        elif tag == "sup" and self._follows_a_digit():
            self._write("^")  # Otherwise a power or a note's number would become more digits of the number before it.
        else:
            self._part(tag, opens=True)

    def handle_endtag(self, tag: str) -> None:
        if (ended := "rt" if tag == "ruby" else tag) in self._unseen:  # An rt needs no end tag of its own.
            del self._unseen[self._unseen.index(ended) :]
        self._part(tag, opens=False)

    def handle_data(self, data: str) -> None:
        if self._unseen:
            return
        text = data if self._in_pre else " ".join(data.split())
        if data[:1].isspace() and not self._in_pre:
            self._space = " "
        if text:
            self._write(text)
            self._space = " " if data[-1].isspace() and not self._in_pre else ""

    def _follows_a_digit(self) -> bool:
        return not (self._unseen or self._breaks or self._space) and "".join(self._texts[-1:])[-1:].isdigit()

    def _part(self, tag: str, *, opens: bool) -> None:
        if tag in ("tr", "table"):
            self._in_cell = self._has_cell = False
        elif tag == "pre":
            self._in_pre = opens
        breaks = 2 if _PARAGRAPHS.fullmatch(tag) else int(tag in _LINES)
        if breaks and self._in_cell:
            self._space = " "
        else:
            self._breaks = max(self._breaks, breaks)

    def _write(self, text: str) -> None:
        self._texts += ["\n" * self._breaks or self._space, text] if self._texts else [text]
        self._breaks = 0
