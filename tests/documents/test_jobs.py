"""Whole jobs on documents, recordings, chunks and joined pieces."""

import contextlib
import json
import os
import sys

import pyarrow.parquet as pq
import pytest

from airflow_llm_provider.errors import InvalidInput, InvalidJob, WouldMixResults
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.run import finish_shares, plan_shares, work_share
from airflow_llm_provider.sources import Chunks, Documents, Joined, Recordings
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.threads import Stop, run_until_stopped
from tests.support import stores
from tests.support.fake_engine import answer_to, vector_of
from tests.support.jobs import MODEL, Bench, Fake
from tests.support.media import (
    SCAN,
    bursts,
    lines_at,
    paragraphs,
    pdf,
    rows_of,
    word_tokenizer,
    write_files,
    write_sound,
)
from tests.support.tables import Sqlite, connected, run_publish


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with (fake := Fake(tmp_path_factory.mktemp("fake"))).remote() as url:
        engine = {"kind": "vllm", "model": MODEL, "revision": "1", "tokenizer": word_tokenizer(fake.folder / "words")}
        fake.engine = lambda: engine | {"runtime": {"kind": "remote", "url": url}}
        yield fake


@pytest.fixture
def bench(tmp_path, server):
    """All jobs share one server that is running already."""
    bench = Bench(tmp_path)
    bench.fake = server
    server.forget()
    return bench


def asked(bench):
    """The texts that were sent since the last call."""
    prompts = bench.fake.prompts
    bench.fake.forget()
    return prompts


def embedded(bench):
    bodies = [request["body"] for request in bench.fake.requests]
    bench.fake.forget()
    return [text for body in bodies for text in body["input"]]


def columns(folder, *names):
    return [tuple(row[name] for name in names) for row in pq.read_table(folder).to_pylist()]


def test_an_index_pays_only_for_what_was_added_or_edited(bench, caplog):
    caplog.set_level("INFO")
    text = paragraphs(60)
    pages = [lines_at(20, 760, paragraphs(8, seed, (1, 1))) for seed in (1, 2)]
    write_files(bench.source, {"b.md": "\n\n".join(text), "c.pdf": pdf(pages[0], "", pages[1]), "d.pdf": "damaged"})
    job = {"source": Chunks(Documents(bench.source), 64), "mode": "embedding", "prompt": "${text}", "max_error_rate": 1}
    bench.run(**job)
    rows = bench.rows
    assert list(rows[0])[:5] == ["path", "page", "text", "chunk", "llm_row_id"]
    assert "".join(row["text"] for row in rows if row["path"] == "b.md") == "\n\n".join(text)
    of_pdf = [row for row in rows if row["path"] == "c.pdf"]
    assert [row["chunk"] for row in of_pdf] == list(range(len(of_pdf)))
    assert [row["page"] for row in of_pdf if row["llm_finish_reason"] == "skipped"] == [2]
    assert (rows[-1]["path"], rows[-1]["chunk"], rows[-1]["llm_error"]["kind"]) == ("d.pdf", None, "invalid_input")
    assert sorted(embedded(bench)) == sorted(row["text"] for row in rows if row["text"])
    assert len(list(bench.destination.glob("part-*"))) == 1

    write_files(bench.source, {"a.txt": "A new file."})
    os.utime(bench.source / "c.pdf")
    bench.run(**job)
    assert embedded(bench) == ["A new file."]

    write_files(bench.source, {"b.md": "\n\n".join([*text[:20], "One more paragraph.", *text[20:]])})
    with pytest.raises(WouldMixResults, match="the rows of files-000000 have changed"):
        bench.run(**job)
    assert "In files-000000, 1 file(s) have been written anew: ['b.md']" in caplog.text
    (bench.source / "c.pdf").unlink()
    bench.run(**job, overwrite="inputs")
    assert 1 <= len(embedded(bench)) <= 4
    assert {row["path"] for row in bench.rows} == {"a.txt", "b.md", "d.pdf"}
    assert all(row["llm_embedding"] == vector_of(row["text"]) for row in bench.rows if row["text"])
    assert not (bench.destination / "_source").exists()
    assert b"b.md" not in (bench.destination / "_plan.json").read_bytes()


def test_a_retry_reads_only_the_files_of_unfinished_parts(bench):
    files = {f"{number:03}.txt": "\n\n".join(paragraphs(3, number, (2, 2))) for number in range(200)}
    write_files(bench.source, files)
    job = {"source": Chunks(Documents(bench.source), 40, 5), "mode": "embedding", "prompt": "${text}"}
    bench.run(**job)
    before, (_, second, *_) = bench.rows, sorted(bench.destination.glob("part-*"))
    lost = {path for (path,) in columns(second, "path")}
    second.unlink()
    (bench.destination / "_SUCCESS").unlink()
    with files_opened(bench.source) as opened:
        bench.run(**job)
    assert bench.rows == before
    # The report shows some rows of other parts.
    assert lost <= set(opened[: len(lost) + 10])
    assert "000.txt" not in opened[: len(lost)]


@contextlib.contextmanager
def files_opened(folder):
    opened, watching = [], True

    def note(event, arguments):
        if watching and event == "open" and str(arguments[0]).startswith(str(folder)):
            opened.append(os.path.basename(arguments[0]))

    sys.addaudithook(note)
    yield opened
    watching = False


def test_pictures_are_sent_and_not_carried(bench):
    write_files(bench.source, {"a.pdf": pdf("typed", SCAN), "b.txt": "plain"})
    job = {"source": Documents(bench.source, images=True), "max_error_rate": 1}
    bench.run(**job, prompt="Read: ${text}", keep_columns=["path"], answer_cache=bench.folder / "cache")
    contents = [request["body"]["messages"][0]["content"] for request in bench.fake.requests]
    assert "Read: plain" in contents
    with_images = sorted((text["text"], image["image_url"]["url"][:15]) for image, text in filter(is_list, contents))
    assert with_images == [("Read: ", "data:image/jpeg"), ("Read: typed", "data:image/jpeg")]
    assert [name for name in bench.rows[0] if not name.startswith("llm_")] == ["path"]
    asked(bench)

    bench.destination = bench.folder / "again"
    bench.run(**job, prompt="Read: ${text}", answer_cache=bench.folder / "cache")
    assert (asked(bench), "image" in bench.rows[0]) == ([], False)
    bench.run(**job, prompt="Read this page.", overwrite=True)
    assert "the prompt doesn't use ${text}" in bench.rows[2]["llm_error"]["message"]
    assert len(asked(bench)) == 2


def test_a_page_that_fails_only_in_rendering_costs_only_its_file_in_a_retry(bench):
    unseen = pdf("word " * 40).replace(b"/Rotate 0", b"/CropBox[900 900 999 999]")
    write_files(bench.source, {"a.pdf": unseen, "b.pdf": pdf("typed")})
    job = {"source": Chunks(Documents(bench.source, images=True), 16), "prompt": "${text}", "max_error_rate": 1}
    assert bench.run(**job)["failed"] > 1
    before = columns(bench.destination, "path", "chunk", "llm_error", "llm_response")
    next(bench.destination.glob("part-*")).unlink()
    (bench.destination / "_SUCCESS").unlink()
    bench.run(**job)
    assert columns(bench.destination, "path", "chunk", "llm_error", "llm_response") == before
    assert before[-1][:3] == ("b.pdf", 0, None)


def test_old_chunks_leave_the_index_though_a_page_is_scanned(bench, monkeypatch):
    index = connected(Sqlite(bench.folder), monkeypatch)
    job = {"source": Chunks(Documents(bench.source), 16), "prompt": "${text}", "max_error_rate": 1}
    publish = {"results": bench.destination, "to": index.to, "key": ["path", "chunk"], "delete_missing": "path"}
    for pages in (["one", "two", SCAN, "three"], ["one", SCAN, "three"]):
        write_files(bench.source, {"a.pdf": pdf(*pages)})
        bench.run(**job, overwrite="inputs")
        run_publish(publish)
    assert [row["chunk"] for row in bench.rows] == [0, -2, 1]
    assert sorted((row["chunk"], row["text"]) for row in index.rows()) == [(0, "one"), (1, "three")]


def is_list(value):
    return isinstance(value, list)


def calls(bench, **shared):
    hear = {
        "source": Recordings(bench.source, seconds=4),
        "destination": bench.folder / "heard",
        "mode": "transcription",
    }
    joined = Joined(bench.folder / "heard", by="path", separator=" / ")
    return bench.run(jobs={"sum": {"source": joined, "prompt": "Sum: ${text}"}, "hear": hear}, **shared)


def test_calls_are_transcribed_joined_and_summarised(bench):
    write_sound(bench.source / "a.wav", bursts(3, 0.4, 2))
    write_sound(bench.source / "b.wav", bursts(0, 2))
    write_files(bench.source, {"c.mp3": "damaged"})
    summary, heard = calls(bench, max_error_rate=1, sampling={"language": "en"})
    pieces = pq.read_table(bench.folder / "heard").to_pylist()
    assert [(row["path"], row["llm_response"]) for row in pieces] == [
        *(("a.wav", f"{row['end'] - row['start']:.1f} s of en") for row in pieces[:2]),
        ("b.wav", None),
        ("c.mp3", None),
    ]
    assert "audio" not in pieces[0]
    a, b, c = bench.rows
    assert a["llm_response"] == answer_to(f"Sum: {pieces[0]['llm_response']} / {pieces[1]['llm_response']}")
    assert (b["path"], b["llm_finish_reason"], b["llm_error"]) == ("b.wav", "skipped", None)
    assert "c.mp3 is damaged" in c["llm_error"]["message"]
    assert (summary["failed"], heard["failed"]) == (1, 1)


def test_what_reads_a_preview_is_a_preview(bench):
    write_files(bench.source, {f"{name}.txt": name for name in "abc"})
    first = {"source": Documents(bench.source), "destination": bench.folder / "first", "prompt": "${text}"}
    second = {"source": Chunks(Joined(bench.folder / "first", "path"), 64), "prompt": "Again: ${text}"}
    previewed, _ = bench.run(jobs=[first, second], preview=2)
    assert columns(bench.destination / "_preview", "path", "text") == [(f"{x}.txt", answer_to(x)) for x in "ab"]
    assert bench.run(source=Joined(previewed, "path"), prompt="${text}")["rows"] == 2
    assert not bench.succeeded


@pytest.mark.parametrize("glob", ["", "*"])
def test_unfinished_results_are_not_joined(bench, glob):
    bench.write({"doc": [1, 1], "prompt": ["a", "b"]})
    bench.run()
    (bench.destination / "_SUCCESS").unlink()
    with pytest.raises(InvalidInput, match="hasn't finished"):
        bench.run(source=Joined(f"{bench.destination}/{glob}", "doc"), prompt="${text}", destination=bench.folder / "x")


LONG = " ".join(paragraphs(1, 7, (12, 12)))


@pytest.mark.parametrize(
    "reshape",
    [
        lambda url: Joined(url, "doc"),
        lambda url: Chunks(url, 32, column="llm_response"),
        lambda url: Chunks(Joined(url, "doc"), 32),
    ],
)
def test_a_row_that_is_mended_upstream_is_new_input(bench, reshape):
    bench.write({"doc": [2, 1, 2, 3, 1], "prompt": ["a", "b", f"FLAKY SAY {LONG}", "c", "d"]})
    first, source = bench.folder / "first", reshape(bench.folder / "first")
    column = source.column if isinstance(source, Chunks) else "text"
    second = {"source": source, "prompt": f"${{{column}}}", "column_prefix": "next_", "max_error_rate": 1}
    (bench.fake.folder / "outage").touch()
    bench.run(destination=first, max_attempts=1, max_error_rate=1)
    asked(bench)
    assert bench.run(**second)["failed"] == 1
    before = asked(bench)
    (bench.fake.folder / "outage").unlink()
    bench.run(destination=first)
    asked(bench)
    assert bench.run(**second)["failed"] == 0
    assert LONG in "".join(row[column] for row in bench.rows)
    assert sorted(before + asked(bench)) == sorted(row[column] for row in bench.rows)
    assert (bench.run(**second)["new_rows"], asked(bench)) == (0, [])

    bench.write({"doc": [2, 1, 2, 3, 1], "prompt": ["a", "changed", f"FLAKY SAY {LONG}", "c", "d"]})
    bench.run(destination=first, overwrite="inputs")
    with pytest.raises(WouldMixResults):
        bench.run(**second)


def test_a_row_that_is_mended_upstream_keeps_its_place_among_the_pieces(bench):
    bench.write({"doc": [1] * 11, "prompt": [f"{'FLAKY ' * (n == 2)}SAY {n}" for n in range(11)]})
    first, outage = bench.folder / "first", bench.fake.folder / "outage"
    second = {"source": Chunks(first, 40, column="llm_response"), "prompt": "${llm_response}", "column_prefix": "next_"}
    outage.touch()
    for _ in range(2):
        bench.run(destination=first, max_attempts=1, max_error_rate=1)
        bench.run(**second, max_error_rate=1)
        outage.unlink(missing_ok=True)
    assert bench.rows[-1]["llm_response"] == "2"
    (row,) = rows_of(Joined(bench.destination, "doc", column="llm_response", separator=" "))
    assert row["text"] == "0 1 2 3 4 5 6 7 8 9 10"


def test_rows_of_any_source_are_cut(bench):
    rows = [{"id": 1, "Body": LONG, "n": 4}, {"id": 2, "Body": None, "n": 0.5}, {"id": 3, "Body": " ", "n": 1}]
    write_files(bench.source, {"a.jsonl": "\n".join(map(json.dumps, rows))})
    source = {"kind": "chunks", "source": str(bench.source), "tokens": "32", "column": "body"}
    bench.run(source=source, prompt="${n} ${chunk} ${body}", keep_columns=["id", "body"], max_error_rate=1)
    *cut, null, blank = bench.rows
    assert "".join(row["Body"] for row in cut) == LONG
    assert [row["llm_response"] for row in cut] == [answer_to(f"4 {at} {row['Body']}") for at, row in enumerate(cut)]
    assert (null["llm_error"]["message"], blank["llm_finish_reason"]) == ("Body is null.", "skipped")


@pytest.mark.parametrize(
    ("job", "said"),
    [
        ({"source": Documents("in"), "prompt": "${txet}"}, "Did you mean 'text'"),
        ({"source": Chunks(Documents("in"), 64, column="page")}, "Name a column of text"),
        ({"source": Chunks("in", 64, overlap=40)}, "overlap from 0 to half"),
        ({"source": Documents("in", images=True), "mode": "embedding", "prompt": "${text}"}, "Leave images=True out"),
        ({"source": Recordings("in"), "prompt": "${path}"}, 'Set mode="transcription"'),
        ({"source": Recordings("in", seconds=0)}, "seconds from 1 to 600"),
        ({"source": Recordings("in"), "mode": "transcription", "prompt": "x"}, "prompt would be ignored"),
        ({"source": Documents("in"), "mode": "transcription"}, r"write source=Recordings\(url\)"),
    ],
)
def test_a_mistake_is_refused_before_any_file_is_listed(tmp_path, job, said):
    with pytest.raises(InvalidJob, match=said):
        Bench(tmp_path).run(**job)


def test_a_groups_workers_read_from_a_store_what_its_plan_has_counted(bench):
    files = {f"docs/{number}.txt": "\n\n".join(paragraphs(150, number)) for number in range(3)}
    with stores.moto_s3() as store:
        storage, logins = Storage(store.login), {store.login.conn_id: store.login}
        for name, data in files.items():
            storage.write(f"{store.url}/{name}", data.encode())
        storage.write(f"{store.url}/docs/\u0436.PDF", pdf("typed"))
        job = {"mode": "embedding", "prompt": "${text}", "source_conn_id": store.login.conn_id}
        jobs = parse_jobs(bench.job(source=Chunks(Documents(f"{store.url}/docs/"), 64), **job))
        plans, busy = run_until_stopped(plan_shares(jobs, logins, 2), Stop())
        storage.write(f"{store.url}/docs/0-later.txt", b"The plan doesn't have it.")
        done = [run_until_stopped(work_share(jobs, logins, plans, index, 2), Stop()) for index in busy]
        run_until_stopped(finish_shares(jobs, logins, plans, done), Stop())
    assert busy == [0, 1]
    assert "".join(row["text"] for row in bench.rows) == "".join(files.values()) + "typed"


def test_a_column_of_audio_is_sent_as_it_is_and_once(bench):
    write_sound(bench.folder / "a.flac", bursts(2))
    bench.write({"Audio": [{"bytes": (bench.folder / "a.flac").read_bytes(), "path": "a.flac"}, None]})
    job = {"mode": "transcription", "keep_columns": [], "max_error_rate": 1, "answer_cache": bench.folder / "cache"}
    assert bench.run(**job)["paid"]["audio_seconds"] == 2
    assert (bench.rows[0]["llm_response"], bench.errors) == ("2.0 s of speech", {1: "invalid_input"})
    assert bench.run(**job, destination=bench.folder / "again")["paid"]["audio_seconds"] == 0
