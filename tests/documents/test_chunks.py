"""Where a text is cut."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_llm_provider.sources.derived.borders import borders
from tests.support.media import paragraphs

quick = settings(derandomize=True, deadline=None, max_examples=40, database=None)


def count(text):
    """As with real tokenizers, a long word is several tokens, and two texts can have more together than apart."""
    return sum(1 + len(word.encode()) // 6 for word in text.split()) + text.count("\n\nW1")


def chunks(text, tokens, overlap=0):
    return [text[start:end] for start, end in borders(text, count, tokens, overlap)]


WORDS = st.sampled_from(
    ["a", "W1", "word. ", " ", "\n", "\n\n", "\u3002", "\r\n", "\U0001f600", "\u8a9e" * 30, "x" * 300, " " * 400]
)


@quick
@given(st.lists(WORDS, min_size=20, max_size=100).map("".join), st.integers(16, 60), st.sampled_from([0, 8]))
def test_chunks_cover_the_text_and_never_pass_the_limit(text, tokens, overlap):
    reached = 0
    for start, end in borders(text, count, tokens, overlap):
        assert count(text[start:end]) <= tokens
        assert not text[reached:start].strip()
        assert count(text[start:reached]) <= overlap
        assert end > reached or not text
        reached = end
    assert not text[reached:].strip()


@quick
@given(st.integers(0, 10_000), st.integers(0, 150), st.sampled_from([(128, 0), (256, 32), (480, 0)]))
def test_one_inserted_paragraph_costs_at_most_four_chunks(seed, place, sizes):
    *old, added = paragraphs(151, seed)
    before, after = (chunks("\n\n".join(some), *sizes) for some in (old, [*old[:place], added, *old[place:]]))
    assert len(before) > 10
    assert 1 <= len(set(after) - set(before)) <= 4


@pytest.mark.parametrize("between", ["\n\n", " "])
def test_cuts_fall_between_paragraphs_or_else_sentences(between):
    text = between.join(paragraphs(100))
    found = chunks(text, 200)
    assert "".join(found) == text
    assert all(chunk.endswith(f".{between}") for chunk in found[:-1])
    assert count(text) / len(found) > 100


def test_an_overlap_repeats_the_words_before():
    text = "\n\n".join(paragraphs(30))
    found = borders(text, count, 100, 20)
    assert all(17 <= count(text[start:end]) <= 20 for (_, end), (start, _) in itertools.pairwise(found))
