"""Recordings and pages on real vLLM, and the two example Dags. `espeak-ng` speaks the recordings."""

import json
import subprocess
import sys
import wave

import numpy as np
import pyarrow.parquet as pq
import pytest

from airflow_llm_provider.sources import Documents, Joined, Recordings
from airflow_llm_provider.sources.opening import Surroundings, open_source
from airflow_llm_provider.sources.tables import read_table
from airflow_llm_provider.storage import Storage
from tests.support import databases, fake_engine
from tests.support.airflow import REPOSITORY, Airflow
from tests.support.fake_engine import answer_to
from tests.support.media import bursts, lines_at, paragraphs, pdf, word_tokenizer, write_files, write_sound
from tests.support.real import real_vllm
from tests.support.stores import free_ports
from tests.support.tables import Postgres


def spoken(text, folder):
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", folder / "spoken.wav", text], check=True)
    with wave.open(str(folder / "spoken.wav")) as file:
        assert file.getframerate() == 22_050
        return np.frombuffer(file.readframes(file.getnframes()), np.int16)


def test_whisper_hears_the_words_and_none_in_silence(bench):
    first, second = (
        spoken(text, bench.folder) for text in ("Good morning, I would like to order a table.", "Thank you very much.")
    )
    silence = np.zeros(22_050 * 40, np.int16)
    write_sound(bench.source / "call.m4a", np.concatenate([first, silence, second]), 22_050, "stereo")
    write_sound(bench.source / "silent.mp3", silence[: 22_050 * 5], 22_050)
    engine = real_vllm("openai/whisper-tiny", max_model_len=448)
    bench.run(engine=engine, source=Recordings(bench.source), mode="transcription", sampling={"language": "en"})
    assert [(row["path"], row["start"] > 40, bool(row["llm_response"])) for row in bench.rows] == [
        ("call.m4a", False, True),
        ("call.m4a", True, True),
        ("silent.mp3", False, False),
    ]
    joined = open_source(Joined(bench.destination, "path").checked(), Surroundings(storage=Storage()))
    call, silent = read_table(joined)["text"].to_pylist()
    assert 0 <= call.lower().index("morning") < call.lower().index("thank you")
    assert silent == ""


def test_a_vision_model_reads_a_rendered_page(bench):
    write_files(bench.source, {"invoice.pdf": pdf(lines_at(60, 600, ["Invoice", "Number 48213"], size=72))})
    # One tile of the picture is enough for such large type, and takes a CPU a tenth of the time.
    options = ["--mm-processor-kwargs", '{"do_image_splitting": false}', "--limit-mm-per-prompt", '{"image": 1}']
    engine = real_vllm("HuggingFaceTB/SmolVLM-256M-Instruct", [*options, "--skip-mm-profiling"], max_model_len=512)
    source = Documents(bench.source, images=True)
    bench.run(engine=engine, source=source, prompt="What is the invoice number?", sampling={"max_tokens": 16})
    (row,) = bench.rows
    assert "48213" in row["llm_response"]
    assert "image" not in row


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    """The examples as they stand, with the fake engine as `vllm`, and a tokenizer that needs no Hub."""
    folder = tmp_path_factory.mktemp("examples")
    (program := folder / "vllm").write_text(f'#!/bin/sh\nexec {sys.executable} {fake_engine.__file__} "$@"\n')
    program.chmod(0o755)
    with databases.postgres(port := free_ports(1)[0], databases.SQL_BIN):
        (database := Postgres(folder, port, "postgres")).execute("create extension vector")
        env = {
            "AIRFLOW_CONN_SEARCH": json.dumps(database.connection),
            "FAKE_ENGINE": json.dumps({"folder": str(folder)}),
        }
        airflow = Airflow(folder / "airflow", env)
        airflow.env["PATH"] = f"{folder}:{airflow.env['PATH']}"
        own = f'VLLM(revision="1", tokenizer="{word_tokenizer(folder / "tokenizer")}", '
        for name in ("index_documents", "summarise_calls"):
            airflow.write_dag(name, (REPOSITORY / f"dags/{name}.py").read_text().replace("VLLM(", own))
        airflow.database = database
        yield airflow


def night(airflow, dag, day, lake):
    done = airflow.cli("dags", "test", dag, day, "--conf", json.dumps({"lake": str(lake)}))
    assert done.returncode == 0, done.stdout[-5000:]


def test_the_index_follows_the_folder(airflow, tmp_path):
    text, others = paragraphs(200), {f"{number}.txt": f"Note {number}." for number in range(20)}
    write_files(tmp_path / "documents", others | {"long.md": "\n\n".join(text), "paper.pdf": pdf("one", "two")})
    night(airflow, "index_documents", "2026-03-01", tmp_path)
    write_files(tmp_path / "documents", {"long.md": "\n\n".join(text[:150]), "paper.pdf": "damaged", "new.txt": "New."})
    night(airflow, "index_documents", "2026-03-02", tmp_path)
    query = "select path, string_agg(text, '' order by chunk), min(vector_dims(embedding)) from chunks group by path"
    expected = others | {"long.md": "\n\n".join(text[:150]), "paper.pdf": "onetwo", "new.txt": "New."}
    assert sorted(airflow.database.execute(query)) == sorted((*pair, 4) for pair in expected.items())


def test_each_call_gets_its_summary(airflow, tmp_path):
    write_sound(tmp_path / "calls/2026-03-01/a.flac", bursts(2, 40, 3))
    night(airflow, "summarise_calls", "2026-03-01", tmp_path)
    (row,) = pq.read_table(tmp_path / "summaries/2026-03-01").to_pylist()
    assert (row["path"], row["text"]) == ("a.flac", "2.5 s of en\n\n3.5 s of en")
    assert row["llm_response"] == answer_to(f"Summarise this call in three sentences:\n\n{row['text']}")
