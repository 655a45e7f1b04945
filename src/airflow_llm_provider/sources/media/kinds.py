"""How documents and recordings differ: their files, their parsers and their columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version

import pyarrow as pa

from airflow_llm_provider.errors import needs_extra
from airflow_llm_provider.sources.media.pieces import DOCUMENT_BYTES, RECORDING_BYTES, Order, Piece
from airflow_llm_provider.sources.roles import AUDIO, IMAGE, PROBLEM

#: It can't crash or hang, so it needs no process.
PLAIN_TEXT = "text:plain"
# Raise this whenever a file would now give other pieces.
_VERSION = 1


@dataclass(frozen=True)
class Kind:
    name: str
    schema: pa.Schema
    #: The parser for each extension.
    parsers: Mapping[str, str]
    order: Order
    #: The versions of all that parses.
    versions: list[str]
    file_bytes: int
    bundle_bytes: int
    #: About how large a piece's picture or sound will be. It is None if pieces have neither.
    media_bytes: Callable[[Piece], float] | None


def documents(images: bool) -> Kind:
    parsers = {
        "pdf:pages": "pdf",
        "text:word": "docx",
        "text:html": "html htm xhtml",
        PLAIN_TEXT: "txt text md markdown rst",
        "pictures:frames": "png jpg jpeg webp gif bmp tif tiff",
    }
    columns = [("path", pa.string()), ("page", pa.int64()), ("text", pa.string()), *[IMAGE] * images, PROBLEM]
    return Kind(
        "Documents",
        pa.schema(columns),
        _by_extension(parsers),
        Order(images=images),
        _versions("documents", "Documents", "pypdfium2", "pillow", "mammoth", "w3lib"),
        DOCUMENT_BYTES,
        64 << 20,
        (lambda piece: 250_000) if images else None,
    )


def recordings(seconds: float) -> Kind:
    return Kind(
        "Recordings",
        pa.schema([("path", pa.string()), ("start", pa.float64()), ("end", pa.float64()), AUDIO, PROBLEM]),
        _by_extension({"sound:pieces": "wav flac ogg oga opus mp3 m4a aac mp4 webm"}),
        Order(seconds=seconds),
        _versions("audio", "Recordings", "av", "numpy"),
        RECORDING_BYTES,
        256 << 20,
        lambda piece: 12_000 * ((piece.end or 0) - (piece.start or 0)),
    )


def _by_extension(parsers: Mapping[str, str]) -> dict[str, str]:
    return {f".{extension}": parser for parser, extensions in parsers.items() for extension in extensions.split()}


def _versions(extra: str, source: str, *packages: str) -> list[str]:
    with needs_extra(extra, source):
        return [str(_VERSION), *map(version, packages)]
