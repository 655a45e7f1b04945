"""The pieces that ``Recordings`` gives."""

import io
import itertools
import struct

import av
import numpy as np
import pytest

from airflow_llm_provider.sources import Recordings
from tests.support.media import bursts, rows_of, write_files, write_sound

FORMS = {
    "a.flac": (44_100, "stereo"),
    "b.m4a": (44_100, "stereo"),
    "c.mp3": (22_050, "mono"),
    "d.ogg": (48_000, "stereo"),
    "e.WAV": (8000, "mono"),
}


def test_every_format_is_cut_in_its_pauses_and_silence_is_left_out(tmp_path):
    for name, (rate, layout) in FORMS.items():
        write_sound(tmp_path / name, bursts(3, 0.4, 2.8, 0.4, 1, 6, 1, rate=rate), rate, layout)
    by_path = itertools.groupby(rows_of(Recordings(tmp_path, seconds=4)), lambda row: row["path"])
    pieces = {path: list(rows) for path, rows in by_path}
    assert list(pieces) == list(FORMS)
    for rows in pieces.values():
        times = [time for row in rows for time in (row["start"], row["end"])]
        assert times == pytest.approx([0, 3.2, 3.2, 6.4, 6.4, 8.1, 13.1, 14.6], abs=0.25)
        for row in rows:
            with av.open(io.BytesIO(row["audio"])) as piece:
                frames = list(piece.decode())
            assert {(frame.rate, frame.layout.name) for frame in frames} == {(16_000, "mono")}
            assert sum(frame.samples for frame in frames) == round((row["end"] - row["start"]) * 16_000)
            assert b"Lavf" not in row["audio"]


def test_sound_without_a_pause_is_all_sent_once(tmp_path):
    samples = np.random.default_rng(0).integers(-3000, 3000, 16_000 * 7 + 123, np.int16)
    write_sound(tmp_path / "noise.wav", samples)
    rows = rows_of(Recordings(tmp_path, seconds=2))
    assert max(row["end"] - row["start"] for row in rows) <= 2
    sent = []
    for row in rows:
        with av.open(io.BytesIO(row["audio"])) as piece:
            sent += [frame.to_ndarray()[0] for frame in piece.decode()]
    assert np.array_equal(np.concatenate(sent), samples)


def test_a_bad_or_silent_recording_is_one_row(tmp_path):
    write_sound(tmp_path / "silent.wav", bursts(0, 5))
    write_sound(tmp_path / "whole.flac", bursts(20))
    whole = (tmp_path / "whole.flac").read_bytes()
    long = bytearray(whole)
    struct.pack_into(">I", long, 22, 49 * 3600 * 16_000)
    files = {
        "cut.flac": whole[: len(whole) // 2],
        "empty.wav": b"",
        "list.mp3": "ffconcat version 1.0\nfile whole.flac\n",
        "long.flac": long,
        "text.m4a": "This is no sound.",
    }
    problems = {row["path"]: row["problem"] for row in rows_of(Recordings(write_files(tmp_path, files)))}
    assert (problems.pop("silent.wav"), problems.pop("whole.flac")) == ("", None)
    assert "limit of 48 hours" in problems.pop("long.flac")
    assert "is cut short" in problems.pop("cut.flac")
    assert list(problems) == ["empty.wav", "list.mp3", "text.m4a"]
    assert all("is damaged" in problem for problem in problems.values())
