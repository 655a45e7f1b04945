"""The client's side of ``transcription`` mode."""

import io
import wave

import pytest
from aiohttp import web

from airflow_llm_provider.dispatch.allowance import bill_for
from airflow_llm_provider.engines import VLLM, OpenAICompatible
from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.types import Request
from tests.support.clients import connected, listening

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("engine", "usage", "seconds", "tokens"),
    [
        (VLLM, {"type": "duration", "seconds": 6}, 6, 0),
        (OpenAICompatible, {"type": "tokens", "input_tokens": 14, "output_tokens": 5, "total_tokens": 19}, None, 19),
    ],
)
async def test_audio_goes_as_a_form_and_what_was_billed_comes_back(engine, usage, seconds, tokens):
    forms = []

    async def transcribe(request):
        assert request.headers["Authorization"] == "Bearer key"
        forms.append(form := dict(await request.post()))
        with (file := form["file"]).file:
            form["file"] = file.filename, file.file.read()
        return web.json_response({"text": "Hallo", "usage": usage})

    app, request = web.Application(), Request.transcription(b"fLaC\0\xff", {"language": "de", "temperature": 0})
    app.add_routes([web.post("/v1/audio/transcriptions", transcribe)])
    async with listening(app) as url, connected(engine(model="whisper"), url, api_key="key") as client:
        (answer,) = await client.answer([request])
        await client.probe()
        with pytest.raises(RowFailed, match="The audio is none of"):
            await client.answer([Request.transcription(b"%PDF", {})])
    options = {"model": "whisper", "language": "de", "temperature": "0", "response_format": "json"}
    assert forms[0] == options | {"file": ("audio.flac", b"fLaC\0\xff")}
    assert (answer.text, answer.audio_seconds, bill_for([request], [answer]).tokens) == ("Hallo", seconds, tokens)
    with wave.open(io.BytesIO(forms[1]["file"][1])) as probe:
        assert probe.getnframes() / probe.getframerate() == 0.5
