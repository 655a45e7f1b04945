import json
import re
from contextlib import suppress
from html.parser import HTMLParser

import pyarrow.parquet as pq
import pytest

from airflow_llm_provider.errors import EvalGateFailed
from airflow_llm_provider.evals import Eval, evaluate
from tests.support.suites import write_lines

MARKUP = '</div></script><img src=x onerror="document.title=1">{{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.pieces = [], []
        self.feed(html)
        self.text = "".join(self.pieces)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.pieces.append(data)

    def count(self, name):
        return sum(tag == name for tag, _ in self.tags)


def report(tmp_path, day, responses, gold="yes", **options):
    rows = [
        {"id": f"{MARKUP}{n}", "question": f"Say yes {MARKUP}{n}", "group": MARKUP, "gold": gold, "response": text}
        for n, text in enumerate(responses)
    ]
    (tmp_path / "answers.jsonl").write_text("\n".join(map(json.dumps, rows)))
    spec = {
        "results": tmp_path / "answers.jsonl",
        "destination": tmp_path / f"evals/{day}",
        "history": tmp_path / "evals",
        "as_of": f"2026-03-0{day}",
        "scorer": {"kind": "exact", "name": MARKUP},
        "expected": "gold",
        "id_column": "id",
        "response_column": "response",
        "group_by": "group",
    }
    with suppress(EvalGateFailed):
        evaluate(Eval.parse(spec | options))
    return Page((tmp_path / f"evals/{day}/_report.html").read_text())


def test_the_report_shows_both_answers_of_each_flipped_row_as_text_and_needs_no_other_file(tmp_path):
    report(tmp_path, 1, ["yes"] * 29 + ["last night's mistake", "yes"])
    page = report(tmp_path, 2, [MARKUP] * 14 + ["yes"] * 16)
    assert re.search(r"Regressed:.*14 rows worse, 1 better", page.text)
    assert [each["data-kind"] for tag, each in page.tags if tag == "article"] == ["worse"] * 14 + ["better"]
    assert "last night's mistake" in page.text
    assert f"Say yes {MARKUP}13" in page.text
    assert f"{MARKUP}30" in page.text.partition("1 missing")[2]
    assert (page.count("img"), page.count("script")) == (0, 1)
    assert [each.get("src") or each["href"] for _, each in page.tags if each.keys() & {"src", "href"}] == [
        "data:,",
        "#rows",
    ]


def test_the_trend_holds_the_nights_up_to_its_own_and_marks_those_that_failed(tmp_path):
    assert report(tmp_path, 1, ["yes"] * 20).count("svg") == 0
    for day, answer in {2: "no", 5: "yes", 3: "yes"}.items():
        page = report(tmp_path, day, [answer] * 20)
    assert [each["class"] for tag, each in page.tags if tag == "g"] == ["passed", "regressed", "passed"]


def test_a_first_report_lists_wrong_rows_and_says_what_it_left_out(tmp_path):
    page = report(tmp_path, 1, ["start " + "x" * 9_000_000 + " end"] + ["no"] * 600)
    assert page.count("article") == 500
    assert "500 of the 601" in page.text
    assert re.search(r"start x+\n\[… 1,0\d\d,\d+ characters left out, and not searched …\]\nx+ end", page.text)


def cards(page):
    return [(each["data-section"], each["data-kind"]) for tag, each in page.tags if tag == "article"]


def test_the_rows_are_those_against_the_baseline_that_gave_the_verdict(tmp_path):
    report(tmp_path, 1, ["yes"] * 40)
    report(tmp_path, 2, ["no"] * 6 + ["yes"] * 34)
    baselines = {"release": tmp_path / "evals/1", "rival": {"destination": tmp_path / "evals/2", "gate": False}}
    for history in ({}, {"history": None}):
        page = report(tmp_path, 3, ["no"] * 12 + ["yes"] * 28, baselines=baselines, **history)
        assert cards(page) == [("", "worse")] * 12
        assert "against release of 2026-03-01" in page.text
        assert "rival (not gated)" in page.text
        assert pq.read_table(tmp_path / "evals/3")[f"eval_change_{MARKUP}"].to_pylist().count(-1) == 12


def test_the_rows_that_failed_the_gate_come_before_those_of_an_ungated_score(tmp_path):
    scorer = [{"function": lambda response: len(response), "gate": False}, "exact"]
    report(tmp_path, 1, ["yes."] * 620, scorer=scorer)
    page = report(tmp_path, 2, ["yes"] * 600 + ["guilty"] * 20, scorer=scorer)
    assert page.text.count("guilty") == 20


def test_a_benchmark_with_many_worse_rows_gets_the_cards_that_the_others_leave(nights):
    nights.run(1, [nights.quiz(name, rows=200) for name in "abc"])
    nights.run(2, [nights.quiz(name, rows=200, wrong=range(200 * (name == "b"))) for name in "abc"])
    page = Page(nights.report(2))
    assert cards(page) == [("b", "worse")] * 200
    assert [each["id"] for tag, each in page.tags if tag == "details" and "open" in each] == ["benchmark-b"]


def test_a_question_of_several_samples_is_wrong_only_if_its_score_is(tmp_path):
    samples = [["no", "no", "no", "no", None]] * 8 + [["no", "yes", "no", "no"]] * 32
    rows = [
        {"id": n, "sample": m, "gold": "yes", "llm_response": text, "llm_error": None if text else "timeout"}
        for n, texts in enumerate(samples)
        for m, text in enumerate(texts)
    ]
    spec = {"results": write_lines(tmp_path / "a.jsonl", rows), "destination": tmp_path / "eval", "expected": "gold"}
    scorer = {"kind": "exact", "aggregate": "pass@4"}
    summary = evaluate(Eval(**spec, scorer=scorer, id_column="id", sample_column="sample"))
    page = Page((tmp_path / "eval/_report.html").read_text())
    assert (summary["scores"]["exact"]["score"], cards(page)) == (0.8, [("", "wrong failed")] * 8)
    assert page.text.count("Samples: 4 wrong, 1 failed.") == 8


@pytest.mark.parametrize(
    ("scorer", "gold", "right", "unsure"),
    [
        ("choice", "E", "E", "E. coli"),
        ("choice", "B", "B", "我選擇 B"),
        ("final_number", "20", "20", "Answer: He buys 4 x 5 = 20 pens.\nHe gives 2 away.\nHe has 18 left."),
    ],
)
def test_a_verdict_that_rests_on_answers_that_could_not_be_read_says_so(tmp_path, scorer, gold, right, unsure):
    for day, responses in {1: [right] * 20, 2: [unsure] * 12 + ["7" if gold == "20" else "A"] + [right] * 7}.items():
        page = report(tmp_path, day, responses, gold=gold, scorer=scorer)
    assert "It can read no answer in 12 rows, 12 of which got worse." in page.text
    assert cards(page) == [("", "worse unread")] * 12 + [("", "worse")]
    assert sum(pq.read_table(tmp_path / "evals/2")[f"eval_unread_{scorer}"].to_pylist()) == 12
