"""Makes documents, recordings and a tokenizer for tests and benchmarks."""

import io
import random
import zipfile
from pathlib import Path

import av
import numpy as np
import pyarrow as pa

from airflow_llm_provider.sources.opening import Surroundings, open_source
from airflow_llm_provider.sources.roles import PROBLEM
from airflow_llm_provider.sources.spec import parse_source
from airflow_llm_provider.sources.tables import read_batches
from airflow_llm_provider.storage import Storage

#: As a page's content, these draw a picture over all of it.
SCAN = "q 612 0 0 792 0 0 cm /Scan Do Q\n"


def lines_at(x, y, lines, size=11):
    """The content of a page with these lines of text."""
    return f"BT /F {size} Tf {size * 1.2} TL {x} {y} Td " + " ".join(f"({line}) Tj T*" for line in lines) + " ET\n"


def pdf(*pages, rotate=0, trailer="", first=()):
    """A PDF whose pages are each a line of text, or a content stream. `first` are objects from number 5 on."""
    start = 5 + len(first)
    kids = " ".join(f"{start + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        "<</Subtype/Image/Width 2/Height 1/ColorSpace/DeviceGray/BitsPerComponent 8/Length 2>>stream\n0z\nendstream",
        *first,
    ]
    for index, page in enumerate(pages):
        content = page if page.endswith("\n") or not page else lines_at(72, 720, [page])
        objects += [
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Rotate {rotate}/Contents {start + 2 * index + 1} 0 R"
            "/Resources<</Font<</F 3 0 R>>/XObject<</Scan 4 0 R>>>>>>",
            f"<</Length {len(content)}>>stream\n{content}\nendstream",
        ]
    text, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    end = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(text)}\n%%EOF\n"
    return (text + table + end).encode("latin-1")


def docx(body, **others):
    """A Word file with this WordprocessingML in its body."""
    namespace = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", f"<w:document {namespace}><w:body>{body}</w:body></w:document>")
        for name, data in others.items():
            archive.writestr(name, data)
    return file.getvalue()


def bursts(*seconds, rate=16_000):
    """Samples of a tone and of silence in turn, for so many seconds each."""
    tone = [
        8000 * np.sin(np.arange(int(each * rate)) * (2765 / rate)) * (1 - at % 2) for at, each in enumerate(seconds)
    ]
    return np.concatenate(tone).astype(np.int16)


def write_sound(path, samples, rate=16_000, layout="mono", repeat=1):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    codec = {".wav": "pcm_s16le", ".flac": "flac", ".ogg": "libopus", ".mp3": "mp3", ".m4a": "aac"}[path.suffix.lower()]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, layout=layout)
        for _ in range(repeat):
            frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="s16", layout="mono")
            frame.rate = rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def write_files(folder, files):
    for name, data in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return str(folder)


def rows_of(spec, storage=None):
    """All the rows of a source, with each one's problem under `problem`."""
    source = open_source(parse_source(spec), Surroundings(storage=storage or Storage()))
    rows = pa.Table.from_batches(read_batches(source)).to_pylist()
    source.tidy()
    return [{"problem" if name == PROBLEM.name else name: value for name, value in row.items()} for row in rows]


def word_tokenizer(folder):
    """Save a tokenizer that counts each word, and each run of punctuation, as one token."""
    model = '{"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}'
    definition = (
        f'{{"version": "1.0", "added_tokens": [], "pre_tokenizer": {{"type": "Whitespace"}}, "model": {model}}}'
    )
    return write_files(folder, {"tokenizer.json": definition})


def paragraphs(count, seed=0, sentences=(1, 6)):
    chance = random.Random(seed)

    def sentence():
        return " ".join(f"w{chance.randrange(5000)}" for _ in range(chance.randint(4, 16))).capitalize() + "."

    return [" ".join(sentence() for _ in range(chance.randint(*sentences))) for _ in range(count)]
