"""python -m benchmarks.documents [NAME ...] [--size N]: documents and recordings, on an otherwise idle machine.

The targets are in brackets. Each case's own help says what its size counts.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.harness import HERE, job_for, measure, our_command, stats
from tests.support.media import bursts, lines_at, paragraphs, pdf, word_tokenizer, write_files, write_sound

STEPS = [sys.executable, HERE / "drivers/document_steps.py"]


@contextlib.contextmanager
def simulated(seconds_for_a_text=0):
    with subprocess.Popen([*STEPS, "engine", str(seconds_for_a_text)], stdout=subprocess.PIPE) as engine:
        try:
            yield f"http://127.0.0.1:{int(engine.stdout.readline())}"
        finally:
            engine.kill()


def beside_a_bare_pool(folder, files, images):
    pages = [lines_at(40, 760, paragraphs(55, seed, (1, 1)), size=9) for seed in range(10)]
    write_files(folder, dict.fromkeys((f"{number}.pdf" for number in range(files)), pdf(*pages)))
    speeds = {}
    for step in ("bare_pool", "our_parsers"):
        rows, seconds = subprocess.check_output([*STEPS, step, folder, str(images)]).split()
        assert int(rows) == 10 * files
        speeds[step] = int(rows) / float(seconds)
        yield f"pages a second, {step.replace('_', ' ')}", speeds[step]
    yield "ours as a share of the bare pool [0.8]", speeds["our_parsers"] / speeds["bare_pool"]


def parsing(folder, size=2000):
    """PDFs of ten full pages, for their text."""
    return beside_a_bare_pool(folder, size, images=False)


def rendering(folder, size=100):
    """PDFs of ten full pages, with images=True."""
    return beside_a_bare_pool(folder, size, images=True)


def index_job(folder, url, destination, tokens):
    source = {"kind": "chunks", "source": {"kind": "documents", "url": f"{folder}/in"}, "tokens": tokens}
    job = job_for(url, "", destination, mode="embedding", prompt="${text}") | {"source": source}
    job["engine"]["tokenizer"] = word_tokenizer(folder / "tokenizer")
    return our_command(job, folder)


def write_texts(folder, count, length):
    for number in range(count):
        write_files(folder / "in", {f"{number // 1000}/{number}.txt": "\n\n".join(paragraphs(length, number))})


def embedding(folder, size=5000):
    """Documents of about 20 chunks, on an engine that takes no time, and on one that embeds 5,000 a second."""
    write_texts(folder, size, 40)
    for name, seconds in (("an instant engine", 0), ("an engine of 5,000", 1 / 5000)):
        speeds, results = [], folder / f"out-{seconds}"
        for driver in ("ours", "bare loop"):
            with simulated(seconds) as url:
                bare = [*STEPS, "bare_loop", url, results]
                wall = measure(index_job(folder, url, results, 128) if driver == "ours" else bare)["wall"]
                found = stats(url)
            speeds.append(found["rows"] / (found["last"] - found["first"]))
            yield f"rows a second from first to last request, {name}, {driver}", speeds[-1]
            yield f"seconds in all, {name}, {driver}", wall
        yield f"ours as a share of the bare loop, {name} [0.8, or 20,000 rows a second]", speeds[0] / speeds[1]


def peak_mib(command):
    """Return the peak memory of the task, and that of its largest parser."""
    peaks = {}
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as task:
        while task.poll() is None:
            with contextlib.suppress(OSError, psutil.Error):
                for pid in (task.pid, *(child.pid for child in psutil.Process(task.pid).children())):
                    # Until it has started its own program, a child shows its parent's memory.
                    is_counted = pid == task.pid or "media.parser" in Path(f"/proc/{pid}/cmdline").read_text()
                    if is_counted and (found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())):
                        peaks[pid] = int(found[1]) / 1024
            time.sleep(0.05)
        log.seek(0)
        assert not task.returncode, log.read()[-3000:]
    return peaks.pop(task.pid), max(peaks.values(), default=0)


def memory(folder, size=100_000):
    """Documents of two chunks or so, beside a tenth as many."""
    peaks = []
    for count in (size // 10, size):
        write_texts(own := folder / str(count), count, 4)
        with simulated() as url:
            peaks.append(peak_mib(index_job(own, url, own / "out", 128))[0])
        yield f"peak MiB, {count:,} documents", peaks[-1]
    yield "the larger over the smaller [1.2]", peaks[1] / peaks[0]


def recording(folder, size=600):
    """Minutes of one recording, beside a tenth as many."""
    peaks = []
    for minutes in (max(1, size // 10), size):
        # Its length is no multiple of the pieces', so that no two of them are the same.
        write_sound(folder / f"in-{minutes}/call.flac", bursts(5.71, 0.3), repeat=10 * minutes)
        with simulated() as url:
            job = job_for(url, "", folder / f"out-{minutes}", mode="transcription")
            source = {"kind": "recordings", "url": f"{folder}/in-{minutes}"}
            peaks.append(peak_mib(our_command(job | {"source": source}, folder)))
        yield f"peak MiB of the task, {minutes} minutes", peaks[-1][0]
        yield f"peak MiB of the parser, {minutes} minutes", peaks[-1][1]
    yield "the longer over the shorter, for both together [1.2]", sum(peaks[1]) / sum(peaks[0])


CASES = {case.__name__: case for case in (parsing, rendering, embedding, memory, recording)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=" ".join(f"{name}: {case.__doc__}" for name, case in CASES.items()))
    parser.add_argument("--size", type=int, help="in place of each case's own")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - CASES.keys():
        parser.error(f"there is no benchmark {unknown.pop()}")
    for name in arguments.names or CASES:
        with tempfile.TemporaryDirectory() as folder:
            for measured, value in CASES[name](Path(folder), *filter(None, [arguments.size])):
                print(f"{name:<11}{measured:<88}{value:12,.2f}", flush=True)
