"""Parsers that crash or hang. The real ones are made to, with signals."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from airflow_llm_provider.sources import Recordings
from airflow_llm_provider.threads import in_thread
from tests.support.jobs import alive, wait_for
from tests.support.media import bursts, rows_of, write_sound

LARGE = 200 << 20


def write_hours(path):
    """A WAV file of nearly two silent hours, which keeps a parser busy."""
    write_sound(path, bursts(0, 0.1))
    header = path.read_bytes()
    path.write_bytes(header[: header.index(b"data") + 4] + b"\xff" * 4)
    os.truncate(path, LARGE)


def parser_at_work():
    """The process that has the large file open, and has begun to read it."""
    for child in psutil.Process().children():
        with contextlib.suppress(OSError, psutil.Error):
            if any(file.stat().st_size == LARGE for file in Path(f"/proc/{child.pid}/fd").iterdir()):
                return child if child.io_counters().read_chars > LARGE // 10 else None
    return None


@pytest.mark.parametrize(
    ("sent", "said"),
    [(signal.SIGSEGV, "made its parser crash (Segmentation fault)"), (signal.SIGSTOP, "parse_timeout, 3 s")],
)
def test_a_parser_that_crashes_or_hangs_costs_its_file(tmp_path, sent, said):
    write_hours(tmp_path / "bad.wav")
    write_sound(tmp_path / "good.wav", bursts(1))
    reading = in_thread(rows_of, Recordings(tmp_path, parse_timeout=3))
    parser = wait_for(parser_at_work)
    parser.send_signal(sent)
    bad, good = reading.result()
    assert said in bad["problem"]
    assert (good["path"], good["end"], good["problem"]) == ("good.wav", 1, None)
    assert not alive(parser.pid)


def test_a_parser_that_is_stuck_ends_with_a_task_that_is_killed():
    """It reads a pipe to which nobody writes, and which stays open."""
    script = (
        "from airflow_llm_provider.sources.media.pool import Order, Parsers\n"
        "list(Parsers(600).parse(open(0, 'rb'), Order('text:plain')))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as task:
        (parser,) = wait_for(psutil.Process(task.pid).children)
        task.stdin.write(bytes(1 << 20))  # This returns once the parser has read most of it.
        task.stdin.flush()
        task.kill()
        wait_for(lambda: not alive(parser.pid), 10, "the parser to end")
