"""The rows that ``Documents`` gives for files as people have them."""

import hashlib
import io
import os
import struct
import zlib

import pytest
from cryptography.hazmat.decrepit.ciphers.algorithms import ARC4
from cryptography.hazmat.primitives.ciphers import Cipher
from PIL import Image

from airflow_llm_provider.errors import NoRows
from airflow_llm_provider.sources import Documents
from tests.support.media import SCAN, docx, lines_at, pdf, rows_of, write_files

PADDING = bytes.fromhex("28BF4E5E4E758A4164004E56FFFA01082E2E00B6D0683E802F0CA9FE6453697A")


def locked(text, password):
    """A PDF with the standard security handler, revision 2, whose owner forbids everything."""

    def rc4(key, data):
        return Cipher(ARC4(key), None).encryptor().update(data)

    owner, rights = bytes(32), -64
    key = hashlib.md5((password + PADDING)[:32] + owner + struct.pack("<i", rights) + b"id").digest()[:5]
    content = rc4(hashlib.md5(key + b"\7\0\0\0\0").digest()[:10], lines_at(72, 720, [text]).encode())
    handler = f"<</Filter/Standard/V 1/R 2/P {rights}/O<{owner.hex()}>/U<{rc4(key, PADDING).hex()}>>>"
    return pdf(content.decode("latin-1") + "\n", first=[handler], trailer="/Encrypt 5 0 R/ID[(id)(id)]")


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def paragraph(text):
    return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"


def test_each_kind_of_file_gives_its_text(tmp_path):
    cells = [f"<w:tc>{paragraph(text)}</w:tc>" for text in ("Item", "Price", "Tea", "3")]
    table = f"<w:tbl><w:tr>{cells[0]}{cells[1]}</w:tr><w:tr>{cells[2]}{cells[3]}</w:tr></w:tbl>"
    tracked = "<w:p><w:del><w:r><w:delText>old</w:delText></w:r></w:del><w:ins><w:r><w:t>new</w:t></w:r></w:ins></w:p>"
    page = (
        "<meta charset=iso-8859-1><title>T</title><style>p {}</style><script>if (a<b) steal()</script>"
        "<p>\u201cCaf\xe9\u201d &amp; <b>b</b>old\n  text<p>Two<br>lines<table><tr><td>a<td><td><p>c<tr><td>d</table>"
    )
    files = {
        "COLUMNS.PDF": pdf(lines_at(72, 720, ["left 1", "left 2"]) + lines_at(320, 720, ["right 1", "right 2"])),
        "owner.pdf": locked("Only its owner may print this", b""),
        "page.html": page.encode("cp1252"),
        "rotated.pdf": pdf(lines_at(72, 720, ["one", "two"]), "second", rotate=90),
        "sub/_index.md": "\ufeff# Title\r\nBody",
        "word.docx": docx(paragraph("Before") + table + tracked),
        "\u5831\u544a \u0645.txt": "\u65e5\u672c\u8a9e".encode("utf-16"),
    }
    rows = rows_of(Documents(write_files(tmp_path, files)))
    assert [(row["path"], row["page"], row["text"], row["problem"]) for row in rows] == [
        ("COLUMNS.PDF", 1, "left 1\nleft 2\nright 1\nright 2", None),
        ("owner.pdf", 1, "Only its owner may print this", None),
        ("page.html", None, "T\n\n\u201cCaf\xe9\u201d & bold text\n\nTwo\nlines\n\na | | c\nd", None),
        ("rotated.pdf", 1, "one\ntwo", None),
        ("rotated.pdf", 2, "second", None),
        ("sub/_index.md", None, "# Title\nBody", None),
        ("word.docx", None, "Before\n\nItem | Price\nTea | 3\n\nnew", None),
        ("\u5831\u544a \u0645.txt", None, "\u65e5\u672c\u8a9e", None),
    ]


def test_markup_neither_hides_text_nor_changes_a_number(tmp_path):
    files = {"a.html": "<ruby>K<rt>kan</ruby> after<p>more", "b.html": "10<sup>6</sup> m<sup>2</sup>, 5 <sup>1</sup>"}
    assert [row["text"] for row in rows_of(Documents(write_files(tmp_path, files)))] == [
        "K after\n\nmore",
        "10^6 m2, 5 1",
    ]


def test_lines_keep_their_order_however_a_page_is_turned(tmp_path):
    turns = ["1 0 0 1", "0 1 -1 0", "-1 0 0 -1", "0 -1 1 0"]
    pages = [f"{turn} 300 400 cm " + lines_at(0, 0, ["one line", "another", "the last"]) for turn in turns]
    write_files(tmp_path, {f"{angle}.pdf": pdf(*pages, rotate=angle) for angle in (0, 90, 180, 270)})
    assert [row["text"] for row in rows_of(Documents(tmp_path))] == ["one line\nanother\nthe last"] * 16


def test_litter_is_left_out_and_other_kinds_are_named(tmp_path, caplog):
    litter = [".DS_Store", "~$report.docx", "Thumbs.db", "__MACOSX/._a.txt", ".git/a.txt", "_results/a.txt"]
    folder = write_files(tmp_path, dict.fromkeys([*litter, "README.md", "b/c.TXT", "old.doc", "sums.xlsx"], "x"))
    assert [row["path"] for row in rows_of(Documents(folder))] == ["README.md", "b/c.TXT"]
    assert "2 file(s) are of a kind that isn't read" in caplog.text
    assert "are left out: 'old.doc', 'sums.xlsx'." in caplog.text
    assert [row["path"] for row in rows_of(Documents(f"{folder}/**/*.txt"))] == ["b/c.TXT"]
    assert [row["path"] for row in rows_of(Documents(f"{folder}/b/c.TXT"))] == ["c.TXT"]
    with pytest.raises(NoRows, match=r"no file in .* that Documents reads .* left out: 'old.doc'"):
        rows_of(Documents(f"{folder}/*.doc"))


def test_a_bad_file_is_one_row_that_says_why(tmp_path):
    bomb = bytearray(docx(paragraph("a")))
    struct.pack_into("<I", bomb, bomb.index(b"PK\1\2") + 24, 2 << 30)
    wide = bytearray(saved(Image.new("L", (1, 1)), "PNG"))
    struct.pack_into(">II", wide, 16, 20_000, 20_000)
    struct.pack_into(">I", wide, 29, zlib.crc32(wide[12:29]))
    files = {
        "bomb.docx": (bomb, "limit of 1 GiB when it is unpacked"),
        "cut.pdf": (pdf("one", "two")[:200], "is damaged"),
        "empty.pdf": (b"", "is damaged"),
        "huge.pdf": (b"", "limit of 1 GiB for a file"),
        "latin.txt": ("caf\xe9".encode("latin-1"), "is not UTF-8 text: it holds the byte 0xe9"),
        "locked.docx": (b"\xd0\xcf\x11\xe0" + bytes(600), "is locked with a password"),
        "locked.pdf": (locked("secret", b"password"), "is locked with a password"),
        "long.pdf": (pdf(*[""] * 20_001), "limit of 20,000 pages"),
        "long.txt": (b"", "limit of 60 MiB of text"),
        "pasted.docx": (docx("", **{"word/media/1.png": "x"}), "holds only pictures"),
        "text.docx": ("no archive", "is damaged"),
        "text.png": ("no image", "is damaged"),
        "wide.png": (wide, "limit of 250,000,000 pixels"),
        os.fsdecode(b"\xff.txt"): ("text", "has a name that isn't UTF-8"),
    }
    write_files(tmp_path, {name: data for name, (data, _) in files.items()} | {"good.pdf": pdf("good")})
    os.truncate(tmp_path / "huge.pdf", 2 << 30)
    os.truncate(tmp_path / "long.txt", 61 << 20)
    rows = rows_of(Documents(tmp_path, images=True))
    assert [row["text"] for row in rows if not row["problem"]] == ["good"]
    for row, (_, said) in zip([row for row in rows if row["problem"]], files.values(), strict=True):
        assert row["problem"].startswith(row["path"])
        assert said in row["problem"]


def test_scans_need_images_and_blank_pages_are_skipped(tmp_path):
    upright = Image.Exif()
    upright[0x0112] = 6
    grey = Image.new("I;16", (40, 20), 0x8000)
    files = {
        "a.pdf": pdf("typed", SCAN, "", SCAN + lines_at(9, 9, ["Scanned by an app"]), rotate=90),
        "clear.png": saved(Image.new("RGBA", (3200, 800)), "PNG"),
        "fax.tif": saved(grey, "TIFF", save_all=True, append_images=[grey]),
        "photo.jpg": saved(Image.new("RGB", (40, 20)), "JPEG", exif=upright),
    }
    problems = [row["problem"] for row in rows_of(Documents(write_files(tmp_path, files)))]
    assert [problem and problem.partition(". To read")[0] for problem in problems] == [
        None,
        "a.pdf has a scan or a picture as page 2",
        "",
        "a.pdf has a scan or a picture as page 4",
        *(f"{name} is an image" for name in list(files)[1:]),
    ]
    rows = rows_of(Documents(tmp_path, images=True))
    assert [row["problem"] for row in rows] == [None, None, "", *[None] * 5]
    assert [row["page"] for row in rows] == [1, 2, 3, 4, None, 1, 2, None]
    images = [Image.open(io.BytesIO(row["image"])).convert("L") for row in rows if row["image"]]
    assert [image.size for image in images] == [*[(1600, 1237)] * 3, (1600, 400), (40, 20), (40, 20), (20, 40)]
    assert [image.getpixel((0, 0)) for image in images[3:]] == [255, 128, 128, 0]
