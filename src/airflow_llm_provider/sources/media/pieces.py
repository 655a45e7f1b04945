"""What the task and its parsers say to each other, and the limits that both keep to."""

from collections.abc import Callable, Iterator

import msgspec

DOCUMENT_BYTES, RECORDING_BYTES = 1 << 30, 8 << 30
#: Of a text or HTML file, and of all the text in any other.
TEXT_BYTES = 60 << 20
PAGES = 20_000
PIXELS = 250_000_000
UNPACKED_BYTES = 1 << 30
HOURS = 48
FILES = 1_000_000
PARSER_MEMORY = 4 << 30

NEEDS_IMAGES = "To read it with a vision model, write Documents(..., images=True)."


class Unreadable(Exception):
    """A file can't be read. The message follows the file's name, as in "is locked with a password"."""


class Piece(msgspec.Struct, omit_defaults=True, gc=False):
    """One row of a file."""

    page: int | None = None
    text: str | None = None
    start: float | None = None
    end: float | None = None
    #: It follows the file's name, and is "" if there is nothing to ask.
    problem: str | None = None
    media: bytes | None = None


class Order(msgspec.Struct, frozen=True, gc=False):
    """What a parser is to do with a file."""

    #: The module and the function that read it.
    parser: str = ""
    images: bool = False
    seconds: float = 0
    #: The range of the pieces that are wanted, and whether with their pictures or sound.
    start: int = 0
    stop: int | None = None
    with_media: bool = False


class Reply(msgspec.Struct, gc=False):
    pieces: list[Piece]
    is_last: bool = False
    problem: str | None = None


#: A parser yields each piece with a function that makes its picture or sound, since that is most of the work.
Pieces = Iterator[tuple[Piece, Callable[[], bytes] | None]]


def past_limit(what: str) -> Unreadable:
    return Unreadable(f"is past the limit of {what}. Split it, or leave it out.")


def text_piece(text: str) -> Piece:
    return Piece(text=text, problem=None if text.strip() else "")
