"""The rows that ``Joined`` gives."""

import math
import uuid

import pyarrow as pa
import pytest

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.sources import Joined
from tests.support.media import rows_of

FAILED = {"kind": "timeout", "message": "It took too long."}


def joined(bench, by, **options):
    return [tuple(row.values()) for row in rows_of(Joined(bench.source, by, **options))]


def test_pieces_are_gathered_from_all_parts_in_their_order(bench):
    bench.write({"id": [7, 3, 7, 5], "llm_response": ["z", "b", None, " "]}, "1.parquet")
    bench.write({"id": [7, 9, 9], "llm_response": ["a", "c", None], "llm_error": [None, None, FAILED]}, "2.parquet")
    assert joined(bench, "ID", separator="+") == [
        (3, "b", None),
        (5, "", ""),
        (7, "z+a", None),
        (9, None, "Piece 2 of 2 is missing. It has failed in the job before, with timeout: It took too long."),
    ]


def test_pages_and_chunks_are_put_in_order_wherever_they_stand(bench):
    bench.write({"path": ["a"] * 3, "page": [10, 2, 2], "chunk": [0, 1, 0], "body": ["z", "y", "x"]})
    assert joined(bench, "path", column="body", separator="") == [("a", "xyz", None)]


def test_the_chunks_of_rows_that_share_a_path_do_not_interleave(bench):
    bench.write({"path": list("aaaabb"), "chunk": [0, 1, 0, 1, 1, 0], "llm_response": list("wxyzqp")})
    assert joined(bench, "path", separator="") == [("a", "wxyz", None), ("b", "pq", None)]


def test_chunks_are_put_in_order_without_a_path(bench):
    bench.write({"id": [1, 1, 1], "chunk": [10, 2, 0], "llm_response": list("zyx")})
    assert joined(bench, "id", separator="") == [(1, "xyz", None)]


def test_a_row_that_was_mended_late_fails_its_group_if_its_place_is_lost(bench):
    part = "part-00000000-000000.parquet"
    ids = [f"{part}:0", f"{part}#mended-1:0", f"{part}#mended-1:1", f"{part}#mended-1:2"]
    bench.write({"id": [1, 1, 2, 2], "llm_row_id": ids, "llm_response": list("abcd")})
    whole, lost = joined(bench, "id", separator="")
    assert (lost[1], whole) == (None, (2, "cd", None))
    assert "keep_columns" in lost[2]


def test_a_uuid_stays_one(bench):
    bench.write({"id": pa.array([bytes(16)] * 2, pa.uuid()), "chunk": [0, 0], "llm_response": ["a", "b"]})
    assert joined(bench, "id") == [(uuid.UUID(int=0), "a\n\nb", None)]


@pytest.mark.parametrize("missing", [[math.nan, math.nan], [math.nan, None]])
def test_pieces_without_a_value_are_one_failed_row(bench, missing):
    bench.write({"id": missing, "llm_response": ["a", "b"]})
    assert joined(bench, "id") == [(None, None, "id is null in 2 piece(s).")]


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        ({"ids": [1]}, "Did you mean 'ids'"),
        ({"id": [None]}, "which is null"),
        ({"id": [[1]]}, "Name a column of plain values"),
        ({"id": [1], "llm_sample": [0], "llm_error": [FAILED]}, "several samples of each piece"),
    ],
)
def test_what_cannot_be_joined_is_refused(bench, columns, said):
    bench.write({**columns, "llm_response": ["a"]})
    with pytest.raises(InvalidJob, match=said):
        joined(bench, "id")
