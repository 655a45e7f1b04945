"""Decodes a recording with FFmpeg's libraries, a little at a time, and cuts it at quiet moments."""

import io
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import av
import numpy as np
from numpy.typing import NDArray

from airflow_llm_provider.sources.media.pieces import HOURS, Order, Piece, Pieces, Unreadable, past_limit

Samples = NDArray[np.int16]

_RATE = 16_000
#: Loudness is measured over this many samples, which is 20 ms. The lengths below are in such steps.
_STEP = 320
_PAUSE, _MARGIN, _SHORTEST_SOUND = 10, 25, 3
#: Anything below this is silence. It is 54 dB below full scale.
_AUDIBLE = 65
# Players pass over a damaged packet, and MP3 files often end in one.
_BAD_PACKETS = 10
# A playlist that is named like a recording would make FFmpeg open other files and addresses.
_ONLY_THIS_FILE = {"format_whitelist": "wav,w64,flac,ogg,mp3,mov,aac,matroska", "protocol_whitelist": "none"}


def pieces(file: IO[bytes], order: Order) -> Pieces:
    found, end = False, 0
    for start, samples in _cut(_decoded(file), int(order.seconds * _RATE) // _STEP):
        end, audible = start + len(samples), np.flatnonzero(_loudness(samples) > _AUDIBLE)
        if len(audible) >= _SHORTEST_SOUND:
            # A model makes words up where it hears none, so long silence is trimmed too.
            first = max(0, int(audible[0]) - _MARGIN) * _STEP
            kept, found = samples[first : (int(audible[-1]) + 1 + _MARGIN) * _STEP], True
            yield Piece(start=(start + first) / _RATE, end=(start + first + len(kept)) / _RATE), partial(_flac, kept)
    if not found:
        yield Piece(start=0, end=end / _RATE, problem=""), None


def _cut(blocks: Iterator[Samples], most: int) -> Iterator[tuple[int, Samples]]:
    """Yield runs of at most so many steps, each with the number of its first sample."""
    held, count, start = list[Samples](), 0, 0
    for block in blocks:
        held.append(block)
        count += len(block)
        while count > most * _STEP:
            samples, earliest = np.concatenate(held), most * 2 // 3
            quiet = np.convolve(_loudness(samples[earliest * _STEP : most * _STEP]), np.ones(_PAUSE), "valid")
            cut = (earliest + int(quiet.argmin()) + _PAUSE // 2) * _STEP
            yield start, samples[:cut]
            held, count, start = [samples[cut:]], count - cut, start + cut
        if start > HOURS * 3600 * _RATE:
            raise past_limit(f"{HOURS} hours")
    if count:
        yield start, np.concatenate(held)


def _loudness(samples: Samples) -> NDArray[np.float32]:
    steps = samples[: len(samples) // _STEP * _STEP].reshape(-1, _STEP)
    loudness: NDArray[np.float32] = steps.std(axis=1, dtype=np.float32)
    return loudness


def _decoded(file: IO[bytes]) -> Iterator[Samples]:
    """Yield the sound in one channel at 16 kHz, which is what speech models hear."""
    with av.open(file, "r", container_options=_ONLY_THIS_FILE, metadata_errors="ignore") as container:
        if not container.streams.audio:
            raise Unreadable("has no sound track. Leave it out.")
        stream, count = container.streams.audio[0], 0
        declared = float((stream.duration or 0) * (stream.time_base or 0))
        if declared > HOURS * 3600:
            raise past_limit(f"{HOURS} hours")
        for frame in _resampled(_frames(container, stream)):
            count += frame.samples
            yield frame.to_ndarray()[0]
        # Other formats' lengths are estimates.
        if (container.format.name == "flac" or "m4a" in container.format.name) and count / _RATE < declared - 1:
            raise Unreadable(f"is cut short, after {count / _RATE:.0f} of {declared:.0f} s. Copy it again.")


def _frames(container: Any, stream: Any) -> Iterator[av.AudioFrame]:
    good = bad = 0
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if (bad := bad + 1) > _BAD_PACKETS:
                raise
            continue
        good += len(frames)
        yield from frames
    if bad > good:
        raise ValueError("its sound can't be decoded")


def _resampled(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Files that were joined may change their rate or their channels on the way."""
    resampler, shape = None, None
    for frame in frames:
        if resampler is None or shape != (frame.format.name, frame.layout.name, frame.rate):
            yield from resampler.resample(None) if resampler else ()
            resampler = av.AudioResampler("s16", "mono", _RATE, frame_size=_RATE)
            shape = frame.format.name, frame.layout.name, frame.rate
        frame.pts = None
        yield from resampler.resample(frame)
    yield from resampler.resample(None) if resampler else ()


def _flac(samples: Samples) -> bytes:
    # Without "bitexact" the file would name FFmpeg's version, and an upgrade would change every request.
    with av.open(file := io.BytesIO(), "w", format="flac", container_options={"fflags": "bitexact"}) as container:
        stream = container.add_stream("flac", _RATE, {"compression_level": "0"}, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="s16", layout="mono")
        frame.rate, frame.pts = _RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
